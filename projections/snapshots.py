"""Keeps a recent copy of each run's state, so that loading it reads a few events, however long the run."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from sqlalchemy import Connection, Select, and_, bindparam, or_, select

from firstcause.eventstore import codec, log, scattered
from firstcause.eventstore.database import Insert, Question, Row
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.records import Record
from firstcause.projections.run.calls import Attempt, Call, CallKey, Calls
from firstcause.projections.run.evolve import evolve
from firstcause.projections.run.state import RunState
from firstcause.projections.tables import calls, snapshots

VERSION = 17
"""Raise it when `evolve` or the state's fields change: older snapshots are then passed over and replaced."""
EVENTS_BETWEEN = 32
_IDS_A_STATEMENT = 500
_MOST_READ_AHEAD = 10_000  # a statement takes only so many parameters

_SAVE_STATE = Insert("snapshots", ("run_no", "run_id", "seq", "version", "state"), key=("run_no",))
_SAVE_CALLS = Insert(
    "calls",
    ("run_no", "run_id", "tool_call_id", "step", "fingerprint", "claimed_seq", "state"),
    key=("run_no", "tool_call_id", "step"),
)
_STATE_FIELDS = [each.name for each in dataclasses.fields(RunState) if each.name != "calls"]
# A call's values are stored in this order. The unusual ones are left out while all have their defaults.
_USUAL = (
    "step",
    "id",
    "tool",
    "fingerprint",
    "effect",
    "named_seq",
    "asked_seq",
    "attempts",
    "operation_id",
    "started_at",
    "settled",
    "answer_seq",
    "current",
    "claimed_seq",
    "place",
)
_UNUSUAL = {each.name: each.default for each in dataclasses.fields(Call) if each.name not in _USUAL}
_CALL_FIELDS = (*_USUAL, *_UNUSUAL)
_ATTEMPTS = _CALL_FIELDS.index("attempts")
_DEFAULTS = tuple(_UNUSUAL.values())
_usual_values, _unusual_values = operator.attrgetter(*_USUAL), operator.attrgetter(*_UNUSUAL)

_LOAD = select(snapshots.c.state).where(
    snapshots.c.run_id == bindparam("run_id"),
    snapshots.c.run_no == bindparam("run_no"),
    snapshots.c.version == VERSION,
)
_CALLS = select(calls.c.step, calls.c.tool_call_id, calls.c.state).where(
    calls.c.run_id == bindparam("run_id"), calls.c.run_no == bindparam("run_no")
)
_BY_ID = _CALLS.where(calls.c.tool_call_id == bindparam("call_id"))
_NEWEST = _BY_ID.order_by(calls.c.step.desc()).limit(1)
_OF_STEP = _BY_ID.where(calls.c.step == bindparam("step"))
_BEFORE = _BY_ID.where(calls.c.step < bindparam("step"))
_AMONG = _CALLS.where(
    calls.c.tool_call_id.in_(bindparam("call_ids", expanding=True)), calls.c.step >= bindparam("step")
)
_LAST_CLAIM = (
    _CALLS.where(calls.c.fingerprint == bindparam("fingerprint"))
    .order_by(calls.c.claimed_seq.desc())
    .limit(1)
)
_SAVED_AT = select(snapshots.c.seq, snapshots.c.version).where(
    snapshots.c.run_id == bindparam("run_id"), snapshots.c.run_no == bindparam("run_no")
)
_ARCHIVE = _CALLS.add_columns(calls.c.fingerprint, calls.c.claimed_seq)

Connect = Callable[[], AbstractContextManager[Connection]]


class StoredCalls:
    def __init__(self, run: RunKey, connect: Connect) -> None:
        self._run = run._asdict()
        self._connect = connect

    def find(self, call_id: str, step: int | None) -> Call | None:
        return self._one(_NEWEST if step is None else _OF_STEP, call_id=call_id, step=step)

    def before(self, call_id: str, step: int) -> list[Call]:
        return self._all(_BEFORE, call_id=call_id, step=step)

    def last_claim(self, identity: str) -> Call | None:
        return self._one(_LAST_CLAIM, fingerprint=identity)

    def _one(self, statement: Select[Any], **values: Any) -> Call | None:
        return next(iter(self._all(statement, **values)), None)

    def _all(self, statement: Select[Any], **values: Any) -> list[Call]:
        with self._connect() as connection:
            rows = connection.execute(statement, {**self._run, **values}).all()
        return [_from_archive(row.step, row.tool_call_id, row.state) for row in rows]


