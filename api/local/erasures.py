"""Removing runs' content, and the legal holds that forbid it."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, select

from firstcause.api.local import waiting_roots
from firstcause.api.local.base import LocalBase
from firstcause.api.local.change import Locked
from firstcause.api.local.damaged_runs import LockedWithoutState, is_damage, locked_even_if_damaged
from firstcause.api.local.erasure_plan import (
    Plan,
    may_be_unfinished,
    spared_as_damaged,
    spared_for_its_write,
    why_spared,
)
from firstcause.api.local.families import next_fork
from firstcause.eventstore import bodies, log
from firstcause.eventstore.audit import unindexed
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.own_events import (
    AdminData,
    CauseLink,
    HoldLifted,
    HoldPlaced,
    RunErased,
    RunErasedData,
)
from firstcause.eventstore.queries import checked
from firstcause.eventstore.records import MAX_SEQ, NO_HASH, read_event
from firstcause.eventstore.scattered import of_runs
from firstcause.eventstore.tables import runs
from firstcause.projections.causes import links_to_keep
from firstcause.projections.indexes import upkeep
from firstcause.projections.indexes.usage.reading import recounts_to_keep
from firstcause.projections.proof.chain import MALFORMED
from firstcause.projections.proof.views import ErasedRun, EraseRequest, Erasure, Justified, SparedRun
from firstcause.projections.refold import drop_labels
from firstcause.projections.run.next import state_view
from firstcause.projections.run.views import RunSummary
from firstcause.projections.secrets.redaction import redact_text

# On SQLite, every writer waits for the transaction.
_RUNS_A_TRANSACTION, _EVENTS_A_TRANSACTION = 25, 1000
_ROWS = select(*runs.c["run_no", "run_id", "seq", "errors", "erased"]).where(
    runs.c.run_id.in_(bindparam("names", expanding=True)), unindexed(runs.c.tenant) == bindparam("tenant")
)

Outcome = ErasedRun | SparedRun | None
"""None for a run that somebody else has erased since the plan was made."""


def erasure(store: LocalBase, request: EraseRequest) -> Erasure:
    plan = Plan(store, request)
    if not request.dry_run and plan.spared and plan.spared[0].run_id == request.run_id:
        raise _refusal(plan.spared[0])
    erased, spared, already = plan.to_erase, plan.spared, plan.already_erased
    if request.dry_run:
        return Erasure(dry_run=True, erased=erased, spared=spared, already_erased=already)
    data = admin_data(request.reason, request.actor or store.author.name)
    erased = []
    # Children first: once a parent's labels are gone, a second try after a crash would not find them.
    for outcome in _Eraser(store, plan, data).erase(reversed(plan.to_erase)):
        if isinstance(outcome, SparedRun):
            spared.append(outcome)
        elif outcome:
            erased.append(outcome)
        else:
            already += 1
    warning = None
    # Also when nothing is new, so that a second try finishes a first. Its labels match no run by then.
    if erased or already or request.labels:
        obstacle = upkeep.scrub_files(store.database, vacuum=request.vacuum)
        warning = obstacle and f"erased text may still be in the store's files ({obstacle}): erase again"
    for each in spared:
        if each.why == "damaged" and each.run_id == request.run_id:
            raise _refusal(each)
    return Erasure(dry_run=False, erased=erased[::-1], spared=spared, already_erased=already, warning=warning)


class _Read(NamedTuple):
    """A run that is due, and what its `run.erased` must hold if it still ends at `seq`."""

    run: ErasedRun
    key: RunKey
    seq: int
    kept: dict[str, Any]


class _Eraser:
    """A few runs share a transaction, so that the rows that they share in the indexes change only once."""

    def __init__(self, store: LocalBase, plan: Plan, data: AdminData) -> None:
        self._store = store
        self._plan = plan
        self._data = data

    def erase(self, in_order: Iterable[ErasedRun]) -> Iterator[Outcome]:
        database = self._store.database
        with database.reading() as connection:
            most_runs = 1 if database.is_sharded(connection) else _RUNS_A_TRANSACTION
        waiting = deque(in_order)
        while waiting:
            due: list[ErasedRun] = []
            room = _EVENTS_A_TRANSACTION
            self._plan.forget_ancestors()
            while waiting and len(due) < most_runs and (not due or waiting[0].events <= room):
                run = waiting.popleft()
                if spared := self._plan.spared_since(run):
                    yield spared
                else:
                    due.append(run)
                    room -= run.events
            outcomes = self._erase_the_sound(due) if due else []
            waiting.extendleft(reversed(due[len(outcomes) :]))
            yield from outcomes

    def _erase_the_sound(self, due: Sequence[ErasedRun]) -> list[Outcome]:
        """Damage that shows after a run has loaded rolls all back. Each run then gets a transaction."""
        try:
            return self._erase_together(self._read(due))
        except Exception as error:
            if not is_damage(error):
                raise
        if len(due) == 1:
            return [spared_as_damaged(due[0].run_id)]
        return [outcome for run in due for outcome in self._erase_the_sound([run])]

    def _read(self, due: Sequence[ErasedRun]) -> list[_Read]:
        """The analysis of a long run takes a while, so it is done before the lock."""
        tenant, names = self._store.tenant, [run.run_id for run in due]
        with self._store.database.snapshot() as connection:
            found = connection.execute(_ROWS, {"tenant": tenant, "names": names})
            rows = sorted(found, key=lambda row: names.index(row.run_id))
            kept = _to_keep(connection, tenant, rows)
        return [_Read(run, _key(row), row.seq, each) for run, row, each in zip(due, rows, kept, strict=True)]

    def _erase_together(self, batch: Sequence[_Read]) -> list[Outcome]:
        """Stops before the first later run that somebody else has locked.

        The plan's order is not that of the locks. So only the first run is waited for, while none is held.
        """
        first, *later = batch
        with self._store.database.writing() as connection:
            outcomes = [self._erase_run(connection, first)]
            held = _lock_the_free(connection, [each.key for each in later])
            for each in takewhile(lambda each: each.key in held, later):
                outcomes.append(self._erase_run(connection, each))
            done = zip(batch, outcomes, strict=False)
            if erased := [each.key for each, outcome in done if isinstance(outcome, ErasedRun)]:
                drop_labels(connection, erased)
                _forget(connection, self._store.tenant, erased)
        return outcomes

    def _erase_run(self, connection: Connection, read: _Read) -> Outcome:
        """All but its labels and its entries in the indexes."""
        with locked_even_if_damaged(self._store, connection, read.key.run_id) as locked:
            change, row = locked.change, locked.row
            if change.state.erased:
                return None
            if spared := (
                why_spared(change.state) or self._spared_as_unfinished(locked) or _spared_by_its_fork(locked)
            ):
                return spared
            [kept] = [read.kept] if row.seq == read.seq else _to_keep(connection, row.tenant, [row])
            _empty_bodies(connection, read.key, until=MAX_SEQ)
            data = RunErasedData(actor=self._data.actor, reason=self._data.reason, **kept)
            change.append_own(RunErased(data=data))
            change.columns["salt"] = None
        return read.run

    def _spared_as_unfinished(self, locked: Locked) -> SparedRun | None:
        row = locked.row
        if not isinstance(locked, LockedWithoutState):
            return spared_for_its_write(state_view(locked.change.state)) if row.needs_person else None
        is_given_up = row.run_id == self._plan.given_up and not row.held
        return spared_as_damaged(row.run_id) if may_be_unfinished(row) and not is_given_up else None


def _key(row: Any) -> RunKey:
    return RunKey(row.run_no, row.run_id)


def _lock_the_free(connection: Connection, keys: Sequence[RunKey]) -> set[RunKey]:
    if not keys:
        return set()
    named = select(runs.c.run_no, runs.c.run_id).where(*of_runs(runs, keys))
    return set(map(_key, connection.execute(named.with_for_update(skip_locked=True))))


def _spared_by_its_fork(locked: Locked) -> SparedRun | None:
    """A run goes only after its fork, which may have been made, or spared, since the plan was."""
    row = locked.row
    fork = next_fork(locked.connection, row) if row.forked_to or row.needs_adoption else None
    if fork is None or fork.erased:
        return None
    detail = f"its fork {fork.run_id} has a copy, and was not erased"
    return SparedRun(run_id=locked.row.run_id, why="legal_hold" if fork.legal_hold else "open", detail=detail)


def place_hold(store: LocalBase, run_id: str, *, reason: str, actor: str | None = None) -> RunSummary:
    return _set_hold(store, run_id, reason, actor, lift=False)


def lift_hold(store: LocalBase, run_id: str, *, reason: str, actor: str | None = None) -> RunSummary:
    return _set_hold(store, run_id, reason, actor, lift=True)


def _set_hold(store: LocalBase, run_id: str, reason: str, actor: str | None, *, lift: bool) -> RunSummary:
    data = admin_data(reason, actor or store.author.name)
    store.run(run_id)
    with store.database.writing() as connection, locked_even_if_damaged(store, connection, run_id) as locked:
        if lift in (locked.change.state.legal_hold, locked.row.legal_hold):  # only damage makes them differ
            locked.change.append_own(HoldLifted(data=data) if lift else HoldPlaced(data=data))
    return store.run(run_id)


def admin_data(reason: str, actor: str) -> AdminData:
    given = checked(Justified, reason=reason, actor=actor)
    return AdminData(actor=given.actor and redact_text(given.actor), reason=redact_text(given.reason))


def remove_content(connection: Connection, tenant: str, run: RunKey, *, until: int) -> None:
    _empty_bodies(connection, run, until=until)
    _forget(connection, tenant, [run])


def _forget(connection: Connection, tenant: str, erased: Sequence[RunKey]) -> None:
    waiting_roots.erase(connection, tenant, [run.run_id for run in erased])
    upkeep.forget(connection, tenant, erased)


def _empty_bodies(connection: Connection, run: RunKey, *, until: int) -> None:
    """Leaves of each body only its digest. The salt goes with the text."""
    log.rewrite_bodies(connection, run, _digest_alone, until=until)


def _digest_alone(body: bytes) -> bytes:
    with suppress(*MALFORMED):
        if len(digest := bodies.digest_of(body)) == len(NO_HASH):
            return bodies.withheld(digest).stored
    # A damaged body may still hold text, so it goes too. `verify` goes on naming its event.
    return bodies.withheld(NO_HASH).stored


def _to_keep(connection: Connection, tenant: str, rows: Sequence[Any]) -> list[dict[str, Any]]:
    """For each run, what was read from the content, and is no content itself. A damaged run has none."""
    try:
        recounts = recounts_to_keep(connection, tenant, list(map(_key, rows)))
    except Exception as error:
        if not is_damage(error):
            raise
        return [{}] if len(rows) == 1 else [_to_keep(connection, tenant, [row])[0] for row in rows]
    return [{"links": _links(connection, row), "recounts": recounts[_key(row)]} for row in rows]


def _links(connection: Connection, row: Any) -> list[CauseLink]:
    if row.errors and not row.erased:
        with suppress(Refused, *MALFORMED):
            return links_to_keep([read_event(record) for record in log.read_run(connection, _key(row))])
    return []


def _refusal(spared: SparedRun) -> Refused:
    return Refused("not_erasable", f"run {spared.run_id} is spared: {spared.detail}", {"why": spared.why})
