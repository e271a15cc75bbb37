"""Keyed digests that let the rules compare content which they cannot read.

The key is the run's own and goes with an erasure, after which no digest confirms a guess.
"""

import hashlib
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.signals import Signal

_IDENTIFYING = (
    "code",
    "http_status",
    "exception",
    "grpc_status",
    "jsonrpc_code",
    "sqlstate",
    "finish_reason",
    "message",
)


def digest(key: bytes, value: Any, size: int = 8) -> str:
    return hashlib.blake2b(codec.canonical(value), key=key, digest_size=size).hexdigest()


def call_fingerprint(key: bytes, tool: str | None, arguments: Any) -> str:
    """Equal for the same request, however the model spaced or ordered its JSON."""
    return digest(key, [tool, _parsed(arguments)])


def key_arguments(arguments: Any, names: Collection[str] | None) -> Any:
    """Those of the arguments that make two writes the same write."""
    arguments = _parsed(arguments)
    if names and isinstance(arguments, dict):
        return {name: value for name, value in arguments.items() if name in names}
    return arguments


def _parsed(arguments: Any) -> Any:
    if isinstance(arguments, str):
        with suppress(ValueError, Refused):
            arguments = codec.parse_safe(arguments) if arguments.strip() else None
    return {} if arguments is None else arguments


def error_fingerprint(key: bytes, signal: Signal) -> str:
    return digest(key, [getattr(signal, name) for name in _IDENTIFYING])


def operation_id(key: bytes, step: int, call_id: str, fingerprint: str) -> str:
    """Follows from the call, so a restored run gives the same write, and no other, the same id."""
    return "op_" + digest(key, [step, call_id, fingerprint], 12)
