"""The forms in which a write's arguments are compared across the runs of a family."""

from collections.abc import Callable, Sequence
from typing import Any

from firstcause.eventstore.stored import Event
from firstcause.projections.run import digests
from firstcause.projections.run.state import RunState
from firstcause.recorder.defaults import without_defaults


def forms_of(
    state: RunState,
    tool: str,
    arguments: Any,
    compared_as: dict[str, Any] | None,
    event_at: Callable[[int], Event],
) -> list[Any]:
    """As they were given, by the tool's key, without defaults, and as the call's start said of its own."""
    key, seq = state.spec(tool).get("key"), state.declared_at.get(tool)
    by_key = digests.key_arguments(arguments, key)
    forms = [arguments, by_key]
    if isinstance(by_key, dict):
        declared = event_at(seq).data.get("tools", ()) if seq else ()
        schema = next((each.get("schema") for each in reversed(declared) if each["name"] == tool), None)
        forms.append(without_defaults(by_key, schema or {}))
    # A recorder gives a call's place there if no other call can equal it.
    if compared_as is not None and compared_as.keys() != {"step", "tool_call_id"}:
        forms.append(digests.key_arguments(compared_as, key))
    return forms


def fingerprints(key: bytes, tool: str | None, forms: Sequence[Any]) -> list[str]:
    return sorted({digests.call_fingerprint(key, tool, form) for form in forms})
