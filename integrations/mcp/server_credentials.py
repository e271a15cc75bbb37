"""Keeps the credentials that the proxy gave its server out of the store, where the server quotes them."""

import json
from collections.abc import Collection
from typing import Any
from urllib.parse import quote, quote_plus

from firstcause.adapter import without_echoes
from firstcause.integrations.mcp.json_values import Json

_SHORTEST_IN_AN_ERROR = 3
# A stored result answers a repeat, so it must not lose what equals a credential only by chance.
_SHORTEST_IN_A_RESULT = 8


class ServerCredentials:
    def __init__(self, secrets: Collection[str]) -> None:
        self._secrets = [each for each in secrets if len(each) >= _SHORTEST_IN_AN_ERROR]
        spelt = {
            spelling
            for each in secrets
            if len(each) >= _SHORTEST_IN_A_RESULT
            for spelling in _spellings(each)
        }
        self._longest_first = sorted(spelt, key=len, reverse=True)

    def out_of_error(self, signal: Json) -> Json:
        """As the store takes the secrets of a call's arguments out of it."""
        return {name: without_echoes(value, self._secrets) for name, value in signal.items()}

    def out_of_result(self, value: Any) -> Any:
        if not self._longest_first:
            return value
        if isinstance(value, dict):
            return {self.out_of_result(name): self.out_of_result(each) for name, each in value.items()}
        if isinstance(value, list):
            return [self.out_of_result(each) for each in value]
        if isinstance(value, str):
            for secret in self._longest_first:
                value = value.replace(secret, "[redacted]")
        return value


def _spellings(secret: str) -> set[str]:
    """As it is, in JSON, and in a URL."""
    raw = secret.encode(errors="surrogateescape")
    in_json = {json.dumps(secret, ensure_ascii=each)[1:-1] for each in (True, False)}
    return {secret, *in_json, quote(raw), quote(raw, safe=""), quote_plus(raw)}
