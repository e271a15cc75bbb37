"""One order for a tenant's events, given after they have committed, so that a late commit is never skipped.

A row of `feed` says that a run's events `first_seq` to `last_seq` stand at `position` and the positions
after it. Positions count one tenant's events from 1. Only a repair leaves gaps (see feed_faults.py).

A serial column would skip the transactions that commit late, and a transaction horizon would stall behind any
open transaction on the server. So an append only flags its run, and whoever reads the feed numbers it.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    Select,
    and_,
    bindparam,
    case,
    false,
    func,
    or_,
    select,
    true,
    update,
)

from firstcause.eventstore import log
from firstcause.eventstore.audit import find_run, unindexed
from firstcause.eventstore.database import Database
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.records import MAX_SEQ, Record, event_key
from firstcause.eventstore.scattered import of_runs
from firstcause.eventstore.tables import BODY_OF_EVENT, IS_ORIGINAL, bodies, events, feed, runs

RUNS_AT_ONCE = 200
_FILTERED_WINDOW = 5000
_STORED_BYTES_AT_ONCE = 4 * 2**20

_OF_TENANT = feed.c.tenant == bindparam("tenant")
_NEWEST = feed.c.position.desc()
_LAST_POSITION = feed.c.position + feed.c.last_seq - feed.c.first_seq
_END = select(_LAST_POSITION).where(_OF_TENANT).order_by(_NEWEST).limit(1)
_LAST_BEGUN = (
    select(feed.c.position, _LAST_POSITION.label("last"))
    .where(_OF_TENANT, feed.c.position <= bindparam("first"))
    .order_by(_NEWEST)
    .limit(1)
    .subquery()
)
_HOLDING = select(_LAST_BEGUN.c.position).where(_LAST_BEGUN.c.last >= bindparam("first"))
_NEXT = select(func.min(feed.c.position)).where(_OF_TENANT, feed.c.position > bindparam("first"))
_RANGE_FROM = select(func.coalesce(_HOLDING.scalar_subquery(), _NEXT.scalar_subquery()))
"""The range that holds the position `first`, or after a gap the next one."""
_FED_SEQ = select(feed.c.last_seq).where(feed.c.run_no == runs.c.run_no).order_by(_NEWEST).limit(1)
FED = select(*runs.c["run_no", "run_id", "seq"], func.coalesce(_FED_SEQ.scalar_subquery(), 0).label("fed"))
"""Runs, each with the seq of its last event that has a position."""
_FLAGGED = (
    FED.where(
        runs.c.tenant == bindparam("tenant"), runs.c.unfed == true(), runs.c.run_no > bindparam("after")
    )
    .order_by(runs.c.run_no)
    .limit(RUNS_AT_ONCE)
)
_ANY_FLAGGED = (
    select(runs.c.run_no)
    .where(runs.c.tenant == bindparam("tenant"), runs.c.unfed == true())
    .order_by(runs.c.run_no)
    .limit(1)
)
_FLAGGED_AND_END = select(_ANY_FLAGGED.scalar_subquery(), _END.scalar_subquery())
_same = runs.alias("same")
_UNMOVED = (
    select(_same.c.run_no)
    .where(_same.c.run_id == bindparam("name"), _same.c.run_no == bindparam("no"))
    .where(_same.c.seq == bindparam("fed"))
    .with_for_update(skip_locked=True)
)
_UNFLAG = (
    update(runs)
    .where(runs.c.run_id == bindparam("name"), runs.c.run_no == _UNMOVED.scalar_subquery())
    .values(unfed=False)
)


def end_of(connection: Connection, tenant: str) -> int:
    """The position of the newest event that has one."""
    return connection.scalar(_END, {"tenant": tenant}) or 0


def is_end(connection: Connection, tenant: str, position: int) -> bool:
    """Whether no event has committed that comes after this position, or that has none yet."""
    flagged, end = connection.execute(_FLAGGED_AND_END, {"tenant": tenant}).one()
    return flagged is None and position >= (end or 0)


def sequence(database: Database, tenant: str) -> int:
    """Gives a position to every event that committed before this call. Returns the last position."""
    after = 0
    overtaken_at = None
    while True:
        # The end is read first. If another sequencer has gone on since, it has taken the next position.
        with database.reading() as connection:
            end = end_of(connection, tenant)
            flagged = connection.execute(_FLAGGED, {"tenant": tenant, "after": after}).all()
        moved = [run for run in flagged if run.seq > run.fed]
        if moved:
            with database.writing() as connection:
                is_added = add_ranges(database, connection, tenant, end, moved)
            if not is_added:
                if end == overtaken_at:  # another sequencer would have moved the end
                    detail = f"the table feed is damaged after position {end}: run firstcause rebuild"
                    raise Refused("incompatible_store", detail)
                overtaken_at = end
                continue
        # Only a run that has gone quiet loses its flag, so a busy writer never meets our lock.
        quiet = [
            {"name": run.run_id, "no": run.run_no, "fed": run.fed} for run in flagged if run.seq == run.fed
        ]
        if quiet:
            with database.writing() as connection:
                connection.execute(_UNFLAG, quiet)
        if len(flagged) < RUNS_AT_ONCE:
            # Read anew: another sequencer may have placed these runs after the end was read.
            with database.reading() as connection:
                return end_of(connection, tenant)
        after = flagged[-1].run_no


def add_ranges(
    database: Database, connection: Connection, tenant: str, end: int, moved: Sequence[Any]
) -> bool:
    """For rows of `FED`. False if the position after `end` is taken."""
    ranges = []
    for run in moved:
        place = {"tenant": tenant, "position": end + 1, "run_no": run.run_no, "run_id": run.run_id}
        ranges.append({**place, "first_seq": run.fed + 1, "last_seq": run.seq})
        end += run.seq - run.fed
    # The primary key is the sequencers' only lock: of two who want one position, one gets it.
    claim = database.insert(feed).on_conflict_do_nothing().returning(feed.c.position)
    if connection.execute(claim, ranges[0]).first() is None:
        return False
    if ranges[1:]:
        connection.execute(feed.insert(), ranges[1:])
    return True


_POSITION = (feed.c.position + events.c.seq - feed.c.first_seq).label("feed_position")


def _between(source: Select[Any]) -> Select[Any]:
    """The events at positions `first` to `last`, where the range that holds `first` begins at `start`."""
    first, last = (bindparam(name, type_=feed.c.position.type) for name in ("first", "last"))
    skipped = case((first > feed.c.position, first - feed.c.position), else_=0)
    length = feed.c.last_seq - feed.c.first_seq
    taken = case((last - feed.c.position < length, last - feed.c.position), else_=length)
    key = feed.c.run_no * (MAX_SEQ + 1) + feed.c.first_seq
    in_range = and_(events.c.run_id == feed.c.run_id, events.c.event_key.between(key + skipped, key + taken))
    return (
        source.select_from(feed.join(events, in_range).outerjoin(bodies, BODY_OF_EVENT))
        .where(_OF_TENANT, feed.c.position.between(bindparam("start"), last))
        .order_by(_POSITION)
    )


_SIZES = _between(select(_POSITION, func.length(bodies.c.content)))
_RECORDS = _between(select(_POSITION, *log.ENVELOPES.selected_columns, bodies.c.content))


def read(
    connection: Connection, tenant: str, filters: Mapping[str, Any], after: int, end: int, limit: int
) -> tuple[list[tuple[int, Record]], int]:
    """Matching events with their positions, and the position up to which all have been looked at."""
    start = connection.scalar(_RANGE_FROM, {"tenant": tenant, "first": after + 1})
    if "run_id" in filters:
        start = _next_range_of(connection, tenant, filters["run_id"], start)
    if start is None or start > end:
        return [], end
    first = max(start, after + 1)
    last = min(first + (_FILTERED_WINDOW if filters else limit) - 1, end)
    window = {"tenant": tenant, "start": start, "first": first, "last": last}
    matches = [unindexed(events.c[name]) == value for name, value in filters.items()]
    if "run_id" not in filters:
        matches.append(IS_ORIGINAL)
    sizes: Sequence[Any] = connection.execute(_SIZES.where(*matches).limit(limit), window).all()
    if not sizes:
        return [], last
    room = _STORED_BYTES_AT_ONCE
    for count, (position, size) in enumerate(sizes, 1):
        if (room := room - (size or 0)) < 0 or count == limit:
            last = position
            break
    rows = connection.execute(_RECORDS.where(*matches), {**window, "last": last})
    return [(row[0], log.to_record(row[1:])) for row in rows], last


def _next_range_of(connection: Connection, tenant: str, run_id: str, start: int | None) -> int | None:
    run = find_run(connection, tenant, run_id)
    if run is None or start is None:
        return None
    later = select(func.min(feed.c.position)).where(feed.c.run_no == run.run_no, feed.c.position >= start)
    position: int | None = connection.scalar(later)
    return position


class Stretch(NamedTuple):
    """Consecutive events of one run."""

    run: RunKey
    first_seq: int
    last_seq: int


_RANGES = (
    select(*feed.c["position", "run_no", "run_id", "first_seq", "last_seq"])
    .where(_OF_TENANT, feed.c.position.between(bindparam("start"), bindparam("last")))
    .order_by(feed.c.position)
    .limit(RUNS_AT_ONCE)
)
_RANGES_OF_RUNS = (
    select(*feed.c["position", "run_no", "first_seq", "last_seq"])
    .where(feed.c.run_no.in_(bindparam("run_nos", expanding=True)), feed.c.position <= bindparam("last"))
    .order_by(feed.c.run_no, feed.c.position)
)


def stretches(
    connection: Connection, tenant: str, after: int, until: int, most_events: int | None = None
) -> tuple[list[Stretch], int]:
    """The next events as one stretch for each run, and the position that they reach, at most `until`."""
    start = connection.scalar(_RANGE_FROM, {"tenant": tenant, "first": after + 1}) or 0
    if most_events:
        until = min(until, max(after, start - 1) + most_events)
    ranges = connection.execute(_RANGES, {"tenant": tenant, "start": start, "last": until}).all()
    if len(ranges) == RUNS_AT_ONCE:
        until = min(until, ranges[-1].position + ranges[-1].last_seq - ranges[-1].first_seq)
    clipped = (
        Stretch(
            RunKey(row.run_no, row.run_id),
            row.first_seq + max(after + 1 - row.position, 0),
            _last_seq_until(row, until),
        )
        for row in ranges
    )
    return _joined(clipped), until


def all_after(connection: Connection, tenant: str, position: int) -> list[Stretch]:
    """One stretch for each run with later events, even those that have no position yet. Takes a snapshot."""
    found: list[Stretch] = []
    end = end_of(connection, tenant)
    while position < end:
        some, position = stretches(connection, tenant, position, end)
        found += some
    after = 0
    while flagged := connection.execute(_FLAGGED, {"tenant": tenant, "after": after}).all():
        found += (Stretch(RunKey(run.run_no, run.run_id), run.fed + 1, run.seq) for run in flagged)
        after = flagged[-1].run_no
    return _joined(found)


def up_to(connection: Connection, keys: Sequence[RunKey], position: int) -> list[Stretch]:
    """Each run's events that stand at this position or before it. A stretch of none ends at 0."""
    rows = connection.execute(_RANGES_OF_RUNS, {"run_nos": [run.run_no for run in keys], "last": position})
    last_seqs = {row.run_no: _last_seq_until(row, position) for row in rows}
    return [Stretch(run, 1, last_seqs.get(run.run_no, 0)) for run in keys]


def runs_of(stretches: Sequence[Stretch]) -> list[Any]:
    """The conditions that pick their rows of `runs`."""
    return of_runs(runs, [stretch.run for stretch in stretches])


def events_of(stretches: Sequence[Stretch]) -> ColumnElement[bool]:
    """The condition that picks their rows of `events`."""
    ranges = (
        and_(
            events.c.run_id == run.run_id,
            events.c.event_key.between(event_key(run.run_no, first), event_key(run.run_no, last)),
        )
        for run, first, last in stretches
    )
    return or_(false(), *ranges)


def _last_seq_until(row: Any, position: int) -> int:
    return int(min(row.last_seq, row.first_seq + position - row.position))


def _joined(in_order: Iterable[Stretch]) -> list[Stretch]:
    by_run: dict[RunKey, Stretch] = {}
    for stretch in in_order:
        if stretch.first_seq <= stretch.last_seq:
            by_run[stretch.run] = by_run.get(stretch.run, stretch)._replace(last_seq=stretch.last_seq)
    return list(by_run.values())
