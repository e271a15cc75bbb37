"""Keeps the root span of a trace until its run can use it. Most traces never get a run, so roots expire."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Table, bindparam, select, tuple_

from firstcause.api.local.base import LocalBase
from firstcause.eventstore import clock
from firstcause.eventstore.tables import waiting_roots as roots

LONGEST_WAIT = clock.DAY
_IDS_AT_ONCE = 5000
# Each request deletes more than it adds, so the table shrinks again, and yet none has much to do.
_MORE_EXPIRED_THAN_ADDED = 1000

_OF_TRACES = (roots.c.tenant == bindparam("tenant"), roots.c.trace_id.in_(bindparam("ids", expanding=True)))
_FIND = select(*roots.c["trace_id", "priority", "span"]).where(*_OF_TRACES)
_DELETE = roots.delete().where(*_OF_TRACES)
_DELETE_UNLESS_REPLACED = _DELETE.where(roots.c.priority == bindparam("priority"))
_EXPIRED = (
    select(roots.c.tenant, roots.c.trace_id)
    .where(roots.c.arrived_at < bindparam("before"))
    .order_by(roots.c.arrived_at)
    .limit(bindparam("most"))
    .with_for_update(skip_locked=True)
)
_DELETE_EXPIRED = roots.delete().where(tuple_(roots.c.tenant, roots.c.trace_id).in_(_EXPIRED))


class WaitingRoot(NamedTuple):
    trace_id: str
    priority: int
    """A trace has one root, which only one of a higher priority replaces."""
    span: bytes


class WaitingRoots:
    """Those of the store's tenant."""

    def __init__(self, store: LocalBase) -> None:
        self._database = store.database
        self._tenant = store.tenant

    def keep(self, new: Sequence[tuple[str, int, bytes]]) -> None:
        """Durably. Each has the fields of a `WaitingRoot`, and no two are of one trace."""
        if not new:
            return
        now = clock.now()
        # Sorted, so that two requests lock their rows in the same order.
        rows = [
            WaitingRoot(*root)._asdict() | {"tenant": self._tenant, "arrived_at": now} for root in sorted(new)
        ]
        expired = {"before": now - LONGEST_WAIT, "most": len(rows) + _MORE_EXPIRED_THAN_ADDED}
        with self._database.writing() as connection:
            connection.execute(_keep(self._database.insert), rows).all()
            connection.execute(_DELETE_EXPIRED, expired)

    def find(self, trace_ids: Sequence[str]) -> list[WaitingRoot]:
        found: list[WaitingRoot] = []
        for start in range(0, len(trace_ids), _IDS_AT_ONCE):
            named = {"tenant": self._tenant, "ids": trace_ids[start : start + _IDS_AT_ONCE]}
            with self._database.reading() as connection:
                found += map(WaitingRoot._make, connection.execute(_FIND, named))
        return found

    def drop(self, root: WaitingRoot) -> None:
        named = {"tenant": self._tenant, "ids": [root.trace_id], "priority": root.priority}
        with self._database.writing() as connection:
            connection.execute(_DELETE_UNLESS_REPLACED, named)


def waiting_roots(store: LocalBase) -> WaitingRoots:
    return WaitingRoots(store)


def erase(connection: Connection, tenant: str, run_ids: Sequence[str]) -> None:
    connection.execute(_DELETE, {"tenant": tenant, "ids": run_ids})


@functools.cache
def _keep(insert: Callable[[Table], Any]) -> Any:
    new = insert(roots)
    kept = new.on_conflict_do_update(
        index_elements=["tenant", "trace_id"],
        set_={name: new.excluded[name] for name in ("priority", "span", "arrived_at")},
        where=new.excluded.priority > roots.c.priority,
    )
    # Only with RETURNING does SQLAlchemy send many rows as one statement.
    return kept.returning(roots.c.priority)
