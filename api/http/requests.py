"""The model of an operation's query or body, and the arguments that it holds."""

from functools import cache
from inspect import Parameter
from typing import Annotated, Any, Union, get_origin

from pydantic import BaseModel, Field, Json, PlainValidator, create_model

from firstcause.api.http.limits import MAX_BATCH
from firstcause.api.operations import Operation
from firstcause.eventstore.catalog import WRITER_EVENTS
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.events import CustomEvent
from firstcause.eventstore.queries import checked
from firstcause.eventstore.signals import Frozen
from firstcause.projections.drafts import Batch

_JsonInQuery = Annotated[Json[Any], Field(description='All of these, as in {"team": "billing"}.')]


def _within_limit(events: Any) -> list[Any]:
    if not isinstance(events, list):
        raise ValueError("expected a list of events")
    if len(events) > MAX_BATCH:
        raise Refused("too_large", f"a batch may hold at most {MAX_BATCH:,} events", {"max_batch": MAX_BATCH})
    return events


_AnyEvent: Any = Union[*WRITER_EVENTS.values(), CustomEvent]
# The document describes each type of event. The store checks them, once, and names what is wrong.
_Events = Annotated[
    list[Any],
    PlainValidator(
        _within_limit, json_schema_input_type=Annotated[list[_AnyEvent], Field(max_length=MAX_BATCH)]
    ),
]


@cache
def request_model(operation: Operation) -> type[BaseModel]:
    if isinstance(operation.request, type):
        return operation.request
    bases = tuple(operation.models.values())
    fields = {
        each.name: _field_for(each) for each in operation.in_request if each.name not in operation.models
    }
    fields |= dict.fromkeys(_sent_as_json(operation), (_JsonInQuery, None))
    if len(bases) == 1 and not fields:
        return bases[0]
    name = operation.request or f"{operation.name.title().replace('_', '')}Request"
    model: type[BaseModel] = create_model(
        name, __base__=bases or Frozen, __cls_kwargs__={"defer_build": False}, **fields
    )
    return model


def arguments_in(request: BaseModel, operation: Operation) -> dict[str, Any]:
    """By the name of the operation's parameter."""
    arguments = dict(request)
    for name in _sent_as_json(operation):
        if arguments[name] is None:
            del arguments[name]
    for name, model in operation.models.items():
        fields = {field: arguments.pop(field) for field in model.model_fields if field in arguments}
        arguments[name] = request if type(request) is model else checked(model, **fields)
    return arguments


def _field_for(parameter: Parameter) -> Any:
    kind = _Events if parameter.annotation is Batch else parameter.annotation
    return kind, ... if parameter.default is parameter.empty else parameter.default


@cache
def _sent_as_json(operation: Operation) -> list[str]:
    """A query has no form for an object."""
    models = operation.models.values() if operation.verb == "GET" else ()
    fields = (field for model in models for field in model.model_fields.items())
    return [name for name, field in fields if get_origin(field.annotation) is dict]