class _FetchedCalls(StoredCalls):
    """An archive from which the calls that are likely to be asked for were read ahead."""

    def __init__(self, run: RunKey, connect: Connect) -> None:
        super().__init__(run, connect)
        self.keys: set[CallKey] = set()
        self.identities: set[str] = set()
        self.fetched: dict[CallKey, Call] = {}

    def expect(self, state: RunState, records: Iterable[Record]) -> None:
        """Notes what may be looked up to fold these events, and then to say where each call stands."""
        noted = (*state.refused_writes.values(), *state.repeated_writes, *state.cut_off_writes)
        self.keys.update((step, call_id) for step, call_id, *_ in noted)
        self.identities.update(call.identity for call in state.calls.open())
        for record in records:
            facts, step = record.facts, record.step or 0
            if record.tool_call_id:
                self.keys.add((step, record.tool_call_id))
                self.identities.update(facts[name] for name in ("fp", "compared_as") if facts.get(name))
                self.identities.update(facts.get("edits", ()))
            for call_id, _, *fingerprints in facts.get("calls", ()):
                self.keys.add((step, call_id))
                self.identities.update(fingerprints)

    def find(self, call_id: str, step: int | None) -> Call | None:
        if step is not None and (step, call_id) in self.keys:
            return self.fetched.get((step, call_id))
        return super().find(call_id, step)

    def last_claim(self, identity: str) -> Call | None:
        if identity not in self.identities:
            return super().last_claim(identity)
        claims = (call for call in self.fetched.values() if call.claimed_seq and call.identity == identity)
        return max(claims, key=lambda call: call.claimed_seq, default=None)


def load_snapshot(connection: Connection, run: RunKey, connect: Connect) -> RunState:
    """The state as last saved. Empty if there is none of this version."""
    stored = connection.scalar(_LOAD, run._asdict())
    return RunState(run.run_id) if stored is None else _to_state(stored, StoredCalls(run, connect))


def _to_state(stored: bytes, archive: StoredCalls) -> RunState:
    values, open_calls = codec.loads(stored)
    loaded = Calls(map(_to_call, open_calls), archive)
    return RunState(**dict(zip(_STATE_FIELDS, values, strict=True)), calls=loaded)


def load_state(connection: Connection, run: RunKey, connect: Connect) -> tuple[RunState, int]:
    """The state, and the seq of its snapshot. The connection must see one moment, or hold the run's lock."""
    state = load_snapshot(connection, run, connect)
    saved_seq = state.seq
    for record in log.read_run(connection, run, after=saved_seq, content=False):
        evolve(state, record)
    return state, saved_seq


def short_run(tenant: str, run_id: str, unless_at: bytes | None = None) -> Question:
    """The small events of a run that is too short to have a snapshot. None if its hash is `unless_at`."""
    named = {"tenant": tenant, "run_id": run_id, "unless_at": unless_at or b""}
    return Question(log.SMALL_EVENTS, {**named, "fewer_than": EVENTS_BETWEEN})


def read_state(connection: Connection, run: RunKey) -> RunState:
    """For a reader, whose connection stays open and sees one moment."""
    return load_state(connection, run, lambda: nullcontext(connection))[0]


def read_states(connection: Connection, runs: Sequence[RunKey]) -> list[RunState]:
    """`read_state` for up to a few hundred runs, in three statements."""
    if not runs:
        return []
    archives = {run.run_no: _FetchedCalls(run, lambda: nullcontext(connection)) for run in runs}
    saved = select(snapshots.c.run_no, snapshots.c.state).where(
        snapshots.c.run_id.in_([run.run_id for run in runs]),
        snapshots.c.run_no.in_(list(archives)),
        snapshots.c.version == VERSION,
    )
    loaded = {run_no: _to_state(stored, archives[run_no]) for run_no, stored in connection.execute(saved)}
    states = {run: loaded.get(run.run_no) or RunState(run.run_id) for run in runs}
    later = scattered.envelopes_in(
        connection, [scattered.SeqRange(run, state.seq + 1) for run, state in states.items()]
    )
    archived = {run: archives[run.run_no] for run in runs if run.run_no in loaded}
    for run, archive in archived.items():
        archive.expect(states[run], later[run.run_id])
    _fetch(connection, archived)
    for run, state in states.items():
        for record in later[run.run_id]:
            evolve(state, record)
    return [states[run] for run in runs]


def _fetch(connection: Connection, archives: dict[RunKey, _FetchedCalls]) -> None:
    """A run may so get a call that only another was expected to ask for, which does no harm."""
    keys = {key for archive in archives.values() for key in archive.keys}
    identities = {identity for archive in archives.values() for identity in archive.identities}
    if not (keys or identities):
        return
    if len(keys) + len(identities) > _MOST_READ_AHEAD:
        for archive in archives.values():
            archive.keys, archive.identities = set(), set()
        return
    by_number = {run.run_no: archive for run, archive in archives.items()}
    is_named = and_(
        calls.c.tool_call_id.in_({call_id for _, call_id in keys}),
        calls.c.step.in_({step for step, _ in keys}),
    )
    found = select(*calls.c["run_no", "step", "tool_call_id", "state"]).where(
        calls.c.run_id.in_([run.run_id for run in archives]),
        calls.c.run_no.in_(list(by_number)),
        or_(is_named, calls.c.fingerprint.in_(identities)),
    )
    for run_no, step, call_id, stored in connection.execute(found):
        by_number[run_no].fetched[step, call_id] = _from_archive(step, call_id, stored)


