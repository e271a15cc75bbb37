"""A call's id, name and arguments in the form that a provider accepts."""

import hashlib
import re
from typing import Any

from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused
from firstcause.projections.providers.history import Call
from firstcause.projections.providers.parts import as_text

# Gemini refuses a step whose first call has no signature, and documents this for calls that it did not make.
PLACEHOLDER_SIGNATURE = "skip_thought_signature_validator"
_NOT_PLAIN = re.compile(r"[^a-zA-Z0-9_-]")
_MAX_NAME_LENGTH = 64


class CallIds:
    """Gives ids that are unique and short enough.

    An id depends only on those before it, so a longer history keeps the provider's prompt cache.
    """

    def __init__(self, max_length: int, *, plain: bool = False) -> None:
        self.max_length = max_length
        self.plain = plain
        self.uses: dict[str, int] = {}

    def take(self, wanted: str) -> str:
        base = _NOT_PLAIN.sub("_", wanted) if self.plain else wanted
        given = base
        if len(base) > self.max_length:
            base = given = f"call_{hashlib.sha256(wanted.encode()).hexdigest()[:24]}"
        while given in self.uses:
            self.uses[base] += 1
            suffix = f"_{self.uses[base]}"
            given = base[: self.max_length - len(suffix)] + suffix
        self.uses[given] = 1
        return given


def plain_name(call: Call) -> str:
    return _NOT_PLAIN.sub("_", call.name)[:_MAX_NAME_LENGTH]


def with_accepted_name(made: dict[str, Any], call: Call) -> dict[str, Any]:
    """A model may make up a name that its own provider then refuses in every later request."""
    name = made.get("name")
    is_accepted = isinstance(name, str) and name and (call.is_declared or not _NOT_PLAIN.search(name))
    return made if is_accepted else made | {"name": plain_name(call)}


def arguments_text(call: Call) -> str:
    return "{}" if call.arguments in (None, "") else as_text(call.arguments)


def arguments_object(call: Call) -> dict[str, Any]:
    """Arguments that are no object are wrapped, so that the model can see its own mistake."""
    arguments = call.arguments
    if isinstance(arguments, str):
        try:
            arguments = codec.json_safe(codec.parse(arguments.strip() or "{}"))
        except (ValueError, Refused):
            return {"invalid_json": arguments}
    if arguments is None:
        return {}
    return arguments if isinstance(arguments, dict) else {"value": arguments}


def in_order_sent(answered: list[tuple[Call, str]]) -> list[tuple[Call, str]]:
    """An imported step's results as they came, and then those that never did."""
    return sorted(answered, key=lambda pair: (pair[0].answer.raw is None, pair[0].answer.seq))
