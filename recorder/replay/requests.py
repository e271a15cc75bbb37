"""Compares each request of a replay with the recorded one."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from firstcause.eventstore import codec
from firstcause.eventstore.events import ToolSpec
from firstcause.eventstore.stored import Event
from firstcause.projections.providers import provider_of_format
from firstcause.recorder.held_run import HeldRun
from firstcause.recorder.replay.views import Kind
from firstcause.recorder.replica import Replica


class Difference(NamedTuple):
    kind: Kind
    detail: str
    recorded: Any
    replayed: Any


class RecordedRequests:
    """Folds the record as far as the replay has come, since a request does not store its history."""

    def __init__(self, events: Sequence[Event]) -> None:
        self._events = events
        self._replica = Replica(events[0].run_id)
        self._tools: dict[str, Any] = {}
        self._specs: dict[str, tuple[ToolSpec, dict[str, Any]]] = {}

    def difference(
        self, request: Event, held: HeldRun, format: str, last_steps: int | None
    ) -> Difference | None:
        """From the newest request of the held run."""
        for event in self._events[self._replica.state.seq : request.seq - 1]:
            self._replica.add(event)
            if "wording" in event.facts:
                self._tools = {}
            if event.type in ("run.started", "run.resumed", "run.forked"):
                self._tools |= {tool["name"]: _as_shown(tool) for tool in event.data.get("tools", ())}
        kept = (request.data.get("context") or {}) if isinstance(request.data.get("context"), dict) else {}
        recorded = self._replica.transcript.fields(format, kept.get("last_steps"))
        with held.journal.replica() as replica:
            replayed = replica.transcript.fields(format, last_steps)
            # As it was stored, so that credentials are out of both sides.
            asked = replica.request
        assert asked
        tools = {
            name: self._shown(tool.spec) for name, tool in held.tools.items() if name not in held.undeclared
        }
        in_history = _in_history(recorded, replayed, format)
        if in_history and in_history.kind == "system":
            return in_history
        return (
            _in_fields("tools", "the tool", self._tools, tools) or _in_settings(request, asked) or in_history
        )

    def _shown(self, spec: ToolSpec) -> dict[str, Any]:
        """A spec never changes, so each is converted once."""
        if spec.name not in self._specs or self._specs[spec.name][0] is not spec:
            self._specs[spec.name] = spec, _as_shown(codec.json_safe(spec.model_dump()))
        return self._specs[spec.name][1]


def _as_shown(spec: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a tool's declaration that the model sees."""
    return {name: spec[name] for name in ("description", "schema") if spec.get(name)}


def _in_settings(recorded: Event, replayed: Event) -> Difference | None:
    sides = [{name: event.data.get(name) for name in ("provider", "model")} for event in (recorded, replayed)]
    providers = {side["provider"] for side in sides} - {None}  # only an SDK's own method names one
    if sides[0]["model"] != sides[1]["model"] or len(providers) > 1:
        return Difference("model", "another model is asked", *sides)
    params = (event.data.get("params") or {} for event in (recorded, replayed))
    return _in_fields("parameters", "the parameter", *params)


def _in_fields(
    kind: Kind, noun: str, recorded: Mapping[str, Any], replayed: Mapping[str, Any]
) -> Difference | None:
    for name in {**recorded, **replayed}:
        sides = [{name: side[name]} if name in side else None for side in (recorded, replayed)]
        if sides[0] != sides[1]:
            how = "is new" if name not in recorded else "is gone" if name not in replayed else "differs"
            return Difference(kind, f"{noun} {name} {how}", *sides)
    return None


def _in_history(recorded: dict[str, Any], replayed: dict[str, Any], format: str) -> Difference | None:
    if recorded == replayed:
        return None
    provider = provider_of_format(format)
    systems = [
        list(_system_of(fields, provider.system_field, provider.history_field))
        for fields in (recorded, replayed)
    ]
    if systems[0] != systems[1]:
        sides = (each[0] if len(each) == 1 else each or None for each in systems)
        return Difference("system", "the system prompt differs", *sides)
    pairs = zip_longest(recorded[provider.history_field], replayed[provider.history_field])
    for place, (one, other) in enumerate(pairs, 1):
        if one != other:
            return Difference("history", f"the history differs from its message {place} on", one, other)
    return Difference("history", "the history differs", recorded, replayed)


def _system_of(fields: dict[str, Any], system_field: str | None, history_field: str) -> Iterator[Any]:
    if system_field in fields:
        yield fields[system_field]
    yield from (item.get("content") for item in fields[history_field] if item.get("role") == "system")
