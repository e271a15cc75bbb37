"""Gets a change into the database: in one round trip if the run is as last seen, or else under its lock."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from cachetools import LRUCache
from sqlalchemy import Connection, Row, bindparam, select

from firstcause.api.local.budgets import runs_above
from firstcause.api.local.change import Change, Locked
from firstcause.api.local.head import Author, Head
from firstcause.api.local.late_writes import pass_on
from firstcause.eventstore import log
from firstcause.eventstore.bodies import SALT_BYTES
from firstcause.eventstore.confinement import check_reachable
from firstcause.eventstore.database import Commit, Database, Question
from firstcause.eventstore.errors import Refused, Unavailable
from firstcause.eventstore.group_commit import GroupCommit
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.own_events import InheritanceUsed, InheritanceUsedData, RunWoken, RunWokenData
from firstcause.eventstore.records import NO_HASH, Record
from firstcause.eventstore.stored import Event
from firstcause.eventstore.tables import runs
from firstcause.projections import run_index, snapshots
from firstcause.projections.run.evolve import evolve
from firstcause.projections.run.state import RunState
from firstcause.projections.secrets import early_errors

_HEADS_KEPT = 8192
_HEADS = select(runs.c.run_no, runs.c.hash).where(
    runs.c.run_id.in_(bindparam("ids", expanding=True)),
    runs.c.run_no.in_(bindparam("numbers", expanding=True)),
)

Make = Callable[[Change], list[Event]]


@dataclass(slots=True)
class _Slot:
    turn: threading.Lock = field(default_factory=threading.Lock)
    head: Head | None = None
    shared: bool = False
    """Another process wrote to the run between our last two changes, so a guess would likely fail."""

    def keep_after_refusal(self, change: Change) -> None:
        """A fork refuses each start that it answers itself, and would read all its known writes again."""
        if change.head.inheritance and change.is_empty:
            self.head = change.head


@dataclass(slots=True)
class _Guess:
    slot: _Slot
    head: Head
    commit: Commit
    stored: list[Event]

    def settle(self, committed: bool) -> list[Event] | None:
        self.slot.head, self.slot.shared = (self.head, False) if committed else (None, True)
        return self.stored if committed else None


def no_such_run(run_id: str, advice: str = "") -> Refused:
    return Refused("not_found", f"there is no run {run_id}{advice}")


class Writer:
    def __init__(self, database: Database) -> None:
        self._database = database
        summary = run_index.summaries(database.now).add_columns(database.now.label("now"))
        self.find_run = summary.where(log.NAMED_RUN)
        self._lock_run = self.find_run.with_for_update()
        empty_run: dict[str, Any] = {
            name: bindparam(name) for name in ("tenant", "run_id", "seq", "hash", "salt")
        }
        self._add_run = database.insert(runs).values(empty_run).on_conflict_do_nothing().inline()
        self._forget_all()

    def _forget_all(self) -> None:
        self._process = os.getpid()
        self._slots: LRUCache[tuple[str, str], _Slot] = LRUCache(_HEADS_KEPT)
        self._slots_lock = threading.Lock()
        self._group = GroupCommit(self._database)

    def _slot(self, tenant: str, run_id: str) -> _Slot:
        check_reachable(self._database)
        if self._process != os.getpid():  # a fork copies locks, but not the threads that hold them
            self._forget_all()
        with self._slots_lock:
            try:
                return self._slots[tenant, run_id]
            except KeyError:
                return self._slots.setdefault((tenant, run_id), _Slot())

    def remember(self, tenant: str, head: Head) -> None:
        """For a run that was just made. If another change has come between, the next guess merely fails."""
        slot = self._slot(tenant, head.run.run_id)
        if slot.turn.acquire(blocking=False):
            slot.head = slot.head or head
            slot.turn.release()

    def try_unlocked(self, author: Author, run_id: str, make: Make) -> list[Event] | None:
        """Judges by the remembered head, and commits on condition that it is still the head.

        Only a commit proves the head current. So anything else, even a refusal, gives None: ask `locked`.
        """
        slot = self._slot(author.tenant, run_id)
        with slot.turn:
            guess = self._guess(slot, author, make)
            return guess.settle(self._group.submit(guess.commit)) if guess else None

    def try_together(self, changes: Sequence[tuple[Author, str, Make]]) -> list[list[Event] | None]:
        """`try_unlocked` for many runs, in one thread and one commit. It waits for no run that is busy."""
        guesses: list[_Guess | None] = []
        with ExitStack() as turns:
            for author, run_id, make in changes:
                slot = self._slot(author.tenant, run_id)
                guesses.append(None)
                if slot.turn.acquire(blocking=False):
                    turns.callback(slot.turn.release)
                    # Whatever went wrong comes again under `locked`, and there to its own caller alone.
                    with suppress(Exception):
                        guesses[-1] = self._guess(slot, author, make)
            committed = self._commit_the_unmoved([guess.commit for guess in guesses if guess])
            return [guess.settle(guess.commit.run_no in committed) if guess else None for guess in guesses]

    def _commit_the_unmoved(self, commits: list[Commit]) -> set[int]:
        """Returns the numbers of the runs whose commits are durable.

        One run that has moved fails all. A second try without it spares each of the others its lock.
        """
        if commits and not self._group.submit(*commits):
            commits = self._unmoved(commits) if len(commits) > 1 else []
            if commits and not self._group.submit(*commits):
                commits = []
        return {commit.run_no for commit in commits}

    def _unmoved(self, commits: list[Commit]) -> list[Commit]:
        named = {"ids": [each.run_id for each in commits], "numbers": [each.run_no for each in commits]}
        with suppress(Unavailable, Refused), self._database.reading() as connection:
            heads = {row.run_no: row.hash for row in connection.execute(_HEADS, named)}
            return [commit for commit in commits if heads.get(commit.run_no) == commit.follows]
        return []

    def _guess(self, slot: _Slot, author: Author, make: Make) -> _Guess | None:
        if slot.head is None or slot.shared:
            return None
        head, slot.head = slot.head, None
        change = Change(head, author, self._database.reading, held=head.leased)
        try:
            stored = make(change)
        except Refused:
            slot.keep_after_refusal(change)
            return None
        commit = None if change.needs_the_lock else change.to_commit()
        return None if commit is None else _Guess(slot, head, commit, stored)

    @contextmanager
    def locked(
        self, author: Author, run_id: str, *, create: bool = False, if_missing: str = ""
    ) -> Iterator[Locked]:
        """Holds the run's row lock, and commits the change when the block ends without an error.

        `if_missing` is advice for the refusal of a run that does not exist.
        """
        slot = self._slot(author.tenant, run_id)
        with slot.turn:
            head, slot.head = slot.head, None
            known_hash = head.hash if head else None
            locking = self._locking(author.tenant, run_id, create)
            reading = [] if create else [snapshots.short_run(author.tenant, run_id, known_hash)]
            with self._database.writing_after(*locking, *reading) as (connection, answers):
                row = _only(answers[len(locking) - 1], run_id, if_missing)
                slot.shared = slot.shared if head is None else known_hash != row.hash
                if head is None or known_hash != row.hash:
                    change = _begin_change(author, connection, row, answers[-1] if reading else None)
                else:
                    change = _change_of(head, author, connection, row)
                head = change.head
                try:
                    yield Locked(change, connection, row)
                except Refused:
                    slot.keep_after_refusal(change)
                    raise
                commit = change.to_commit()
                if commit and change.needs_the_lock:
                    self.apply(connection, change, commit)
                    self._reach_other_runs(connection, author, change)
                elif commit:
                    self._database.apply_last(connection, commit)
                if change.columns.get("lease_until"):  # the next change is most likely its new holder's
                    slot.shared = False
                head.needs_adoption = change.columns.get("needs_adoption", head.needs_adoption)
            # An observed run mostly arrives whole, and an import's memory should not grow with its runs.
            slot.head = head if commit and (row.seq or head.state.guarded) else None

    @contextmanager
    def also(
        self, connection: Connection, author: Author, run_id: str, create: bool = False
    ) -> Iterator[Locked]:
        """`locked`, in an open transaction. Lock a child before its parent, and a run before its fork."""
        *_, found = [connection.execute(*each) for each in self._locking(author.tenant, run_id, create)]
        row = _only(found.all(), run_id)
        change = _begin_change(author, connection, row)
        yield Locked(change, connection, row)
        if commit := change.to_commit():
            self.apply(connection, change, commit)

    def apply(self, connection: Connection, change: Change, commit: Commit) -> None:
        """Stores a change under its run's lock, and masks the errors that quote its arguments."""
        self._database.apply(connection, commit)
        if change.late_secrets:
            first_seq = change.state.first_early_error
            early_errors.mask_stored(connection, change.head.run, first_seq, change.late_secrets)

    def _reach_other_runs(self, connection: Connection, author: Author, change: Change) -> None:
        if change.wakes_ancestors:
            self._wake_ancestor(connection, author, change.state)
        if change.for_the_fork:
            self._tell_the_fork(connection, author, change)
        if change.late_calls:
            pass_on(partial(self.also, connection, author), change.state.run_id, list(change.late_calls))

    def _tell_the_fork(self, connection: Connection, author: Author, child: Change) -> None:
        """So that no two runs below a fork are answered with the same write."""
        with self.also(connection, author, child.state.fork_id or "") as fork:
            for used in child.for_the_fork:
                fork.change.append_own(
                    InheritanceUsed(data=InheritanceUsedData(child_id=child.state.run_id)), used
                )

    def _wake_ancestor(self, connection: Connection, author: Author, child: RunState) -> None:
        """In the child's transaction, so that no crash leaves a decision that no worker comes for."""
        for above in list(runs_above(connection, author.tenant, child)):
            with self.also(connection, author, above.run_id) as locked:
                if locked.row.parent_call_id is None:
                    top = locked.change
                    if top.state.phase == "running" and (top.state.parked or top.held):
                        top.append_own(RunWoken(data=RunWokenData(child_id=child.run_id)))
                    return

    @contextmanager
    def state_of(self, connection: Connection, row: Row[Any]) -> Iterator[RunState]:
        """For reading: the remembered state if it is this row's and no writer has it, else the stored."""
        run = RunKey(row.run_no, row.run_id)
        if self._process != os.getpid():
            self._forget_all()
        with self._slots_lock:
            slot = self._slots.get((row.tenant, row.run_id))
        if slot is not None and slot.turn.acquire(blocking=False):
            try:
                if (head := slot.head) is not None and head.hash == row.hash:
                    head.use_archive(lambda: nullcontext(connection))
                    yield head.state
                    return
            finally:
                slot.turn.release()
        yield snapshots.load_state(connection, run, lambda: nullcontext(connection))[0]

    def _locking(self, tenant: str, run_id: str, create: bool) -> list[Question]:
        """The last gives the run's row."""
        name = {"tenant": tenant, "run_id": run_id}
        if not create:
            return [Question(self._lock_run, name)]
        empty = {**name, "seq": 0, "hash": NO_HASH, "salt": os.urandom(SALT_BYTES)}
        return [Question(self._add_run, empty), Question(self._lock_run, name)]


