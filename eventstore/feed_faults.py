"""Finds the events that lack their one place in the feed, and gives them a new one.

Readers hold positions as cursors. So a repair moves no sound row, and puts the events at the end, where every
reader comes across them. Some may so be read twice, and their old positions stay empty.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Connection, Row, bindparam, case, cast, func, literal_column, select

from firstcause.eventstore import feed as sequencing
from firstcause.eventstore.database import Database
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.scattered import of_runs
from firstcause.eventstore.tables import feed, runs

# A SQLite column may hold anything, so numbers are cast, and text is compared in the database.
_POSITION, _FIRST_SEQ, _LAST_SEQ = (
    cast(column, BigInteger).label(column.name) for column in feed.c["position", "first_seq", "last_seq"]
)
_LARGEST = literal_column(str(2**63 - 1), BigInteger)
_IS_TEXT = feed.c.run_no >= _LARGEST  # which sorts after every number
_RUN_NO = case((_IS_TEXT, _LARGEST), else_=feed.c.run_no).label("run_no")
_NAMES_ITS_RUN = (feed.c.tenant == runs.c.tenant) & (feed.c.run_id == runs.c.run_id)
# One statement, since Citus would show two at different moments.
_RANGES = (
    select(*runs.c["run_no", "run_id", "seq", "unfed"], _POSITION, _FIRST_SEQ, _LAST_SEQ)
    .add_columns(_NAMES_ITS_RUN.label("names_its_run"))
    .outerjoin_from(runs, feed, feed.c.run_no == runs.c.run_no)
    .order_by(runs.c.run_no, feed.c.position)
)
_DROP_UNSOUND = feed.delete().where(
    feed.c.run_no == bindparam("number"),
    (feed.c.tenant != bindparam("of_tenant")) | ~feed.c.position.between(1, bindparam("sound_until")),
)


class Fault(NamedTuple):
    run: RunKey
    seq: int
    """The first event that is not rightly placed."""
    sound_until: int
    """The run's rows up to this position are right."""
    taken_until: int = 0
    """An earlier row claims the positions up to this one, which may be past the feed's end."""


def in_runs(connection: Connection, keys: Sequence[RunKey]) -> Iterator[Fault]:
    """Of a few runs whose rows agree with their logs."""
    ranges: defaultdict[RunKey, list[Row[Any]]] = defaultdict(list)
    for row in connection.execute(_RANGES.where(*of_runs(runs, keys))):
        ranges[RunKey(row.run_no, row.run_id)].append(row)
    return filter(None, (_in_run(run, rows) for run, rows in ranges.items()))


def _in_run(run: RunKey, rows: Sequence[Row[Any]]) -> Fault | None:
    """Its ranges must follow each other from its first event. Only a flagged run may have later events."""
    fed = sound_until = 0
    for row in rows:
        if row.position is None:  # it has none
            break
        is_next = fed + 1 == row.first_seq <= row.last_seq <= row.seq
        if not (is_next and row.names_its_run and row.position > sound_until):
            return Fault(run, fed + 1, sound_until)
        fed, sound_until = row.last_seq, row.position
    return None if fed == rows[0].seq or rows[0].unfed else Fault(run, fed + 1, sound_until)


def across_runs(connection: Connection, tenant: str, limit: int) -> list[Fault]:
    """The first few faults that no one run shows."""
    return _of_runs_to_come(connection, tenant, limit) or _overlaps(connection, tenant, limit)


def _of_runs_to_come(connection: Connection, tenant: str, limit: int) -> list[Fault]:
    """A row with a number that no run has yet would hide the first events of the run that gets it."""
    # The feed is read first, since a run is there before its rows are.
    highest = connection.scalar(select(_RUN_NO).order_by(feed.c.run_no.desc()).limit(1)) or 0
    newest = connection.scalar(select(func.max(runs.c.run_no))) or 0
    found = select(_RUN_NO, feed.c.run_id).distinct().where(feed.c.tenant == tenant)
    found = found.where(feed.c.run_no > newest, highest >= _RUN_NO)
    return [Fault(RunKey(*row), 1, 0) for row in connection.execute(found.limit(limit))]


def _overlaps(connection: Connection, tenant: str, limit: int) -> list[Fault]:
    """Ranges that begin at a position which an earlier one holds."""
    end = _POSITION + _LAST_SEQ - _FIRST_SEQ
    taken = func.max(end).over(order_by=feed.c.position, rows=(None, -1)).label("taken")
    ranges = select(_RUN_NO, _POSITION, _FIRST_SEQ, taken).where(feed.c.tenant == tenant).subquery()
    found = select(ranges).where(ranges.c.position <= ranges.c.taken).order_by(ranges.c.position)
    rows = connection.execute(found.limit(limit)).all()
    if not rows:
        return []
    named = select(runs.c.run_no, runs.c.run_id).where(runs.c.run_no.in_({row.run_no for row in rows}))
    run_ids = dict(connection.execute(named.where(runs.c.tenant == tenant)).all())
    return [
        Fault(RunKey(row.run_no, run_ids[row.run_no]), row.first_seq, row.position - 1, row.taken)
        for row in rows
        if row.run_no in run_ids  # a row without a run stands for no event
    ]


def mend(database: Database, connection: Connection, tenant: str, faults: Sequence[Fault]) -> None:
    """In a write transaction. It takes no run's lock."""
    unsound = [
        {"of_tenant": tenant, "number": each.run.run_no, "sound_until": each.sound_until} for each in faults
    ]
    keys = [fault.run for fault in faults]
    end = max(int(sequencing.end_of(connection, tenant)), *(fault.taken_until for fault in faults))
    connection.execute(feed.delete().where(feed.c.tenant == tenant, _IS_TEXT))
    while True:
        connection.execute(_DROP_UNSOUND, unsound)
        end = max(end, int(sequencing.end_of(connection, tenant)))
        behind = connection.execute(sequencing.FED.where(*of_runs(runs, keys))).all()
        moved = [run for run in behind if run.seq > run.fed]
        if not moved or sequencing.add_ranges(database, connection, tenant, end, moved):
            return
        end += 1  # a sequencer took that position, and may have built on an unsound row
