"""A tool: what the log is told of it, and the code that only this process has."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import PydanticSerializationError

from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.events import OnError, ToolSpec, Writes
from firstcause.eventstore.queries import checked
from firstcause.eventstore.signals import Effect
from firstcause.projections.drafts import present
from firstcause.projections.providers import provider_of_format
from firstcause.projections.run.digests import key_arguments
from firstcause.recorder.committer import before_blocking
from firstcause.recorder.defaults import without_defaults
from firstcause.recorder.schemas import Mismatch, Schema, arguments_in, parameters_of, schema_of_signature
from firstcause.recorder.threads import uncounted

_OPERATION_ID = "operation_id"


@dataclass(frozen=True)
class Receipt:
    """Asks the service about a write. `find(operation_id)` gives its result, or None if it is not there.

    `settle_s` is the longest from calling the tool to seeing its write. "Not there" counts only after that.
    """

    find: Callable[[str], Any]
    settle_s: float

    def __post_init__(self) -> None:
        if not callable(self.find):
            raise Refused("invalid_request", "a receipt needs a function of the operation id")
        if not (isinstance(self.settle_s, int | float) and 0 <= self.settle_s < math.inf):
            raise Refused("invalid_request", "settle_s: expected a number of seconds, 0 or more")


class Tool:
    """Without `effect` it is a write, unless the store's policy knows better.

    The function gets the model's arguments by name, and `operation_id` if it has such a parameter. Without
    a function the tool is only declared: a framework runs it through `guard`, or a person answers it.

    `writes` is "add" if its writes add up, as refunds do, and "overwrite" if each takes the place of the one
    before, as with a setting. `undone_by` names the other tools that may undo one. A fork inherits no write
    unasked that a newer one may have undone, and without `writes` any newer one of the same tool may have.
    Without `undone_by`, so may one of another tool, unless their names and arguments rule that out.
    """

    def __init__(
        self,
        function: Callable[..., Any] | None = None,
        *,
        name: str | None = None,
        effect: Effect | None = None,
        needs_approval: bool | Callable[[dict[str, Any]], bool] = False,
        on_error: OnError = "fail-run",
        repeatable: bool = False,
        key: Sequence[str] | None = None,
        writes: Writes | None = None,
        undone_by: Sequence[str] | None = None,
        approval_timeout: timedelta | None = None,
        max_result_chars: int | None = None,
        receipt: Receipt | None = None,
        schema: Mapping[str, Any] | type[BaseModel] | None = None,
        description: str | None = None,
    ) -> None:
        inner = function.func if isinstance(function, partial) else function
        name = name or getattr(inner, "__name__", None)
        if name in (None, "<lambda>") or not (function is None or callable(function)):
            raise Refused("invalid_request", "a tool needs a function that has a name, or name=")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise Refused("invalid_request", f"tool {name} is a generator, which would act after it returned")
        if not isinstance(receipt, Receipt | None):
            raise Refused("invalid_request", f"tool {name}: give receipt=Receipt(function, settle_s=...)")
        if inspect.iscoroutinefunction(needs_approval):
            raise Refused("invalid_request", f"tool {name}: needs_approval cannot be async")
        self.function = function
        self.receipt = receipt
        self._asks = needs_approval
        self._takes_operation_id = bool(function and _OPERATION_ID in parameters_of(function))
        self._schema = None if schema is None else Schema(schema)
        if function and schema is None:
            self._schema = schema_of_signature(function, without=[_OPERATION_ID])
        self._by_alias = schema is None
        if not isinstance(approval_timeout, timedelta | None):
            raise Refused("invalid_request", f"tool {name}: approval_timeout is a timedelta")
        timeout_s = None if approval_timeout is None else approval_timeout.total_seconds()
        declared = {
            "effect": effect,
            "needs_approval": not callable(needs_approval) and needs_approval,
            "on_error": on_error,
            "repeatable": repeatable,
            "description": description or (inner and inspect.getdoc(inner)),
            "schema": self._schema and self._schema.json,
        }
        given = {field: value for field, value in declared.items() if value}
        given |= present(key=key, writes=writes, undone_by=undone_by)
        given |= present(approval_timeout_s=timeout_s, max_result_chars=max_result_chars)
        self.spec = checked(ToolSpec, name=name, **given)
        self.name = self.spec.name
        self._check_key()

    def _check_key(self) -> None:
        """A misspelt key would make every write of the tool the same write."""
        schema = self.spec.schema_ or {}
        known = schema.get("properties")
        for name in self.spec.key or ():
            if known is not None and name not in known and not schema.get("additionalProperties"):
                raise Refused("invalid_request", f"tool {self.name}: key: it has no argument {name}")

    def check_suits_a_framework(self) -> None:
        if self.spec.max_result_chars:
            raise Refused(
                "invalid_request",
                f"tool {self.name}: max_result_chars cannot shorten a history that a framework or a loop "
                "with guard keeps itself: shorten the result in the tool",
            )

    def disarmed(self) -> "Tool":
        """A copy for a replay, through which no code of the tool's can be reached, and nothing expires."""
        tool = copy(self)
        tool.function = self.function and _never_in_a_replay
        tool.receipt = self.receipt and Receipt(_never_in_a_replay, 0)
        if self.spec.approval_timeout_s:
            tool.spec = self.spec.model_copy(update={"approval_timeout_s": None})
        return tool

    def __repr__(self) -> str:
        return f"Tool({self.name!r})"

    def needs_approval(self, arguments: Any) -> bool:
        if not callable(self._asks):
            return bool(self._asks)
        before_blocking()
        # A copy, since what the rule does to its arguments must reach neither the log nor the tool.
        return bool(uncounted(self._asks, codec.json_safe(arguments_in(arguments))))

    def keywords(self, arguments: Any) -> dict[str, Any]:
        """The arguments as the function takes them. Raises `Mismatch`."""
        given = arguments_in(arguments)
        valid = self._schema.check(given) if self._schema else given
        if not isinstance(valid, BaseModel):
            return dict(valid)
        fields = type(valid).model_fields
        named = {
            (self._by_alias and field.alias) or key: getattr(valid, key) for key, field in fields.items()
        }
        return (valid.model_extra or {}) | named

    def compared_as(self, arguments: dict[str, Any]) -> Any:
        """What makes two of its calls the same write: its key's arguments, as the function gets them."""
        if self.function and self._schema:
            with suppress(Mismatch, PydanticSerializationError):
                if isinstance(valid := self._schema.check(arguments), BaseModel):
                    arguments = self._spelt_one_way(valid, arguments)
        return key_arguments(without_defaults(arguments, self.spec.schema_ or {}), self.spec.key)

    @staticmethod
    def _spelt_one_way(valid: BaseModel, arguments: dict[str, Any]) -> dict[str, Any]:
        """A time or an enum has several spellings. What a dump would hide, as a secret, stays as it is."""
        dumped = valid.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)
        with suppress(ValidationError):
            if type(valid).model_validate(dumped) == valid:
                return codec.json_safe(dumped)  # type: ignore[no-any-return]
        return arguments

    def call(self, arguments: Any, operation_id: str) -> Any:
        assert self.function
        own = {_OPERATION_ID: operation_id} if self._takes_operation_id else {}
        result = self.function(**self.keywords(arguments) | own)
        if isinstance(result, GeneratorType | AsyncGeneratorType):
            raise TypeError(f"tool {self.name} returned a generator, which has not run")
        return result.result() if isinstance(result, Future) else result


