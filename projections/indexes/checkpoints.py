"""A checkpoint is the position in a tenant's feed up to which a named consumer has done its work."""

import hashlib

from sqlalchemy import BigInteger, Connection, bindparam, func, literal, select

from firstcause.projections.tables import checkpoints

_NAMED = (checkpoints.c.tenant == bindparam("of_tenant"), checkpoints.c.name == bindparam("of_name"))
_POSITION = select(checkpoints.c.position).where(*_NAMED)
_MOVE = checkpoints.update().where(*_NAMED).values(position=bindparam("to"))


def position(connection: Connection, tenant: str, name: str) -> int:
    found = connection.scalar(_POSITION, {"of_tenant": tenant, "of_name": name})
    # A SQLite column may hold anything. `verify` and `rebuild` must still run.
    return found if isinstance(found, int) else 0


def lock(connection: Connection, tenant: str) -> None:
    """Until this write transaction ends, no other changes the tenant's checkpoints or indexes.

    No append takes the lock. Whoever needs a run's lock as well must take that one first.
    """
    # SQLite has one writer anyway. Citus would free a row's lock before the shards have committed.
    if connection.dialect.name == "postgresql":
        digest = hashlib.sha256(f"firstcause indexes {tenant}".encode()).digest()
        key = int.from_bytes(digest[:8], signed=True)
        connection.execute(select(func.pg_advisory_xact_lock(literal(key, BigInteger))))


def move(connection: Connection, tenant: str, name: str, to: int) -> None:
    """Under the lock."""
    if not connection.execute(_MOVE, {"of_tenant": tenant, "of_name": name, "to": to}).rowcount:
        connection.execute(checkpoints.insert(), {"tenant": tenant, "name": name, "position": to})