def _only(rows: Sequence[Row[Any]], run_id: str, advice: str = "") -> Row[Any]:
    if not rows:
        raise no_such_run(run_id, advice)
    return rows[0]


def _begin_change(
    author: Author, connection: Connection, row: Row[Any], short_run: Sequence[Any] | None = None
) -> Change:
    """Reads where the locked run stands. `short_run` is the answer to that question, if it was asked."""
    run = RunKey(row.run_no, row.run_id)
    whole_log: list[Record] | None = []
    state, saved_seq = RunState(run.run_id), 0
    if short_run is None and 0 < row.seq < snapshots.EVENTS_BETWEEN:
        short_run = connection.execute(*snapshots.short_run(row.tenant, row.run_id)).all()
    if short_run and (whole_log := log.as_whole_run(short_run, row.seq)):
        for record in whole_log:
            evolve(state, record)
    elif row.seq:
        whole_log = None
        state, saved_seq = snapshots.load_state(connection, run, lambda: nullcontext(connection))
    if state.seq != row.seq:
        raise Refused("incompatible_store", f"run {run.run_id} lacks events: run firstcause verify")
    head = Head(
        run, state, row.hash, row.salt or b"", saved_seq, row._asdict(), leased=False, needs_adoption=False
    )
    change = _change_of(head, author, connection, row)
    change.whole_log = whole_log
    return change


def _change_of(head: Head, author: Author, connection: Connection, row: Row[Any]) -> Change:
    head.leased, head.needs_adoption = row.lease_until is not None, row.needs_adoption
    return Change(head, author, lambda: nullcontext(connection), held=bool(row.held))
