"""A tenant's key for digests that go where readers see them, as into a run's id."""

import secrets

from sqlalchemy import select

from firstcause.api.local.base import LocalBase
from firstcause.eventstore.tables import digest_keys
from firstcause.projections.indexes.counts import insert_into
from firstcause.projections.run.views import DigestKey


def digest_key(store: LocalBase) -> DigestKey:
    """Made at its first use. Of several that race, the first to commit gives it to all."""
    stored = select(digest_keys.c.secret).where(digest_keys.c.tenant == store.tenant)
    with store.database.reading() as connection:
        secret = connection.scalar(stored)
    if secret is None:
        with store.database.writing() as connection:
            new = insert_into(connection, digest_keys).values(
                tenant=store.tenant, secret=secrets.token_bytes(32)
            )
            connection.execute(new.on_conflict_do_nothing())
            secret = connection.execute(stored).scalar_one()
    return DigestKey(hex=secret.hex())
