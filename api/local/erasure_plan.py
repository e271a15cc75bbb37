"""Which runs an erasure takes, and which it spares and why."""

from collections import deque
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import cache, partial
from itertools import islice
from typing import Any

from sqlalchemy import Row, select

from firstcause.api.local.base import LocalBase
from firstcause.api.local.damaged_runs import is_beyond_repair, is_damage, is_held_by_its_log
from firstcause.api.local.families import next_fork
from firstcause.api.pages import each_item
from firstcause.api.store import runs_below
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.queries import EventQuery
from firstcause.eventstore.tables import runs
from firstcause.projections.proof.views import ErasedRun, EraseRequest, SparedRun
from firstcause.projections.run.state import RunState
from firstcause.projections.run.views import RunSummary, State

# What is done about a run does not make it younger. Else each backup would put its erasure off.
_ABOUT_A_RUN = (
    "restricted.read",
    "hold.placed",
    "hold.lifted",
    "run.labelled",
    "run.erased",
    "run.superseded",
)
_OPEN = ("running", "waiting")
_LOOKED_AT = 10
_RUNS_AT_ONCE = 100


def why_spared(run: RunSummary | RunState) -> SparedRun | None:
    """Only a guarded run counts as open. Nothing resumes an observed one, and most never record an end."""
    if run.legal_hold:
        return SparedRun(run_id=run.run_id, why="legal_hold", detail="it is under a legal hold")
    if run.mode == "guarded" and run.status in _OPEN and not run.erased:
        return SparedRun(
            run_id=run.run_id, why="open", detail=f"it is still {run.status}, so cancel it first"
        )
    return None


def spared_for_its_write(run: State) -> SparedRun | None:
    """A proxy holds up a tool's writes for as long as one is in doubt, and an erased run holds up nothing."""
    if run.for_workers or not any(each.action == "query_receipt" for each in run.next):
        return None
    detail = "its write may or may not have taken effect, so record its receipt first"
    return SparedRun(run_id=run.run_id, why="open", detail=detail)


def spared_as_damaged(run_id: str) -> SparedRun:
    detail = "it cannot be read, and may be unfinished: run firstcause rebuild, and erase it by its id"
    return SparedRun(run_id=run_id, why="damaged", detail=detail)


def may_be_unfinished(run: RunSummary | Row[Any]) -> bool:
    return bool(run.needs_person or (run.mode == "guarded" and run.status in _OPEN))


def _above(run: RunSummary) -> str | None:
    return run.parent.run_id if run.parent else run.forked_from


