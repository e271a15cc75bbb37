"""Listens in on a call to an MCP server. The SDK passes an error result off as output, and may resend."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from agents import FunctionTool
from agents.mcp import util

from firstcause.adapter import ErrorResult, error_in

_errors: ContextVar[list[ErrorResult | None] | None] = ContextVar("firstcause_mcp_errors", default=None)


@contextmanager
def as_one_request(tool: FunctionTool, *, writes: bool) -> Iterator[None]:
    """Around the invocation of any tool, which is our own copy. Raises `ErrorResult` for such a result."""
    source = tool._mcp_server_ref
    if not isinstance(source, util._MCPToolSource):
        yield
        return
    server, definition = source.resolve()
    _listen_to(server)
    if writes:
        # The SDK sends a call only once if it is bound to its definition, as an approved call is.
        digest = util._tool_definition_digest(definition)
        tool.on_invoke_tool = util._MCPPolicyInvoker(tool.on_invoke_tool, source, digest)
    errors: list[ErrorResult | None] = []
    token = _errors.set(errors)
    try:
        yield
    finally:
        _errors.reset(token)
    if errors and (error := errors[-1]):
        raise error


def _listen_to(server: Any) -> None:
    """Runs share the server, so outside a guarded call the method does as before."""
    if "_firstcause_listens" in vars(server):
        return
    usual = server.call_tool

    async def call_tool(*args: Any, **keywords: Any) -> Any:
        result = await usual(*args, **keywords)
        if (errors := _errors.get()) is not None:
            errors.append(error_in(result))
        return result

    vars(server).update(call_tool=call_tool, _firstcause_listens=True)
