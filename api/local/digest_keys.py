"""A tenant's keys for digests that go where readers see them, as into a run's id."""

import secrets
from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, select

from firstcause.api.local.base import LocalBase
from firstcause.eventstore.tables import digest_keys
from firstcause.projections.indexes.counts import insert_into
from firstcause.projections.run.views import DigestKey

_STORED = (
    select(digest_keys.c.secret)
    .where(digest_keys.c.tenant == bindparam("tenant"))
    .order_by(digest_keys.c.is_own.desc(), digest_keys.c.secret)
)


def digest_key(store: LocalBase) -> DigestKey:
    """Made at its first use. Of several that race, the first to commit gives it to all."""
    with store.database.reading() as connection:
        keys = keys_of(connection, store.tenant)
    if not keys:
        with store.database.writing() as connection:
            _add(connection, store.tenant, secrets.token_bytes(32), is_own=True)
            keys = keys_of(connection, store.tenant)
    return DigestKey(hex=keys[0], restored=keys[1:])


def keys_of(connection: Connection, tenant: str) -> list[str]:
    """In hex, and the tenant's own first."""
    return [secret.hex() for secret in connection.scalars(_STORED, {"tenant": tenant})]


def restore_keys(connection: Connection, tenant: str, keys: Sequence[str]) -> None:
    """The first becomes the tenant's own if it has none yet. That never changes, since proxies keep it."""
    for place, secret in enumerate(map(bytes.fromhex, keys)):
        if not place:
            _add(connection, tenant, secret, is_own=True)
        _add(connection, tenant, secret, is_own=False)


def _add(connection: Connection, tenant: str, secret: bytes, *, is_own: bool) -> None:
    """Does nothing if the tenant has that key, or would have two of its own."""
    new = insert_into(connection.dialect.name, digest_keys).values(
        tenant=tenant, secret=secret, is_own=is_own
    )
    connection.execute(new.on_conflict_do_nothing())