def load_calls(connection: Connection, run: RunKey, state: RunState, keys: Iterable[CallKey]) -> None:
    """Fetches these calls from the archive together, so that `state.find` need not fetch each."""
    wanted = set(keys).difference(state.calls.loaded)
    call_ids = sorted({call_id for _, call_id in wanted})
    for start in range(0, len(call_ids), _IDS_A_STATEMENT):
        among = {"call_ids": call_ids[start : start + _IDS_A_STATEMENT], "step": min(wanted)[0]}
        for step, call_id, stored in connection.execute(_AMONG, {**run._asdict(), **among}).all():
            if (step, call_id) in wanted:
                state.calls.put(_from_archive(step, call_id, stored))


def is_due(state: RunState, saved_seq: int) -> bool:
    # Saving costs as much as there are open calls, so it waits for at least as many events.
    open_calls = len(state.calls.current) + len(state.calls.waiting) + len(state.calls.unknown)
    return state.seq - saved_seq >= max(EVENTS_BETWEEN, open_calls)


def take_snapshot(run: RunKey, state: RunState) -> dict[Insert, list[Row]]:
    """The rows that save the state. Its closed calls move to the archive, which the state then needs."""
    closed = [
        (
            *run,
            call.id,
            call.step,
            call.identity if call.claimed_seq else None,
            call.claimed_seq,
            codec.dumps(call_values(call)[2:]),
        )
        for call in state.calls.shed_closed()
    ]
    stored = codec.dumps([state_values(state), [call_values(call) for call in state.calls.open()]])
    return {_SAVE_STATE: [(*run, state.seq, VERSION, stored)], **({_SAVE_CALLS: closed} if closed else {})}


def fresh_snapshot(run: RunKey, state: RunState) -> dict[Insert, list[Row]]:
    """The rows for a state that was refolded from the first event, if the run is long enough to have any."""
    return take_snapshot(run, state) if state.seq >= EVENTS_BETWEEN else {}


def drop(connection: Connection, run: RunKey) -> None:
    for table in (snapshots, calls):
        connection.execute(table.delete().where(table.c.run_id == run.run_id, table.c.run_no == run.run_no))


def saved_at(connection: Connection, run: RunKey) -> int | None:
    """The seq of the snapshot: 0 if there is none, None if it is of another version and so is never read."""
    row = connection.execute(_SAVED_AT, run._asdict()).first()
    return 0 if row is None else row.seq if row.version == VERSION else None


def agrees(connection: Connection, run: RunKey, refolded: RunState) -> bool:
    """Whether the snapshot and the archive hold this state, which was refolded from the first event."""
    stored = load_snapshot(connection, run, lambda: nullcontext(connection))
    open_calls = refolded.calls.open()
    if (state_values(stored), stored.calls.open()) != (state_values(refolded), open_calls):
        return False
    reopened = {call.key for call in open_calls}
    closed = 0
    with connection.execute(_ARCHIVE, run._asdict()) as rows:
        for *stored_call, fingerprint, claimed_seq in rows:
            call = _from_archive(*stored_call)
            if (fingerprint, claimed_seq) != (
                call.identity if call.claimed_seq else None,
                call.claimed_seq,
            ):
                return False
            # A call that opened again keeps its old row until it closes.
            if call.key not in reopened:
                if call != refolded.calls.loaded.get(call.key):
                    return False
                closed += 1
    return closed == len(refolded.calls.loaded) - len(reopened)


def state_values(state: RunState) -> list[Any]:
    return [getattr(state, name) for name in _STATE_FIELDS]


def call_values(call: Call) -> list[Any]:
    values = list(_usual_values(call))
    values[_ATTEMPTS] = [[each.number, each.status, each.epoch] for each in call.attempts]
    unusual = _unusual_values(call)
    return values if unusual == _DEFAULTS else [*values, *unusual]


def _to_call(values: list[Any]) -> Call:
    # New fields go last: a call that was open at a new snapshot keeps the row that an older version wrote.
    call = Call(**dict(zip(_CALL_FIELDS, values, strict=False)))
    call.attempts = [Attempt(*each) for each in values[_ATTEMPTS]]
    return call


def _from_archive(step: int, call_id: str, stored: bytes) -> Call:
    return _to_call([step, call_id, *codec.loads(stored)])