class Plan:
    """The chosen runs, their descendants and the forks that hold copies of them, in that order."""

    def __init__(self, store: LocalBase, request: EraseRequest) -> None:
        self._store = store
        self._named = request.run_id
        self._only = None if request.only is None else set(request.only)
        self._seen: set[str] = set()
        self._shields: dict[str, SparedRun | None] = {}
        self._kept_by_forks: dict[str, SparedRun | None] = {}
        # Read once for each ancestor: a hold that is placed later shows in the row.
        self._is_held_by_its_log = cache(partial(is_held_by_its_log, store))
        self.given_up: str | None = None
        """The named run, if it is unfinished and too damaged ever to be finished."""
        self.to_erase: list[ErasedRun] = []
        self.spared: list[SparedRun] = []
        self.already_erased = 0
        chosen = iter(self._chosen(request))
        while some := list(islice(chosen, _RUNS_AT_ONCE)):
            childless = self._childless(some)
            for run in some:
                self._judge_family(run, childless)

    def forget_ancestors(self) -> None:
        """So that `spared_since` reads them again."""
        self._shields.clear()

    def spared_since(self, run: ErasedRun) -> SparedRun | None:
        """A long erasure must heed a hold that an ancestor was put under after the plan was made."""
        return self._spared_by_an_ancestor(run.run_id, run.parent_id or run.forked_from)

    def _judge_family(self, chosen: RunSummary, childless: set[str]) -> None:
        family = deque([chosen])
        while family:
            run = family.pop()
            # A writer may name any parent, so the links can form a circle.
            if run.run_id not in self._seen:
                self._seen.add(run.run_id)
                self._judge(run)
                if run.run_id not in childless:
                    family += self._store.runs(parent_id=run.run_id, newest_first=True)
                family.extendleft(islice(self._forks_after(run), 1))

    def _childless(self, some: Iterable[RunSummary]) -> set[str]:
        """Most runs are, and one statement tells for many."""
        names = {run.run_id for run in some}
        children = (runs.c.tenant == self._store.tenant, runs.c.parent_id.in_(names))
        with self._store.database.reading() as connection:
            return names.difference(connection.scalars(select(runs.c.parent_id).distinct().where(*children)))

    def _chosen(self, request: EraseRequest) -> Iterable[RunSummary]:
        if request.run_id is not None:
            named = self._store.run(request.run_id)
            if may_be_unfinished(named) and not named.held and is_beyond_repair(self._store, named.run_id):
                self.given_up = named.run_id
            return [named]
        found = self._store.runs(labels=request.labels, until=request.before)
        if (before := request.before) is None:
            return found
        # A fork goes with its source, so a chat that went on in a fork is as young as that fork.
        return (
            run
            for run in found
            if all(self._is_older(each, before) for each in (run, *self._forks_after(run)))
        )

    def _forks_after(self, run: RunSummary) -> Iterator[RunSummary]:
        """Each has a copy of the run's history, or of its writes."""
        seen = {run.run_id}
        while (fork := self._next_fork(run)) and fork.run_id not in seen:
            seen.add(fork.run_id)
            yield (run := fork)

    def _next_fork(self, run: RunSummary) -> RunSummary | None:
        # A run that was restored from before its fork needs adoption, unless it is erased.
        if not (run.forked_to or run.needs_adoption or run.erased):
            return None
        with self._store.database.reading() as connection:
            fork = next_fork(connection, self._store.run_row(connection, run.run_id))
        return self._find(fork.run_id) if fork else None

    def _spared_by_a_fork(self, run: RunSummary) -> SparedRun | None:
        """To call a run erased while a copy stays would be a false assurance."""
        if (first := self._next_fork(run)) is None:
            return None
        if first.run_id not in self._kept_by_forks:
            holders = (
                each
                for fork in self._forks_after(run)
                for each in (fork, *runs_below(self._store, fork.run_id))
            )
            self._kept_by_forks[first.run_id] = next(filter(None, map(why_spared, holders)), None)
        if kept := self._kept_by_forks[first.run_id]:
            detail = f"its fork {kept.run_id} has a copy, and {kept.detail}"
            return SparedRun(run_id=run.run_id, why=kept.why, detail=detail)
        return None

    def _is_older(self, run: RunSummary, time: datetime) -> bool:
        if run.updated_at < time:
            return True
        query = EventQuery(run_id=run.run_id, since=time, recorded=True, exact=True)
        since = each_item(lambda after: self._store.event_page(query, after, _LOOKED_AT))
        try:
            return all(event.type in _ABOUT_A_RUN for event in since)
        except Exception as error:
            if not is_damage(error):
                raise
            return False  # a recent event that cannot be read may be of any type

    def _why_spared(self, run: RunSummary) -> SparedRun | None:
        return None if run.run_id == self.given_up and not run.legal_hold else why_spared(run)

    def _spared_for_its_write(self, run: RunSummary) -> SparedRun | None:
        if run.run_id == self.given_up:
            return None
        try:
            return spared_for_its_write(self._store.state(run.run_id))
        except Exception as error:
            if not is_damage(error):
                raise
            return spared_as_damaged(run.run_id)

    def _judge(self, run: RunSummary) -> None:
        parent_id = run.parent.run_id if run.parent else None
        if run.erased:
            self.already_erased += 1
        elif (
            spared := self._why_spared(run)
            or (run.needs_person and self._spared_for_its_write(run))
            or self._spared_by_an_ancestor(run.run_id, _above(run))
            or self._spared_by_a_fork(run)
        ):
            self.spared.append(spared)
        elif self._only is None or run.run_id in self._only:
            self.to_erase.append(
                ErasedRun(
                    run_id=run.run_id,
                    parent_id=parent_id,
                    forked_from=run.forked_from,
                    events=run.seq,
                    updated_at=run.updated_at,
                )
            )

    def _spared_by_an_ancestor(self, run_id: str, parent_id: str | None) -> SparedRun | None:
        """A hold covers a run's descendants, and an open run may yet need theirs."""
        shield = self._shield_from(parent_id)
        if shield is None:
            return None
        how = "is under a legal hold" if shield.why == "legal_hold" else "is still open"
        return SparedRun(
            run_id=run_id, why=shield.why, detail=f"it descends from {shield.run_id}, which {how}"
        )

    def _shield_from(self, name: str | None) -> SparedRun | None:
        line: dict[str, RunSummary] = {}
        while name and name not in self._shields and name not in line and (parent := self._find(name)):
            line[name] = parent
            name = _above(parent)
        shield = self._shields.get(name or "")
        for name, ancestor in reversed(line.items()):
            if not ancestor.legal_hold and self._is_held_by_its_log(name):
                ancestor = ancestor.model_copy(update={"legal_hold": True})
            own = self._why_spared(ancestor)
            # Whoever names a finished child means to erase it, even while a run above it goes on.
            if own and own.why == "open" and self._named is not None and name not in self._seen:
                own = None
            shield = self._shields[name] = shield if shield and shield.why == "legal_hold" else own or shield
        return shield

    def _find(self, run_id: str) -> RunSummary | None:
        try:
            return self._store.run(run_id)
        except Refused as refusal:
            if refusal.code != "not_found":
                raise
            return None
