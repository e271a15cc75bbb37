"""What follows from the declarations of the event types. Nothing here lists a type by hand."""

from typing import Any

from firstcause.eventstore import events, own_events
from firstcause.eventstore.events import NewEvent

EVENT_TYPES: dict[str, type[NewEvent]] = {
    model.model_fields["type"].default: model
    for model in (*vars(events).values(), *vars(own_events).values())
    if isinstance(model, type)
    and issubclass(model, NewEvent)
    and not model.model_fields["type"].is_required()
}
WRITER_EVENTS = {name: model for name, model in EVENT_TYPES.items() if model.permission}
OWN_EVENTS = {name: model for name, model in EVENT_TYPES.items() if not model.permission}
INTENTS = frozenset(name for name, model in EVENT_TYPES.items() if model.is_intent)
ERRORS = frozenset(name for name, model in EVENT_TYPES.items() if model.is_error)


def is_newer(event_type: str, version: int) -> bool:
    """Whether only a later release understands such an event. A reader then says so, and does not guess."""
    model = EVENT_TYPES.get(event_type)
    return version > model.version if model else not event_type.startswith("x.")


def version_to_read(event_type: str, version: int) -> int:
    """The version in which readers get an event that is stored in this one."""
    model = EVENT_TYPES.get(event_type)
    return model.version if model and version in model.upcasts else version


def upcast_facts(event_type: str, version: int, facts: dict[str, Any]) -> dict[str, Any]:
    for earlier in range(version, version_to_read(event_type, version)):
        facts = EVENT_TYPES[event_type].upcasts[earlier].facts(facts)
    return facts


def upcast_data(event_type: str, version: int, data: Any) -> Any:
    for earlier in range(version, version_to_read(event_type, version)):
        data = EVENT_TYPES[event_type].upcasts[earlier].data(data)
    return data
