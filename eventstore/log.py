"""Reads and writes the rows of one run."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    Connection,
    LargeBinary,
    Select,
    and_,
    bindparam,
    cast,
    func,
    literal_column,
    select,
    update,
)

from firstcause.eventstore import catalog, codec
from firstcause.eventstore.block_index import BLOCK, Firsts, first_with
from firstcause.eventstore.bodies import text_of
from firstcause.eventstore.database import Insert, Row
from firstcause.eventstore.records import ENVELOPE, MAX_SEQ, Record, damaged, envelope_of, event_key, upcast
from firstcause.eventstore.stored import BareEvent
from firstcause.eventstore.tables import BODY_OF_EVENT, BodyOfRun, bodies, events, runs

_PAGE = 500
_SMALL_PAGE = 100
_BODIES_AT_ONCE = 200
_SMALL_EVENT_BYTES = 16 * 1024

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


_SIZE = func.length(bodies.c.content) + func.coalesce(func.length(bodies.c.restricted), 0)
# Many indexes begin with the tenant. A plan made for a small table might read all of one, and be kept.
NAMED_RUN = and_(
    runs.c.run_id == bindparam("run_id"), func.coalesce(runs.c.tenant, runs.c.tenant) == bindparam("tenant")
)
_KEY_BEFORE = (
    select(runs.c.run_no * literal_column(str(event_key(1, 0)), BigInteger))
    .where(NAMED_RUN, runs.c.seq < bindparam("fewer_than"), runs.c.hash != bindparam("unless_at"))
    .scalar_subquery()
)
SMALL_EVENTS = RECORDS.where(
    events.c.run_id == bindparam("run_id"),
    events.c.event_key.between(_KEY_BEFORE, _KEY_BEFORE + literal_column(str(MAX_SEQ), BigInteger)),
    _SIZE <= _SMALL_EVENT_BYTES,
).order_by(events.c.event_key)
"""It finds the run by its name, so that it can be sent together with the run's lock."""


def as_whole_run(rows: Sequence[Any], seq: int) -> list[Record] | None:
    """The rows of `SMALL_EVENTS` for a run that ends at `seq`. None if any of its events is large."""
    return list(map(to_record, rows)) if len(rows) == rows[-1].seq == seq else None


_WITH_FACTS = (
    _RANGES[True]
    .where(events.c.type.in_(bindparam("types", expanding=True)), func.length(events.c.facts) > 0)
    .limit(None)
)


def read_with_facts(
    connection: Connection, run: RunKey, types: Sequence[str], *, after: int
) -> Iterator[Record]:
    """Those of the run's events of these types that have any facts, in order."""
    keys = {"first": event_key(run.run_no, after + 1), "last": event_key(run.run_no, MAX_SEQ)}
    rows = connection.execute(_WITH_FACTS, {"run_id": run.run_id, "types": types, **keys})
    return map(to_record, rows.all())


_BARE = (
    select(*(events.c[name] for name in BareEvent._fields[1:-2]), bodies.c.content)
    .outerjoin(bodies, BODY_OF_EVENT)
    .where(events.c.run_id == bindparam("run_id"), events.c.type.in_(bindparam("types", expanding=True)))
    .where(events.c.event_key.between(bindparam("first"), bindparam("last")))
    .order_by(events.c.event_key)
)


_FIRST_OF_TYPE = (
    select(events.c.seq)
    .where(events.c.run_id == bindparam("run_id"), events.c.tenant == bindparam("tenant"))
    .where(first_with("type", bindparam("type")))
    .where(events.c.event_key.between(bindparam("first"), bindparam("last")))
    .order_by(events.c.event_key.desc())
    .limit(1)
)


class BareLog:
    """Reads chosen types of one run's events, with their exact content."""

    def __init__(self, connection: Connection, tenant: str, run: RunKey) -> None:
        self._connection = connection
        self._tenant = tenant
        self._run = run

    def between(self, first: int, last: int, types: Sequence[str]) -> list[BareEvent]:
        """In order, with both ends included."""
        run_id, found = self._run.run_id, []
        upcast_types = {name for name in types if catalog.EVENT_TYPES[name].upcasts}
        rows = self._connection.execute(_BARE, {**self._range(first, last), "types": types}).all()
        for *envelope, facts, content in rows:
            try:
                text = text_of(content or b"")
                data = codec.loads(text) if text else {}
            except ValueError:
                raise damaged(run_id, envelope[0]) from None
            event = BareEvent._make(
                (run_id, *envelope, codec.loads(facts) if facts else {}, data, text is None)
            )
            found.append(_upcast(event) if event.type in upcast_types else event)
        return found

    def backwards(self, before: int, event_type: str) -> Iterator[BareEvent]:
        """The newest first. The index names the blocks that have the type, and only those are read."""
        of_type = {"tenant": self._tenant, "type": event_type}
        while first := self._connection.scalar(_FIRST_OF_TYPE, {**self._range(1, before - 1), **of_type}):
            yield from reversed(self.between(first, min(first + BLOCK, before) - 1, [event_type]))
            before = first

    def _range(self, first: int, last: int) -> dict[str, Any]:
        run_no, run_id = self._run
        return {"run_id": run_id, "first": event_key(run_no, first), "last": event_key(run_no, last)}


def _upcast(event: BareEvent) -> BareEvent:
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


def replace_contents(connection: Connection, run: RunKey, by_seq: Mapping[int, bytes]) -> None:
    """Leaves the restricted parts as they are."""
    for seq, content in by_seq.items():
        connection.execute(
            _SET_BODY, {"run": run.run_id, "key": event_key(run.run_no, seq), "content": content}
        )


# Cast, since a SQLite column may hold anything.
_BODIES = (
    select(bodies.c.event_key, *(cast(part, LargeBinary) for part in bodies.c["content", "restricted"]))
    .where(BodyOfRun(bindparam("run")), bodies.c.event_key.between(bindparam("first"), bindparam("last")))
    .order_by(bodies.c.event_key)
    .limit(_BODIES_AT_ONCE)
)


def rewrite_bodies(
    connection: Connection, run: RunKey, rewrite: Callable[[bytes], bytes], *, until: int
) -> None:
    """Both parts of each. It reads no envelope, and so reaches the body of a damaged or missing event too."""
    first, last = event_key(run.run_no, 0), event_key(run.run_no, until)
    while page := connection.execute(_BODIES, {"run": run.run_id, "first": first, "last": last}).all():
        rows = [
            {"run": run.run_id, "key": key, "content": rewrite(content), "restricted": more and rewrite(more)}
            for key, content, more in page
        ]
        connection.execute(_SET_BODY, rows)
        if len(page) < _BODIES_AT_ONCE:
            return
        first = page[-1].event_key + 1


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
