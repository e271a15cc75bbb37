"""Which child runs a restored run had. Its log does not name them, so its export does."""

from typing import Any

from sqlalchemy import Connection, Row, bindparam, select

from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.tables import restores, runs

_LISTED = select(restores.c.children).where(
    restores.c.run_id == bindparam("run_id"), restores.c.run_no == bindparam("run_no")
)
_STORED = select(runs.c.run_id).where(
    runs.c.tenant == bindparam("tenant"), runs.c.parent_id == bindparam("run_id")
)


def listed(connection: Connection, row: Row[Any]) -> list[str] | None:
    """By the export that it was restored from, if any. None for an export of 0.1.0, which does not say."""
    restore = connection.execute(_LISTED, {"run_id": row.run_id, "run_no": row.run_no}).first()
    if restore is None:
        return []
    return None if restore.children is None else list(codec.loads(restore.children))


def to_export(connection: Connection, row: Row[Any]) -> list[str] | None:
    """With those that this store lacks. An observed run is never forked or resumed, so it needs none."""
    earlier = listed(connection, row) if row.mode == "guarded" else None
    return None if earlier is None else sorted({*earlier, *_stored(connection, row)})


def check_none_is_missing(connection: Connection, row: Row[Any]) -> None:
    expected = listed(connection, row)
    if expected and (missing := set(expected) - _stored(connection, row)):
        detail = f"run {row.run_id} was restored without its child run {min(missing)}"
        advice = "whose writes could be repeated: restore that too"
        raise Refused("not_resumable", f"{detail}, {advice}", {"missing": sorted(missing)})


def _stored(connection: Connection, row: Row[Any]) -> set[str]:
    return set(connection.scalars(_STORED, {"tenant": row.tenant, "run_id": row.run_id}))
