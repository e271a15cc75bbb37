"""A call's arguments, made fit to leave the store."""

from contextlib import suppress
from itertools import islice
from typing import Any

from firstcause.api.narration import brief
from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused
from firstcause.projections.secrets.redaction import redact

_MOST_ARGUMENTS = 20
_NAME_CHARS = 100
_VALUE_CHARS = 300


def masked_and_cut(arguments: Any) -> tuple[Any, bool]:
    """Also says whether anything was cut. Masking comes first, since a cut can spoil a credential's shape."""
    if isinstance(arguments, str):
        with suppress(ValueError, Refused):
            arguments = codec.json_safe(codec.parse(arguments))
    # A notice goes to other people's servers, so it gets the strict treatment of an error.
    whole = redact(arguments)
    if isinstance(whole, dict):
        first = islice(whole.items(), _MOST_ARGUMENTS)
        short = {_cut(name, _NAME_CHARS): _cut(value, _VALUE_CHARS) for name, value in first}
    else:
        short = _cut(whole, _VALUE_CHARS)
    return short, short != whole


def _cut(value: Any, limit: int) -> Any:
    text = value if isinstance(value, str) else codec.dumps(value).decode()
    return value if len(text) <= limit else brief(text, limit)
