"""A LangChain tool whose arguments are validated once, before its call starts, and then run as they are."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, wraps
from typing import Any

from langchain_core.tools import BaseTool
from pydantic import BaseModel

from firstcause.api.recorder.steps import Result, on_a_thread
from firstcause.integrations._validated import own_copy, validated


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
        self.arguments, self.received = validated(call["args"], self._own, tool.args_schema)

    def for_an_attempt(self, *, writes: bool) -> BaseTool:
        """A copy that skips validation. It runs the tool's own methods, and so keeps the tool's state."""
        tool, copy, self.raised = self._tool, self._tool.model_copy(), None
        parsed = self._parsed | own_copy(self._own)

        @wraps(tool._run)
        def run(*args: Any, **keywords: Any) -> Any:
            with self._noting_its_error():
                return tool._run(*args, **keywords)

        @wraps(tool._arun)
        async def run_async(*args: Any, **keywords: Any) -> Any:
            with self._noting_its_error():
                return await tool._arun(*args, **keywords)

        methods: dict[str, Any] = {"_parse_input": lambda *_, **__: parsed, "_run": run}
        if type(tool)._arun is not BaseTool._arun and getattr(tool, "coroutine", True):
            methods["_arun"] = run_async
        elif writes and not _has_its_own_ainvoke(tool):
            methods["ainvoke"] = partial(_on_a_thread_to_its_end, copy.invoke)
        vars(copy).update(methods)
        return copy

    @contextmanager
    def _noting_its_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.raised = error
            raise


def _has_its_own_ainvoke(tool: BaseTool) -> bool:
    return not type(tool).ainvoke.__module__.startswith("langchain_core.")


async def _on_a_thread_to_its_end(invoke: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """LangChain would leave the thread behind when the event loop shuts down and cancels every task."""
    ended = await outlasting(asyncio.wrap_future(on_a_thread(partial(invoke, *args, **keywords))))
    return ended.result()


async def outlasting(work: asyncio.Future[Result]) -> Result:
    """Waits through any cancellation. The caller must raise it afterwards, as `guard` does."""
    while not work.done():
        with suppress(asyncio.CancelledError):
            await asyncio.wait([work])
    return work.result()
