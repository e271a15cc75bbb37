"""What model requests used and cost, in one run and across runs."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from sqlalchemy import Connection, select

from firstcause.api.local.base import LocalBase
from firstcause.eventstore.feed import RUNS_AT_ONCE
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.scattered import SeqRange
from firstcause.eventstore.tables import runs
from firstcause.projections.indexes.usage import queries, reading
from firstcause.projections.usage.totals import Pricer, lot_of, spent_fields
from firstcause.projections.usage.views import RunUsage, Spent, StepUsage, UsageQuery, UsageRow


def usage_rows(store: LocalBase, query: UsageQuery) -> list[UsageRow]:
    return queries.usage(store.database, store.tenant, query, store.policy.prices)


def run_usage(store: LocalBase, run_id: str) -> RunUsage:
    """From the log, so that looking at one run never waits for the index of all."""
    with store.database.snapshot() as connection:
        run = store.run_key(connection, run_id)
        family = [SeqRange(each) for each in _with_runs_below(connection, store.tenant, run)]
        return usage_in(store, connection, run, family)


def usage_in(store: LocalBase, connection: Connection, run: RunKey, ranges: Sequence[SeqRange]) -> RunUsage:
    """Of just these events, which may be the run's or those of runs below it."""
    pricer = Pricer(store.policy.prices)
    total: Counter[str] = Counter()
    own: Counter[str] = Counter()
    steps: defaultdict[int, Counter[str]] = defaultdict(Counter)
    for request in reading.requests_in(connection, store.tenant, ranges):
        priced = pricer.priced(lot_of(request.charge(agent=None)))
        total.update(priced)
        if request.run == run:
            own.update(priced)
            if request.record.step is not None:
                steps[request.record.step].update(priced)
    return RunUsage(
        run_id=run.run_id,
        total=Spent(**spent_fields(total)),
        own=Spent(**spent_fields(own)),
        steps=[StepUsage(step=step, **spent_fields(steps[step])) for step in sorted(steps)],
    )


def _with_runs_below(connection: Connection, tenant: str, run: RunKey) -> list[RunKey]:
    found, unread = {run}, [run.run_id]
    while unread:
        parents, unread = unread[:RUNS_AT_ONCE], unread[RUNS_AT_ONCE:]
        below = select(runs.c.run_no, runs.c.run_id).where(
            runs.c.tenant == tenant, runs.c.parent_id.in_(parents)
        )
        children = {RunKey(*row) for row in connection.execute(below)} - found
        found |= children
        unread += (child.run_id for child in children)
    return sorted(found)
