"""Checks every request's token against the database, at the cost of one query for all that wait."""

from starlette.types import Scope

from firstcause.api.access.tokens import Token, Tokens, active, digest_of
from firstcause.api.http.rounds import Rounds
from firstcause.eventstore.errors import Refused


def digest_in(scope: Scope) -> bytes:
    """The digest of the request's token."""
    header = next((value for name, value in scope["headers"] if name == b"authorization"), b"")
    scheme, _, secret = header.decode("latin-1").partition(" ")
    if scheme.lower() != "bearer" or not secret.strip():
        raise Refused("unauthorized", "the request has no bearer token in its Authorization header")
    return digest_of(secret.strip())


class Authenticator:
    """Nothing is cached. A request is answered by a query that began after it arrived, so a token that was
    revoked on any server is refused from then on."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self.find = Rounds(self._find_all).ask

    async def check(self, scope: Scope) -> Token:
        return active(await self.find(digest_in(scope)))

    def _find_all(self, digests: list[bytes]) -> list[Token | None]:
        found = self._tokens.find_all(set(digests))
        return [found.get(digest) for digest in digests]
