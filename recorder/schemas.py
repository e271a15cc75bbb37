"""Checks what a model wrote against a schema, and says what is wrong without repeating the values."""

import inspect
import json
import sys
from collections.abc import Callable, Collection, Mapping
from itertools import islice
from typing import Annotated, Any, NoReturn, get_type_hints

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, create_model

from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused
from firstcause.projections.classification import signal_of
from firstcause.recorder.threads import uncounted

_MOST_PROBLEMS = 20

WRONG_OUTPUT = "model_format"


class Mismatch(Exception):
    def __init__(self, message: str, fields: list[str] | None = None) -> None:
        super().__init__(message)
        self.fields = fields or []

    def signal(self, phase: str) -> dict[str, Any]:
        code = "bad_argument" if phase == "arguments" else WRONG_OUTPUT
        return {"code": code, "phase": phase, "message": str(self), "fields": self.fields}


class Schema:
    """A JSON Schema, or any type that pydantic knows."""

    def __init__(self, source: Any) -> None:
        self._check: Callable[[Any], Any]
        if isinstance(source, Mapping):
            self.json = dict(source)
            self._check = _json_schema_check(self.json)
        else:
            adapter: TypeAdapter[Any] = TypeAdapter(source)
            self.json = adapter.json_schema()
            # Strict, so that a tool runs with the values that the log shows and a person approved.
            self._check = lambda value: adapter.validate_json(codec.dumps(value), strict=True)

    def check(self, value: Any) -> Any:
        try:
            return uncounted(self._check, value)
        except ValidationError as error:
            signal = signal_of(error)
        raise Mismatch(signal.message or "not valid", signal.fields)


def parsed(text: str) -> Any:
    try:
        return codec.json_safe(json.loads(text, parse_constant=_no_constant))
    except (ValueError, RecursionError, Refused) as error:
        problem = f": {error.msg} at character {error.pos}" if isinstance(error, json.JSONDecodeError) else ""
    raise Mismatch(f"not valid JSON{problem}")


def _no_constant(name: str) -> NoReturn:
    raise ValueError(name)


def arguments_in(arguments: Any) -> dict[str, Any]:
    """A call's arguments as an object, whether the model gave one or its JSON text."""
    if isinstance(arguments, str):
        arguments = parsed(arguments) if arguments.strip() else None
    if arguments is not None and not isinstance(arguments, dict):
        raise Mismatch("the arguments must be a JSON object")
    return arguments or {}


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Evaluates no annotation, since a lazy one may name what only a type checker imports."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.STRING).parameters
    return inspect.signature(function).parameters


def schema_of_signature(function: Callable[..., Any], without: Collection[str]) -> Schema:
    """Fields are numbered and aliased, since a parameter may be called `json`, `schema` or `_id`."""
    fields: dict[str, Any] = {}
    takes_more = False
    try:
        named = (
            function if inspect.isroutine(function) else getattr(function, "func", type(function).__call__)
        )
        hints = get_type_hints(named, include_extras=True)
        for parameter in parameters_of(function).values():
            if parameter.kind is parameter.POSITIONAL_ONLY:
                raise TypeError(f"{parameter.name} cannot be given by name")
            takes_more = takes_more or parameter.kind is parameter.VAR_KEYWORD
            bound = parameter.name in without or parameter.name in getattr(function, "keywords", ())
            if not bound and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                default = ... if parameter.default is parameter.empty else parameter.default
                kind = Annotated[hints.get(parameter.name, Any), Field(alias=parameter.name)]  # type: ignore[valid-type]
                fields[f"field_{len(fields)}"] = (kind, default)
        config = ConfigDict(extra="allow" if takes_more else "forbid")
        schema = Schema(create_model("Arguments", __config__=config, **fields))
    except (NameError, TypeError, ValueError, PydanticUserError) as error:
        problem = str(error).partition("\n")[0]
        raise Refused(
            "invalid_request", f"no schema follows from the signature ({problem}): give one"
        ) from None
    del schema.json["title"]
    return schema


def _json_schema_check(schema: dict[str, Any]) -> Callable[[Any], Any]:
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry

    kind = validators.validator_for(schema, default=Draft202012Validator)
    try:
        kind.check_schema(schema)
    except SchemaError as error:
        raise Refused("invalid_request", f"schema: not a JSON Schema: {error.message[:200]}") from None
    # With a registry of its own, a `$ref` is never fetched from the network.
    validator = kind(schema, registry=Registry())

    def check(value: Any) -> Any:
        signals = [signal_of(error) for error in islice(validator.iter_errors(value), _MOST_PROBLEMS)]
        if signals:
            message = "; ".join(dict.fromkeys(signal.message or "" for signal in signals))
            raise Mismatch(message, list(dict.fromkeys(name for s in signals for name in s.fields or ())))
        return value

    return check
