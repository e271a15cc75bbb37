"""A LangChain tool whose arguments are validated once, before its call starts, and then run as they are."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from langchain_core.tools import BaseTool
from pydantic import BaseModel

from firstcause.adapter import own_copy, received, unless_an_error


def known_of(tool: BaseTool) -> dict[str, Any]:
    """As `Tool` takes it. A pydantic schema is not needed, since validation shows what the function gets."""
    schema = tool.args_schema if isinstance(tool.args_schema, dict) else None
    return {"name": tool.name, "description": tool.description, "schema": schema}


class CheckedTool:
    """Raises what the tool's schema raises. `inject` adds the node's own arguments, such as the state."""

    def __init__(self, tool: BaseTool, call: Any, inject: Callable[[Any], Any]) -> None:
        self._tool = tool
        self.raised: BaseException | None = None
        """By the newest attempt, before the tool's `handle_tool_error` could make text of it."""
        if tool.args_schema is None:  # LangChain would pass on anything, and the function would fail
            signature = tool.tool_call_schema
            if isinstance(signature, type) and issubclass(signature, BaseModel):
                signature.model_validate(call["args"])
        parsed: Any = tool._parse_input(inject(call | {"args": own_copy(call["args"])})["args"], call["id"])
        injected = inject(call | {"args": {}})["args"]
        self._parsed = parsed
        self._own = {k: v for k, v in tool._filter_injected_args(parsed).items() if k not in injected}
        self.arguments = received(call["args"], self._own, kind=tool.args_schema)

    def for_an_attempt(self) -> BaseTool:
        """A copy that skips validation. It runs the tool's own methods, and so keeps the tool's state."""
        tool, copy, self.raised = self._tool, self._tool.model_copy(), None
        parsed = self._parsed | own_copy(self._own)

        @wraps(tool._run)
        def run(*args: Any, **keywords: Any) -> Any:
            with self._noting_its_error():
                return _unless_an_error(tool._run(*args, **keywords))

        @wraps(tool._arun)
        async def run_async(*args: Any, **keywords: Any) -> Any:
            with self._noting_its_error():
                return _unless_an_error(await tool._arun(*args, **keywords))

        methods: dict[str, Any] = {"_parse_input": lambda *_, **__: parsed, "_run": run}
        if type(tool)._arun is not BaseTool._arun and getattr(tool, "coroutine", True):
            methods["_arun"] = run_async
        vars(copy).update(methods)
        return copy

    @contextmanager
    def _noting_its_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.raised = error
            raise


def _unless_an_error(result: Any) -> Any:
    """LangChain would make text of an MCP result, and call that a success. A pair has an artifact."""
    for each in result if isinstance(result, tuple) else [result]:
        unless_an_error(each)
    return result
