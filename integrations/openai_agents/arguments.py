"""A function tool's arguments: whether they fit it, and what the SDK's validation makes of them."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from agents import FunctionTool
from agents.function_schema import FuncSchema
from agents.tool_context import ToolContext
from pydantic import ValidationError

from firstcause.adapter import Mismatch, Received, arguments_in, as_object, received, signal_of
from firstcause.integrations.openai_agents.turn import readable


class Arguments:
    def __init__(self, tool: FunctionTool, schema_of: Callable[[Any], FuncSchema]) -> None:
        self._tool, self._schema_of = tool, schema_of

    @cached_property
    def _schema(self) -> FuncSchema | None:
        function = getattr(self._tool, "__wrapped__", None)
        return function and self._schema_of(function)

    def mismatch(self, given: Any) -> dict[str, Any] | None:
        """Checked before the call starts, or a write with wrong arguments would be one of unknown outcome."""
        try:
            arguments = arguments_in(given)
            if self._schema:
                self._schema.params_pydantic_model(**arguments)
        except Mismatch as mismatch:
            return mismatch.signal("arguments")
        except ValidationError as error:
            signal = signal_of(error)
            return Mismatch(signal.message or "not valid", signal.fields).signal("arguments")
        return None

    def received(self, given: str, text: str, pin_in: ToolContext[Any] | None = None) -> Received:
        """`text` is what hooks made of `given`. With `pin_in`, the tool runs on these very values."""
        values = self._values(text, pin_in)
        return received(
            as_object(given),
            values,
            schema=self._tool.params_json_schema,
            without_hooks=lambda: self._values(readable(given)),
        )

    def _values(self, text: str, pin_in: ToolContext[Any] | None = None) -> dict[str, Any]:
        if self._schema is None:
            return as_object(text)
        invoker: Any = self._tool.on_invoke_tool
        # `prepare_arguments` stops short of a validator of the user's. The function that it names does not.
        prepared = invoker.prepare_arguments(text, self._tool.name).owner(text, self._tool.name)
        if pin_in:
            pin_in._function_tool_arguments = prepared
        context = [None] if self._schema.takes_context else []
        bound = self._schema.signature.bind(*context, *prepared.args, **prepared.kwargs)
        return dict(list(bound.arguments.items())[len(context) :])
