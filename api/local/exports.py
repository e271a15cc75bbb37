"""Writing runs out, as JSON Lines that keep their proof or as CSV."""

from collections.abc import Iterable, Iterator
from typing import IO

from firstcause.api.local import known_children
from firstcause.api.local.base import LocalBase
from firstcause.api.local.digest_keys import keys_of
from firstcause.api.pages import each_item
from firstcause.api.scratch import scratch_file
from firstcause.eventstore import bodies, log
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.own_events import RestrictedRead, RestrictedReadData
from firstcause.eventstore.records import COPIED
from firstcause.projections.proof import lines, spreadsheet
from firstcause.projections.proof.chain import MALFORMED
from firstcause.projections.proof.views import ExportQuery


def export_lines(store: LocalBase, query: ExportQuery) -> Iterator[str]:
    # A wrong name is refused before the first line is written.
    chosen: Iterable[str] = [store.run(run_id).run_id for run_id in dict.fromkeys(query.run_ids)]
    if not query.run_ids:
        filters = query.filters
        chosen = (run.run_id for run in each_item(lambda after: store.run_page(filters, after)))
    return _csv(store, chosen, query) if query.format == "csv" else _jsonl(store, chosen, query)


def _csv(store: LocalBase, run_ids: Iterable[str], query: ExportQuery) -> Iterator[str]:
    yield spreadsheet.header()
    for run_id in run_ids:
        found = store.events(run_id, type=query.type, exact=True, restricted=query.restricted)
        # Whoever counts the rows of many runs must not count a fork's history twice.
        yield from (spreadsheet.to_row(each) for each in found if query.run_ids or COPIED not in each.facts)


def _jsonl(store: LocalBase, run_ids: Iterable[str], query: ExportQuery) -> Iterator[str]:
    tally = lines.Tally()
    unreadable: list[str] = []
    for run_id in run_ids:
        # Read at one moment and set aside, so that a slow reader holds no transaction open.
        with scratch_file() as spool:
            try:
                tally.add(*_write_run(store, run_id, spool, query))
            except MALFORMED:
                unreadable.append(run_id)
                continue
            spool.seek(0)
            yield from (line.decode() for line in spool)
    if unreadable:
        others = f" and {len(unreadable) - 1} more" if len(unreadable) > 1 else ""
        detail = f"the export lacks run {unreadable[0]}{others}, which cannot be read: run firstcause verify"
        raise Refused("incompatible_store", detail)
    yield lines.as_line(tally.end())


def _write_run(store: LocalBase, run_id: str, spool: IO[bytes], query: ExportQuery) -> tuple[int, str]:
    recorded = _record_read(store, run_id) if query.restricted else 0
    with store.database.snapshot() as connection:
        row = store.run_row(connection, run_id)
        run = RunKey(row.run_no, run_id)
        # The salt of a run's first event is the key of the digests in its facts.
        withhold_key = query.withhold_credentials and any(
            lines.digests_a_credential(record) for record, _ in log.inspect_run(connection, run)
        )
        for record, _ in log.inspect_run(connection, run):
            # A proxy knows an earlier write by its run's id, which only the key lets it work out.
            starts_a_proxys_run = "not_for_workers" in record.facts
            line = lines.to_line(
                record,
                row.seq,
                restricted=record.seq <= recorded,
                withhold_credentials=query.withhold_credentials,
                withhold_content=withhold_key and record.seq == 1,
                digest_keys=keys_of(connection, store.tenant) if starts_a_proxys_run else (),
                children=known_children.to_export(connection, row) if record.seq == 1 else None,
            )
            spool.write(line.encode())
    return row.seq, row.hash.hex()


def _record_read(store: LocalBase, run_id: str) -> int:
    """Notes in the run which restricted parts are about to leave. Returns the seq of the last."""
    with store.database.reading() as connection:
        found = log.inspect_run(connection, store.run_key(connection, run_id))
        seqs = [each.seq for each, _ in found if each.restricted and bodies.salt_of(each.restricted)]
    if not seqs:
        return 0
    with store.writer.locked(store.author, run_id) as locked:
        locked.change.append_own(RestrictedRead(data=RestrictedReadData(actor=store.author.name, seqs=seqs)))
    return seqs[-1]
