"""Reads and writes the rows of one run."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Select, bindparam, select, update

from firstcause.eventstore import catalog, codec
from firstcause.eventstore.bodies import text_of
from firstcause.eventstore.database import Insert, Row
from firstcause.eventstore.firsts import Firsts
from firstcause.eventstore.records import ENVELOPE, MAX_SEQ, Record, damaged, envelope_of, event_key, upcast
from firstcause.eventstore.stored import Gist
from firstcause.eventstore.tables import BODY_OF_EVENT, BodyOfRun, bodies, events

_PAGE = 500
_SMALL_PAGE = 100

INSERT_EVENTS = Insert("events", ("event_key", "run_no", *ENVELOPE, "facts", "hash", "firsts"))
INSERT_BODIES = Insert("bodies", ("event_key", "content", "restricted", "run_id"), ends_with_shard=True)

ENVELOPES: Select[Any] = select(*(events.c[name] for name in (*ENVELOPE, "facts", "hash")))
# An outer join, so that an event whose body was deleted is reported and not passed over.
RECORDS: Select[Any] = ENVELOPES.add_columns(bodies.c.content, bodies.c.restricted).outerjoin(
    bodies, BODY_OF_EVENT
)


class RunKey(NamedTuple):
    run_no: int
    run_id: str


def to_record(row: Sequence[Any]) -> Record:
    record = Record(*row)
    record.content = record.content or b""
    if record.facts_json:
        record.facts = codec.loads(record.facts_json)
    return upcast(record)


def rows_for(run_no: int, records: Iterable[Record], firsts: Firsts | None = None) -> dict[Insert, list[Row]]:
    firsts = firsts or Firsts()
    envelopes: list[Row] = []
    contents: list[Row] = []
    for record in records:
        key = event_key(run_no, record.seq)
        envelopes.append(
            (key, run_no, *envelope_of(record), record.facts_json, record.hash, firsts.of(record))
        )
        contents.append((key, record.content, record.restricted, record.run_id))
    return {INSERT_EVENTS: envelopes, INSERT_BODIES: contents}


def _in_range(source: Select[Any]) -> Select[Any]:
    keys = events.c.event_key.between(bindparam("first"), bindparam("last"))
    return (
        source.where(events.c.run_id == bindparam("run_id"), keys).order_by(events.c.event_key).limit(_PAGE)
    )


_RANGES = {False: _in_range(ENVELOPES), True: _in_range(RECORDS)}
_BY_ID = RECORDS.where(
    events.c.run_id == bindparam("run_id"),
    events.c.run_no == bindparam("run_no"),
    events.c.id.in_(bindparam("ids", expanding=True)),
)


def read_run(
    connection: Connection, run: RunKey, *, after: int = 0, until: int = MAX_SEQ, content: bool = True
) -> Iterator[Record]:
    """The run's events in order, a page at a time."""
    while after < until:
        keys = {"first": event_key(run.run_no, after + 1), "last": event_key(run.run_no, until)}
        rows = connection.execute(_RANGES[content], {"run_id": run.run_id, **keys}).all()
        yield from map(to_record, rows)
        if len(rows) < _PAGE:
            return
        after = rows[-1].seq


_GISTS = (
    select(*(events.c[name] for name in Gist._fields[1:-2]), bodies.c.content)
    .outerjoin(bodies, BODY_OF_EVENT)
    .where(events.c.run_id == bindparam("run_id"), events.c.type.in_(bindparam("types", expanding=True)))
    .where(events.c.event_key.between(bindparam("first"), bindparam("last")))
    .order_by(events.c.event_key)
)


def read_gists(connection: Connection, run: RunKey, types: Sequence[str]) -> Iterator[Gist]:
    """All of the run's events of these types, in order, with their content as it was sent."""
    keys = {"first": event_key(run.run_no, 1), "last": event_key(run.run_no, MAX_SEQ)}
    outdated = {name for name, model in catalog.EVENT_TYPES.items() if model.upcasts}
    for *envelope, facts, content in connection.execute(
        _GISTS, {"run_id": run.run_id, "types": types, **keys}
    ).all():
        try:
            text = text_of(content or b"")
            data = codec.loads(text) if text else {}
        except ValueError:
            raise damaged(run.run_id, envelope[0]) from None
        event = Gist._make((run.run_id, *envelope, codec.loads(facts) if facts else {}, data, text is None))
        yield _upcast(event) if event.type in outdated else event


def _upcast(event: Gist) -> Gist:
    stored_as = event.type, event.version
    return event._replace(
        version=catalog.version_to_read(*stored_as),
        facts=catalog.upcast_facts(*stored_as, event.facts),
        data=event.data if event.erased else catalog.upcast_data(*stored_as, event.data),
    )


def read_by_id(connection: Connection, run: RunKey, ids: Sequence[str]) -> dict[str, Record]:
    found = {}
    for start in range(0, len(ids), _PAGE):
        for row in connection.execute(_BY_ID, {**run._asdict(), "ids": ids[start : start + _PAGE]}):
            found[row.id] = to_record(row)
    return found


_PLACED = _in_range(RECORDS.add_columns(events.c.event_key, events.c.run_no, events.c.firsts)).limit(
    _SMALL_PAGE
)
_SET_BODY = update(bodies).where(BodyOfRun(bindparam("run")), bodies.c.event_key == bindparam("key"))


def inspect_run(connection: Connection, run: RunKey) -> Iterator[tuple[Record, bool]]:
    """Each row in the run's range of keys, and whether its key, run number and `firsts` are right.

    Trusts no column, and reads row by row, so a damaged row raises only when its turn comes.
    """
    first, last = event_key(run.run_no, 0), event_key(run.run_no, MAX_SEQ)
    count, firsts = _SMALL_PAGE, Firsts()
    while count == _SMALL_PAGE:
        count = 0
        with connection.execute(_PLACED, {"run_id": run.run_id, "first": first, "last": last}) as rows:
            for row in rows:
                record = to_record(row[:-3])
                placed = (row.event_key, row.run_no) == (event_key(run.run_no, record.seq), run.run_no)
                yield record, placed and not firsts.of(record) & ~row.firsts
                first, count = row.event_key + 1, count + 1


def replace_bodies(connection: Connection, run: RunKey, records: Iterable[Record]) -> None:
    """Writes each record's content and restricted part over the stored ones."""
    rows = [
        {
            "run": run.run_id,
            "key": event_key(run.run_no, record.seq),
            "content": record.content,
            "restricted": record.restricted,
        }
        for record in records
    ]
    if rows:
        connection.execute(_SET_BODY, rows)
