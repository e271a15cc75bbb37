"""Follows one attempt through the toolsets that wrap a tool, to its function or its MCP server.

A wrapper, or an MCP toolset's `process_tool_call`, may change the arguments or try again by itself.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from pydantic_ai import ApprovalRequired, CallDeferred, ModelRetry, RunContext
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset
from pydantic_ai.toolsets.function import FunctionToolsetTool

from firstcause import Refused
from firstcause.adapter import outlasting_its_threads

Arguments = dict[str, Any]

DEFERRALS = (ApprovalRequired, CallDeferred)
_MCP_REQUEST = "_call_tool_checked"
_current: ContextVar["Dispatch | None"] = ContextVar("firstcause_dispatch", default=None)


def is_followed(tool: ToolsetTool[Any]) -> bool:
    """Of any other tool, the arguments are known only as they enter the toolsets."""
    return isinstance(_innermost(tool), FunctionToolsetTool) or server_of(tool) is not None


class Dispatch:
    def __init__(
        self, tool: ToolsetTool[Any], confirm: Callable[[Arguments], Awaitable[None]], *, writes: bool
    ) -> None:
        self._tool, self._confirm, self._writes = tool, confirm, writes
        self.server = server_of(tool)
        self.name_on_server: str | None = None
        self._alone = asyncio.Lock()
        self._sent: tuple[Arguments, Any, Exception | None] | None = None
        self._refusal: Exception | None = None

    async def call(
        self, toolset: AbstractToolset[Any], name: str, arguments: Arguments, ctx: RunContext[Any]
    ) -> Any:
        tool, innermost = self._tool, _innermost(self._tool)
        if isinstance(innermost, FunctionToolsetTool):
            tool = self._with_function_of(innermost)
        elif self.server is None:
            await self._confirm(arguments)
        else:
            _watch(self.server)
        token = _current.set(self)
        try:
            return await toolset.call_tool(name, arguments, ctx, tool)
        finally:
            _current.reset(token)
            if self._refusal:  # whatever a wrapper made of it
                raise self._refusal

    def _with_function_of(self, own: FunctionToolsetTool[Any]) -> ToolsetTool[Any]:
        tool = self._tool
        timeout_s = tool.tool_def.timeout or own.timeout or getattr(_toolset_of(own), "timeout", None)

        async def call_func(arguments: Arguments, ctx: RunContext[Any]) -> Any:
            async def call() -> Any:
                return await own.call_func(arguments, ctx)

            def write() -> Awaitable[Any]:
                return outlasting_its_threads(call(), timeout_s, _timed_out, is_a_thread=not own.is_async)

            return await self.send(arguments, write if self._writes else call)

        if self._writes and timeout_s:  # the framework's own would abandon a thread
            tool = replace(tool, tool_def=replace(tool.tool_def, timeout=math.inf))
        followed: ToolsetTool[Any] = _with_function(tool, call_func)
        return followed

    async def send(self, arguments: Arguments, request: Callable[[], Awaitable[Any]]) -> Any:
        """A write is sent once. A wrapper that tries again gets the same answer."""
        async with self._alone:
            if self._sent is None:
                try:
                    await self._confirm(arguments)
                except Exception as refusal:
                    self._refusal = refusal
                    raise
                if not self._writes:
                    return await request()
                await self._send_once(arguments, request)
            assert self._sent
            sent, result, error = self._sent
            if sent != arguments:
                detail = f"a toolset called the write {self._tool.tool_def.name} again with other arguments"
                raise Refused("invalid_request", detail)
            if error:
                self._sent = None if isinstance(error, DEFERRALS) else self._sent
                raise error
            return result

    async def _send_once(self, arguments: Arguments, request: Callable[[], Awaitable[Any]]) -> None:
        sent = dict(arguments)
        # It stands if the wrapper cancels the request.
        self._sent = sent, None, TimeoutError("The request was given up.")
        try:
            self._sent = sent, await request(), None
        except Exception as error:
            self._sent = sent, None, error


def _timed_out(seconds: float) -> Exception:
    retry = ModelRetry(f"Timed out after {seconds} seconds.")
    retry.__cause__ = TimeoutError(retry.message)
    return retry


def _innermost(tool: Any) -> ToolsetTool[Any]:
    """A combined toolset keeps each tool as its own toolset gave it."""
    return _innermost(tool.source_tool) if hasattr(tool, "source_tool") else tool


def _with_function(tool: Any, call_func: Any) -> Any:
    if hasattr(tool, "source_tool"):
        return replace(tool, source_tool=_with_function(tool.source_tool, call_func))
    return replace(tool, call_func=call_func)


def _toolset_of(tool: ToolsetTool[Any]) -> AbstractToolset[Any]:
    toolset = _innermost(tool).toolset
    while isinstance(toolset, WrapperToolset):
        toolset = toolset.wrapped
    return toolset


def server_of(tool: ToolsetTool[Any]) -> Any:
    toolset = _toolset_of(tool)
    return toolset if hasattr(toolset, _MCP_REQUEST) else None


def _watch(server: Any) -> None:
    """Runs share the toolset, so outside an attempt on this server its methods do as before."""
    if _MCP_REQUEST in vars(server):
        return
    usual_call, usual_request = server.call_tool, getattr(server, _MCP_REQUEST)

    async def call_tool(name: str, *rest: Any, **more: Any) -> Any:
        if (dispatch := _current.get()) and dispatch.server is server:
            dispatch.name_on_server = name
        return await usual_call(name, *rest, **more)

    async def request(name: str, args: Arguments, **more: Any) -> Any:
        if (dispatch := _current.get()) and dispatch.server is server and dispatch.name_on_server == name:
            return await dispatch.send(args, lambda: usual_request(name, args, **more))
        return await usual_request(name, args, **more)

    vars(server).update({"call_tool": call_tool, _MCP_REQUEST: request})
