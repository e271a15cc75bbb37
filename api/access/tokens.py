"""Bearer tokens. The database holds only their digests."""

import hashlib
import secrets
from collections.abc import Collection
from datetime import datetime
from typing import Any, Literal

from pydantic import Field
from sqlalchemy import Row, bindparam, select, update

from firstcause.api.roles import Role
from firstcause.eventstore import clock
from firstcause.eventstore.database import Database, Question
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.events import Moment, Name
from firstcause.eventstore.queries import checked
from firstcause.eventstore.signals import Frozen
from firstcause.eventstore.stored import View
from firstcause.eventstore.tables import tokens
from firstcause.projections.drafts import check_name

PREFIX = "fct_"
# A list of digests has its statement rewritten and planned each time, which costs as much as so many lookups.
_FEW = 3
_FIRST_ID = "first"


class Token(View):
    """All that is known of a token, which does not include the token itself."""

    id: str
    name: str = Field(description="Stored as `recorded_by` of the events that it writes.")
    role: Role
    tenant: str
    status: Literal["active", "expired", "revoked"]
    created_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None


class _NewToken(Frozen):
    role: Role
    tenant: Name
    name: Name | None = None
    expires_at: Moment | None = None


def digest_of(secret: str) -> bytes:
    # A token is 192 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode("utf-8", "backslashreplace")).digest()


class Tokens:
    """The tokens of every tenant in one database."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._all = select(tokens, database.now.label("now"))
        self._one = self._all.where(tokens.c.digest == bindparam("digest"))
        self._several = self._all.where(tokens.c.digest.in_(bindparam("digests", expanding=True)))

    def create(
        self, role: Role, tenant: str, *, name: str | None = None, expires_at: datetime | None = None
    ) -> tuple[str, Token]:
        """The secret, which can never be read again, and its description."""
        wanted = checked(_NewToken, role=role, tenant=tenant, name=name, expires_at=expires_at)
        while (secret := self._add(secrets.token_hex(4), wanted)) is None:
            pass
        return secret, self.find_all([digest_of(secret)])[digest_of(secret)]

    def create_first(self, tenant: str) -> str | None:
        """An admin token, if the store never had any. Of several servers that start at once, one gets it."""
        with self._database.reading() as connection:
            if connection.execute(select(tokens.c.id).limit(1)).first():
                return None
        return self._add(_FIRST_ID, checked(_NewToken, role="admin", tenant=tenant, name="admin"))

    def _add(self, token_id: str, wanted: _NewToken) -> str | None:
        secret = PREFIX + secrets.token_hex(24)
        row = self._database.insert(tokens).values(
            digest=digest_of(secret),
            id=token_id,
            tenant=wanted.tenant,
            role=wanted.role,
            name=wanted.name or f"{wanted.role}-{token_id}",
            created_at=self._database.now,
            expires_at=wanted.expires_at and clock.to_micros(wanted.expires_at),
        )
        with self._database.writing() as connection:
            added = connection.execute(row.on_conflict_do_nothing().returning(tokens.c.id)).first()
        return secret if added else None

    def find_all(self, digests: Collection[bytes]) -> dict[bytes, Token]:
        if len(digests) <= _FEW:
            answers = self._database.ask(*(Question(self._one, {"digest": digest}) for digest in digests))
            return {row.digest: _described(row) for rows in answers for row in rows}
        with self._database.reading() as connection:
            rows = connection.execute(self._several, {"digests": list(digests)})
            return {row.digest: _described(row) for row in rows}

    def check(self, digest: bytes) -> Token:
        """The active token that has this digest, as the database has it now. Or refuses."""
        return active(self.find_all([digest]).get(digest))

    def listed(self, tenant: str | None = None) -> list[Token]:
        chosen = self._all.order_by(tokens.c.created_at, tokens.c.id)
        if tenant is not None:
            check_name("tenant", tenant)
            chosen = chosen.where(tokens.c.tenant == tenant)
        with self._database.reading() as connection:
            return [_described(row) for row in connection.execute(chosen)]

    def revoke(self, which: str, tenant: str | None = None) -> Token:
        """Revokes by id, by name, or by the token itself."""
        known = self.listed(tenant)
        given = self.find_all([digest_of(which)]).values()
        named = [token for token in known if token.name == which]
        found = (
            [token for token in known if token.id == which or token in given]
            or [token for token in named if token.status == "active"]
            or named[-1:]
        )
        if not found:
            raise Refused("not_found", "no token has that id, name or value")
        if len(found) > 1:
            ids = ", ".join(token.id for token in found)
            raise Refused("invalid_request", f"{len(found)} tokens have that name: give one of the ids {ids}")
        chosen = tokens.c.id == found[0].id
        with self._database.writing() as connection:
            revoke = update(tokens).where(chosen, tokens.c.revoked_at.is_(None))
            connection.execute(revoke.values(revoked_at=self._database.now))
            return _described(connection.execute(self._all.where(chosen)).one())


def active(token: Token | None) -> Token:
    if token is None:
        raise Refused("unauthorized", "the token is not known")
    if token.status != "active":
        raise Refused("unauthorized", f"the token is {token.status}")
    return token


def _described(row: Row[Any]) -> Token:
    expired = row.expires_at is not None and row.expires_at <= row.now
    return Token(
        id=row.id,
        name=row.name,
        role=row.role,
        tenant=row.tenant,
        status="revoked" if row.revoked_at else "expired" if expired else "active",
        created_at=clock.to_time(row.created_at),
        expires_at=None if row.expires_at is None else clock.to_time(row.expires_at),
        revoked_at=None if row.revoked_at is None else clock.to_time(row.revoked_at),
    )