def _never_in_a_replay(*_: Any, **__: Any) -> Any:
    raise Refused("forbidden", "code that is being replayed cannot run a tool or a receipt function")


ToolLike = Tool | ToolSpec | Mapping[str, Any] | Callable[..., Any]


def tool_from(declared: Mapping[str, Any]) -> Tool:
    """A framework's tool, from the fields of a `ToolSpec`."""
    tool = _of_spec(declared)
    tool.check_suits_a_framework()
    return tool


def _of_spec(declared: Mapping[str, Any]) -> Tool:
    fields = dict(declared)
    timeout_s = fields.pop("approval_timeout_s", None)
    return Tool(**fields, approval_timeout=timeout_s and timedelta(seconds=timeout_s))


def tools_by_name(given: Iterable[ToolLike]) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for each in given:
        if isinstance(each, Mapping):
            each = checked(ToolSpec, **each)
        if isinstance(each, ToolSpec):
            each = _of_spec(each.model_dump(exclude_unset=True))
        tool = each if isinstance(each, Tool) else Tool(each)
        if tools.setdefault(tool.name, tool) is not tool:
            raise Refused("invalid_request", f"two tools are named {tool.name}")
    return tools


def tool_schemas(tools: Iterable[Tool], format: str) -> list[dict[str, Any]]:
    """The `tools` field of a request."""
    described = [
        {"name": tool.name}
        | ({"description": tool.spec.description} if tool.spec.description else {})
        | {"parameters": tool.spec.schema_ or {"type": "object", "properties": {}}}
        for tool in tools
    ]
    return provider_of_format(format).tool_schemas(described)
