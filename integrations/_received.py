"""A call's arguments as its function receives them, after the framework's validation and hooks."""

import dataclasses
from collections.abc import Awaitable, Callable, Iterable, Mapping
from decimal import Decimal
from functools import cache, lru_cache, partial
from itertools import dropwhile
from typing import Any

from pydantic import BaseModel, TypeAdapter

from firstcause import Event, Paused, Tool
from firstcause.eventstore.codec import json_safe
from firstcause.integrations._past import Past
from firstcause.integrations._taken import Taken
from firstcause.projections.run.views import CallState, Next
from firstcause.projections.secrets.redaction import mask
from firstcause.recorder.awaiting import to_the_end
from firstcause.recorder.defaults import without_defaults
from firstcause.recorder.schemas import Mismatch, arguments_in
from firstcause.recorder.screening import needs_approval

RECEIVED = "x.received"
"""The function got other arguments than its start shows, and they needed no decision."""
_NAMING = {"step", "tool_call_id", "tool"}


@dataclasses.dataclass(frozen=True)
class Received:
    shown: dict[str, Any]
    """For the log and for a person: the model's arguments, but for the values that something changed."""
    compared: dict[str, Any]
    """To tell the same write: as coerced, and without what differs at every call."""
    schema: Mapping[str, Any]


Confirm = Callable[[Received], Awaitable[None]]


def received(given: Any, values: Any, validate: Callable[[], Any], schema: Mapping[str, Any]) -> Received:
    """`given` is the model's. `validate` gives the `values` that would follow from it without any hook."""

    @cache
    def unhooked() -> tuple[Any, Any]:
        """Twice, to find the defaults that are made afresh, such as a timestamp."""
        try:
            return validate(), validate()
        except Exception:  # only a hook made them valid
            return {}, {}

    shown, compared = _read("", as_object(given), values, unhooked)
    return Received(shown, without_defaults(compared, schema), schema)


def as_object(arguments: Any) -> dict[str, Any]:
    try:
        return arguments_in(arguments)
    except Mismatch:
        return {}


def _read(name: str, given: Any, value: Any, unhooked: Callable[[], tuple[Any, Any]]) -> tuple[Any, Any]:
    """What to show of one value, and what to compare."""

    def below(key: Any) -> Callable[[], tuple[Any, Any]]:
        return lambda: (_part(unhooked()[0], key), _part(unhooked()[1], key))

    if isinstance(given, list) and isinstance(value, list | tuple) and len(given) == len(value):
        items = [_read(name, each, value[place], below(place)) for place, each in enumerate(given)]
        return [shown for shown, _ in items], [compared for _, compared in items]
    if not isinstance(given, dict) or (fields := fields_of(value)) is None:
        if is_a_reading_of(given, value):
            return given, json_safe(value.normalize() if isinstance(value, Decimal) else value)
        changed = _without_credentials(name, value)
        return changed, changed
    # What validation ignores was never the function's to get.
    shown = {
        key: each
        for key, each in given.items()
        if key in fields or each is None or _part(unhooked()[0], key) is _ABSENT
    }
    compared = {}
    for key, each in fields.items():
        if key in given:
            shown[key], compared[key] = _read(key, given[key], each, below(key))
            continue
        default, again = (found if found is _ABSENT else json_safe(found) for found in below(key)())
        if default == again and default is not _ABSENT:
            compared[key] = _without_credentials(key, default)
        if default == again and default != json_safe(each):
            shown[key] = _without_credentials(key, each)
    return shown, compared


_ABSENT: Any = object()


def _part(value: Any, key: str | int) -> Any:
    if isinstance(key, int):
        return value[key] if isinstance(value, list | tuple) and key < len(value) else _ABSENT
    return (fields_of(value) or {}).get(key, _ABSENT)


def fields_of(value: Any) -> dict[str, Any] | None:
    """By the names that the model uses."""
    if isinstance(value, BaseModel):
        declared = type(value).model_fields
        return {(name in declared and declared[name].alias) or name: each for name, each in value}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {str(json_safe(key)): each for key, each in value.items()} if isinstance(value, Mapping) else None


