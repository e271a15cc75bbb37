"""The rule that a run asks the model only within its own budget and those of the runs above it."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from sqlalchemy import Connection, Row, bindparam, select

from firstcause.eventstore.events import HaltReason
from firstcause.eventstore.tables import runs
from firstcause.projections import run_index
from firstcause.projections.run import rules
from firstcause.projections.run.state import RunState

_MEASURES: tuple[HaltReason, ...] = ("steps", "tokens", "usd")
_IDS_A_STATEMENT = 500
_COLUMNS = [runs.c[f"{kind}_{measure}"] for kind in ("spent", "budget") for measure in _MEASURES]
_ROWS = select(runs.c.run_id, runs.c.parent_id, *_COLUMNS).where(runs.c.tenant == bindparam("tenant"))
_RUN = _ROWS.where(runs.c.run_id == bindparam("run_id"))
_CHILDREN = _ROWS.where(runs.c.parent_id.in_(bindparam("ids", expanding=True)))


def check_budgets(connection: Connection, tenant: str, state: RunState) -> bool:
    """Refuses once one is spent. Returns whether one of them is in dollars."""
    own = {"run_id": state.run_id, **run_index.run_columns(state)}
    is_priced = False
    for owner in (own, *(row._asdict() for row in runs_above(connection, tenant, state))):
        if limits := {measure: limit for measure in _MEASURES if (limit := owner[f"budget_{measure}"])}:
            spent = _spent(connection, tenant, owner, own)
            for measure, limit in limits.items():
                if spent[measure] >= limit:
                    raise rules.halted(owner["run_id"], measure)
            is_priced |= "usd" in limits
    if is_priced and state.unpriced:
        raise rules.halted(state.run_id, "unknown_price")
    return is_priced


def runs_above(connection: Connection, tenant: str, state: RunState) -> Iterator[Row[Any]]:
    """The nearest first."""
    parent_id, seen = (state.parent or {}).get("run_id"), {state.run_id}
    while parent_id and parent_id not in seen:
        row = connection.execute(_RUN, {"tenant": tenant, "run_id": parent_id}).first()
        if row is None:
            return
        yield row
        seen.add(parent_id)
        parent_id = row.parent_id


def _spent(connection: Connection, tenant: str, owner: dict[str, Any], own: dict[str, Any]) -> Counter[str]:
    """By the owner and all below it. `own` is newer than its row."""
    found, unread = {owner["run_id"]: owner}, [owner["run_id"]]
    while unread:
        ids, unread = unread[:_IDS_A_STATEMENT], unread[_IDS_A_STATEMENT:]
        for row in connection.execute(_CHILDREN, {"tenant": tenant, "ids": ids}):
            if row.run_id not in found:
                found[row.run_id] = row._asdict()
                unread.append(row.run_id)
    found[own["run_id"]] = own
    return Counter({name: sum(run[f"spent_{name}"] or 0 for run in found.values()) for name in _MEASURES})
