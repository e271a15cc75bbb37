"""Reads a run for a fork, which must not give fresh hashes to a forgery."""

from collections.abc import Iterator

from sqlalchemy import Connection

from firstcause.eventstore import bodies, log
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.records import MAX_SEQ, Record
from firstcause.projections.proof.chain import Chain, Damaged
from firstcause.projections.refold import Inspection

_RECORDS_AT_ONCE = 20


def checked_records(connection: Connection, tenant: str, run: RunKey, until: int) -> Iterator[Record]:
    """The run's first events, with the content of only a few in memory. The last checks come at the end."""
    chain, has_masked_copy = Chain(tenant, run.run_id, exported_until=MAX_SEQ), False
    try:
        for start in range(0, until, _RECORDS_AT_ONCE):
            for record in log.read_run(
                connection, run, after=start, until=min(start + _RECORDS_AT_ONCE, until)
            ):
                chain.add(record)
                has_masked_copy |= bodies.has_masked_copy(record.content)
                yield record
        if chain.seq < until:
            raise chain.damaged(chain.seq + 1, "the event is missing")
        chain.finish()
        if has_masked_copy:
            _check_masked_copies(connection, run, chain)
    except Damaged as damage:
        raise Refused("incompatible_store", f"{damage}: run firstcause verify") from None


def _check_masked_copies(connection: Connection, run: RunKey, chain: Chain) -> None:
    """They are what the fork gets, and no hash covers them. They follow from the run's whole log."""
    inspection = Inspection(connection, chain.tenant, run)
    inspection.check()
    if wrong := inspection.refold.masked_copies.wrong_seqs(connection, run):
        raise chain.damaged(min(wrong), "the event's masked copy does not agree with the log")