@lru_cache(maxsize=256)
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def is_a_reading_of(given: Any, value: Any) -> bool:
    """As 5 is of "5", and a date of its text."""
    try:
        kind: type = type(value)
        return bool(given == json_safe(value) or _adapter(kind).validate_python(given) == value)
    except Exception:
        return False


def _without_credentials(name: str, value: Any) -> Any:
    """A hook may add a key that the model is never to see."""
    return mask({name: json_safe(value)}).popitem()[1]


class _Changed(Exception):
    def __init__(self, shown: dict[str, Any]) -> None:
        super().__init__("the arguments changed, and need a decision")
        self.shown = shown


def all_changes_in(events: Iterable[Event], step: int | None, call_id: str) -> list[dict[str, Any]]:
    return [
        as_object(each.data["arguments"])
        for each in events
        if each.type in ("approval.requested", "tool.started")
        and (each.step, each.tool_call_id) == (step, call_id)
        and each.data.get("arguments") is not None
    ]


def changed_in(events: Iterable[Event], step: int | None, call_id: str) -> dict[str, Any] | None:
    """The arguments that the log shows of a call, if they are not the model's."""
    return next(reversed(all_changes_in(events, step, call_id)), None)


def changed_since_a_decision(past: Past, step: int | None, call_id: str) -> dict[str, Any] | None:
    """The arguments that a person was asked about again, after a decision on others."""
    own = (each for each in past.events if (each.step, each.tool_call_id) == (step, call_id))
    since = dropwhile(lambda each: each.type != "decision.recorded", own)
    return changed_in((each for each in since if each.type == "approval.requested"), step, call_id)


async def changed_now(taken: Taken, call: CallState) -> dict[str, Any] | None:
    if not (call.decision or call.attempts or call.action == "await_decision"):
        return None
    events = partial(taken.setup.store.events, taken.run_id, call.step, exact=True)
    return await to_the_end(lambda: changed_in(events(), call.step, call.tool_call_id))


async def ask_about(taken: Taken, call: CallState, shown: dict[str, Any] | None) -> None:
    """Makes the call wait for a decision, on `shown` if that is not what the model gave."""
    naming: dict[str, Any] = {} if shown is None else {"name": call.tool, "arguments": shown}
    await taken.run.request_approval(call.tool_call_id, step=call.step, **naming)


async def guard_as_received(
    taken: Taken,
    call: CallState,
    given: Any,
    first: Received,
    act: Callable[[Confirm], Awaitable[Any]],
    *,
    may_change: bool = False,
    not_run: tuple[type[BaseException], ...] = (),
    **more: Any,
) -> Any:
    """`Taken.guard`. `act` confirms the arguments just before the function gets them.

    `may_change` says that those need not be `first`. Raises `Paused` if they need a decision.
    """
    tool = taken.run.tools.get(call.tool or "")
    if tool and tool.spec.key:  # only now is the schema known, by which a misspelt key is refused
        Tool(name=tool.name, key=tool.spec.key, schema=first.schema)
    changed = await changed_now(taken, call)
    logged = as_object(given) if changed is None else changed
    is_fixed = call.attempts or call.settled or (may_change and changed is not None)
    expected = logged if is_fixed else first.shown

    async def confirm(last: Received) -> None:
        if last.shown == expected:
            return
        if call.decision == "approve" or needs_approval(tool, last.shown):
            raise _Changed(last.shown)
        event = {"type": RECEIVED, "step": call.step, "tool_call_id": call.tool_call_id}
        await taken.run.append(event | {"data": {"arguments": last.shown}})

    more |= {"step": call.step, "received": first.compared, "not_run": (*not_run, _Changed)}
    if expected != logged:
        more |= {"name": call.tool, "arguments": expected}
    try:
        return await taken.guard(call.tool_call_id, partial(act, confirm), **more)
    except _Changed as change:
        await ask_about(taken, call, change.shown)
    raise Paused(taken.run_id, [Next(action="await_decision", **call.model_dump(include=_NAMING))])
