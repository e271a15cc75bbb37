"""Turns a call of an operation into its request, and the answer into its result."""

from abc import update_abstractmethods
from collections.abc import Callable, Mapping
from functools import cache, wraps
from typing import Any, TypeVar
from urllib.parse import quote

from pydantic import BaseModel, TypeAdapter

from firstcause.api.operations import Operation, operations_of
from firstcause.eventstore import codec
from firstcause.eventstore.queries import checked
from firstcause.projections.drafts import Batch, check_name, draft_all, each_of, plain

Kind = TypeVar("Kind", bound=type)


def sends_operations_of(declared: type) -> Callable[[Kind], Kind]:
    """Implements each operation that a class leaves abstract, as a request through its `server`."""

    def complete(store: Kind) -> Kind:
        for operation in operations_of(declared):
            if getattr(getattr(store, operation.name), "__isabstractmethod__", False):
                setattr(store, operation.name, method_for(operation))
        update_abstractmethods(store)
        return store

    return complete


def method_for(operation: Operation) -> Callable[..., Any]:
    @cache
    def result() -> TypeAdapter[Any]:
        return TypeAdapter(operation.signature.return_annotation)

    @wraps(operation.method, updated=())
    def send(self: Any, /, *args: Any, **keywords: Any) -> Any:
        call = operation.signature.bind(self, *args, **keywords)
        call.apply_defaults()
        fields = _fields(operation, call.arguments)
        timeout_s = operation.timeout_s
        if callable(timeout_s):
            timeout_s = timeout_s(call.arguments)
        path = operation.path.format_map(
            {name: segment(name, call.arguments[name]) for name in operation.in_path}
        )
        if operation.verb == "GET":
            answer = self.server.get(path, as_params(fields), timeout_s=timeout_s)
        else:
            answer = self.server.post(path, fields, timeout_s=timeout_s, resend=operation.resend_is_safe)
        return None if operation.signature.return_annotation is None else result().validate_python(answer)

    return send


def _fields(operation: Operation, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The query or the body, JSON-safe."""
    fields: dict[str, Any] = {}
    batches = {}
    for parameter in operation.in_request:
        value = arguments[parameter.name]
        if parameter.annotation is Batch:
            batches[parameter.name] = with_ids(value)
        elif parameter.name in operation.models:
            fields |= _given_in(value)
        else:
            fields[parameter.name] = value
    if isinstance(operation.request, type):
        checked(operation.request, **fields)
    return {**codec.json_safe(fields), **batches}


def _given_in(model: BaseModel) -> dict[str, Any]:
    """A default that is made afresh, such as an id, is sent too, or a resend would get another."""
    fields = type(model).model_fields
    return {
        name: value for name, value in model if name in model.model_fields_set or fields[name].default_factory
    }


def as_params(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: codec.dumps(value).decode() if isinstance(value, dict) else value
        for name, value in fields.items()
        if value is not None
    }


def segment(field: str, name: str) -> str:
    """Any name as one part of a path. Dots are encoded too, or `..` would be taken as a step up."""
    check_name(field, name)
    encoded = quote(name, safe="")
    return encoded.replace(".", "%2E") if name in (".", "..") else encoded


def with_ids(events: Batch) -> list[dict[str, Any]]:
    """The events as JSON. Each gets its id here, once, so that a resend cannot double it."""
    batch = each_of(events)
    draft_all(batch)  # JSON would hide some faults, such as a step that is NaN
    return [
        {name: value if name == "data" else codec.json_safe(value) for name, value in plain(event).items()}
        for event in batch
    ]
