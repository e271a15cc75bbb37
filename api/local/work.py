"""Which runs wait for a worker. None of these reads a run that has no work."""

import itertools
from collections.abc import Sequence
from functools import cache
from typing import Any

from sqlalchemy import ColumnElement, Select, bindparam, func, select

from firstcause.api.local.base import LocalBase
from firstcause.api.pages import LISTED
from firstcause.eventstore import clock
from firstcause.eventstore.audit import unindexed
from firstcause.eventstore.database import Question
from firstcause.eventstore.queries import check_limit
from firstcause.eventstore.tables import runs
from firstcause.projections.drafts import check_name
from firstcause.projections.run.views import Backlog, ReadyRun
from firstcause.projections.run_index import is_ready


@cache
def _ready_of_agent(now: ColumnElement[int]) -> Select[Any]:
    named = (runs.c.tenant == bindparam("tenant"), runs.c.agent == bindparam("agent"))
    found = select(runs.c.ready_at, runs.c.run_id, runs.c.agent).where(*named, is_ready(now))
    return found.order_by(runs.c.ready_at).limit(bindparam("limit"))


def ready_runs(store: LocalBase, agents: Sequence[str], limit: int = LISTED) -> list[ReadyRun]:
    check_limit(limit)
    for agent in agents:
        check_name("agents", agent)
    statement, given = _ready_of_agent(store.database.now), {"tenant": store.tenant, "limit": limit}
    answers = store.database.ask(*(Question(statement, given | {"agent": agent}) for agent in agents))
    rows = itertools.chain.from_iterable(answers)
    return [ReadyRun(run_id=row.run_id, agent=row.agent) for row in sorted(rows)[:limit]]


def backlog(store: LocalBase) -> Backlog:
    own = runs.c.tenant == store.tenant
    # A run whose worker died has waited only since its lease ran out.
    since = func.coalesce(runs.c.lease_until, runs.c.ready_at)
    ready = select(func.count(), func.min(since)).where(own, is_ready(store.database.now))
    undecided = select(func.sum(runs.c.undecided)).where(
        own, runs.c.needs_person, unindexed(runs.c.status) == "waiting"
    )
    with store.database.reading() as connection:
        count, oldest = connection.execute(ready).one()
        decisions = connection.scalar(undecided) or 0
    waited_s = max(clock.now() - oldest, 0) / 1e6 if count else 0.0
    return Backlog(ready_runs=count, oldest_ready_s=waited_s, waiting_decisions=decisions)
