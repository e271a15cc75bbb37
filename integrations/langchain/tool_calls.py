"""A tool call's way through the user's middleware, to the guard and back."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from langchain_core.messages import ToolCall
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.prebuilt.tool_node import ToolCallRequest

from firstcause import Failed
from firstcause.adapter import in_a_thread, json_safe, own_copy, redact
from firstcause.integrations.langchain.stops import disguised
from firstcause.integrations.langgraph.call import HANDLED, STOPS, NodeCall, is_a_stop, tool_messages_in
from firstcause.integrations.langgraph.recording import recording_in
from firstcause.integrations.langgraph.skipped_calls import record_answer
from firstcause.integrations.langgraph.tools import Execute, answer, answer_async, inject_by

_CALL = "__firstcause_call"
"""In the call's own `configurable`, which goes with its request to any thread."""


class AgentCall(NodeCall):
    # A bare yes would break both the middleware's interrupt and an MCP server's.
    answers_by_approval = False

    guarded: Execute
    """Leads from the innermost middleware to `handler`."""
    handler: Execute
    """Runs the tool."""
    reached_as: ToolCall | None = None
    """As it last came to the guard, past all of the user's middleware."""
    failed: Failed | None = None
    """How the guard last ended, if it failed."""
    raised: Exception | None = None
    """By the tool, in its newest attempt."""

    def screened(self, request: ToolCallRequest) -> dict[str, Any]:
        """Middleware may retry a read as it likes. Only the log's own rules send a write again."""
        again, self.failed = self.failed is not None and not self.writes, None
        return super().screened(request) | {"again": again}

    @contextmanager
    def attempt(self) -> Iterator[None]:
        self.raised = None
        try:
            yield
        except Exception as error:
            self.raised = error
            raise

    @contextmanager
    def at_the_guard(self, request: ToolCallRequest, handler: Execute) -> Iterator[None]:
        """Middleware chooses by the kind of an exception, so it is shown the tool's own."""
        self.handler, self.reached_as = handler, own_copy(request.tool_call)
        try:
            yield
        except Failed as failed:
            self.failed = failed
            raise (self.raised or failed) from (self.raised or failed).__cause__
        except Exception as error:
            if is_a_stop(error):
                raise disguised(error) from None
            raise

    @contextmanager
    def in_the_middleware(self, guarded: Execute) -> Iterator[None]:
        self.guarded = guarded
        _send_along(self.request, self)
        try:
            yield
        except Exception as error:
            if self.failed and not (isinstance(error, GraphBubbleUp) or is_a_stop(error)):
                raise self.failed from None
            raise

    def stop_unless_answered(self, stop: Exception) -> None:
        """A review may ask what a person has already decided in the log."""
        stop = self.as_interrupt(stop)
        asked = stop.args[0] if isinstance(stop, GraphInterrupt) else ()
        if not (asked and all(map(self.recording.questions.is_answered, asked))):
            raise stop from None

    def as_told(self, output: Any) -> Any:
        """The middleware's output. Its words for a failure may hold a secret, or urge a second write."""
        for message in tool_messages_in(output):
            if message.tool_call_id != self.id:
                continue
            if self.reached_as is None and self.logged:
                record_answer(self.run, message, self.logged.step)
            elif self.failed:
                plain = json_safe(message.artifact)
                if (safe := redact(plain)) != plain:
                    message.artifact = safe
                said = str(self.raised or self.failed)
                if message.status == "error" or (said and said in message.text):
                    self._note(HANDLED, {})
                    message.content, message.status = self.message_for(self.failed).content, "error"
                else:
                    message.content = redact(message.content)
        return output


def enter(node: Any, request: ToolCallRequest, middleware: Execute) -> Any:
    if (recording := recording_in(request.runtime.config)) is None:
        _send_along(request, None)
        return middleware(request)
    call = AgentCall(recording, request, partial(inject_by, node))

    def own(request: ToolCallRequest, guarded: Execute) -> Any:
        with call.in_the_middleware(guarded):
            return middleware(request)

    def execute(request: ToolCallRequest) -> Any:
        with call.attempt():
            return call.handler(request)

    try:
        return call.as_told(answer(call, own, execute))
    except STOPS as stop:
        call.stop_unless_answered(stop)
    return enter(node, request, middleware)


async def enter_async(node: Any, request: ToolCallRequest, middleware: Execute) -> Any:
    if (recording := recording_in(request.runtime.config)) is None:
        _send_along(request, None)
        return await middleware(request)
    call = AgentCall(recording, request, partial(inject_by, node))

    async def own(request: ToolCallRequest, guarded: Execute) -> Any:
        with call.in_the_middleware(guarded):
            return await middleware(request)

    async def execute(request: ToolCallRequest) -> Any:
        with call.attempt():
            return await call.handler(request)

    try:
        return await in_a_thread(partial(call.as_told, await answer_async(call, own, execute)))
    except STOPS as stop:
        await in_a_thread(partial(call.stop_unless_answered, stop))
    return await enter_async(node, request, middleware)


def guard(request: ToolCallRequest, handler: Execute) -> Any:
    if (call := _call_of(request)) is None:
        return handler(request)
    with call.at_the_guard(request, handler):
        return call.guarded(request)


async def guard_async(request: ToolCallRequest, handler: Execute) -> Any:
    if (call := _call_of(request)) is None:
        return await handler(request)
    with call.at_the_guard(request, handler):
        return await call.guarded(request)


def is_a_retry(request: ToolCallRequest) -> bool:
    """This very call has just been at the guard."""
    call = _call_of(request)
    return call is not None and call.reached_as == request.tool_call


def _send_along(request: ToolCallRequest, call: AgentCall | None) -> None:
    """None hides the call of an agent whose tool has invoked this one."""
    config = request.runtime.config
    config["configurable"] = config["configurable"] | {_CALL: call}


def _call_of(request: ToolCallRequest) -> AgentCall | None:
    call: AgentCall | None = request.runtime.config["configurable"][_CALL]
    return call
