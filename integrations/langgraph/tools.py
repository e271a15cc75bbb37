"""LangGraph's `ToolNode`, with each call guarded by the run."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph import prebuilt
from langgraph.errors import GraphInterrupt
from langgraph.prebuilt.tool_node import ToolCallRequest

from firstcause import CallContext, Failed, Refused, Rejected, Stopped, Unavailable
from firstcause.api.recorder.awaiting import to_the_end
from firstcause.integrations.langgraph.call import NodeCall
from firstcause.integrations.langgraph.saver import VISIT
from firstcause.integrations.langgraph.visit import Visit

_STOPS = (GraphInterrupt, Stopped, Refused, Unavailable)
_stops: ContextVar[list[Exception]] = ContextVar("firstcause_stops")

Execute = Callable[[ToolCallRequest], Any]


class ToolNode(prebuilt.ToolNode):
    """Takes the same arguments as LangGraph's. Outside a recorded graph it does the same, too."""

    def __init__(
        self, tools: Sequence[Any], *, wrap_tool_call: Any = None, awrap_tool_call: Any = None, **options: Any
    ) -> None:
        is_only_sync = wrap_tool_call and not awrap_tool_call
        super().__init__(
            tools,
            wrap_tool_call=partial(_wrap, wrap_tool_call or _directly),
            awrap_tool_call=None if is_only_sync else partial(_awrap, awrap_tool_call or _directly),
            **options,
        )

    def invoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        with _stopping_together():
            return super().invoke(input, config, **options)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        with _stopping_together():
            return await super().ainvoke(input, config, **options)


@contextmanager
def _stopping_together() -> Iterator[None]:
    """Raised inside the node, a stop could become text for the model, and an interrupt hide the rest."""
    stops: list[Exception] = []
    token = _stops.set(stops)
    try:
        yield
    finally:
        _stops.reset(token)
    for stop in stops:
        if not isinstance(stop, GraphInterrupt):
            raise stop from None
    if stops:
        raise GraphInterrupt([interrupt for stop in stops for interrupt in stop.args[0]])


def _directly(request: ToolCallRequest, execute: Execute) -> Any:
    return execute(request)


def _visit_of(request: ToolCallRequest) -> Visit | None:
    visit: Visit | None = request.runtime.config.get("configurable", {}).get(VISIT)
    return None if visit is None or visit.callbacks.is_inside_a_call else visit


def _wrap(own: Callable[[ToolCallRequest, Execute], Any], request: ToolCallRequest, execute: Execute) -> Any:
    if (visit := _visit_of(request)) is None:
        return own(request, execute)
    call = NodeCall(visit, request)

    def guarded(request: ToolCallRequest) -> Any:
        def act(context: CallContext) -> Any:
            with call.running(context):
                return call.result_of(execute(request))

        try:
            return call.output_for(visit.run.guard(call.id, act, **call.screened(request)))
        except (Failed, Rejected) as ending:
            return call.message_for(ending)

    try:
        if rejection := call.find():
            return rejection
        with call.own_interrupts():
            return own(request, guarded)
    except _STOPS as stop:
        return _stopped_by(call, stop)


async def _awrap(
    own: Callable[[ToolCallRequest, Execute], Awaitable[Any]], request: ToolCallRequest, execute: Execute
) -> Any:
    if (visit := _visit_of(request)) is None:
        return await own(request, execute)
    call = NodeCall(visit, request)

    async def guarded(request: ToolCallRequest) -> Any:
        async def act(context: CallContext) -> Any:
            with call.running(context):
                return await to_the_end(partial(call.result_of, await execute(request)))

        try:
            named = await to_the_end(partial(call.screened, request))
            return await to_the_end(
                partial(call.output_for, await visit.run.aio.guard(call.id, act, **named))
            )
        except (Failed, Rejected) as ending:
            return await to_the_end(partial(call.message_for, ending))

    try:
        if rejection := await to_the_end(call.find):
            return rejection
        with call.own_interrupts():
            return await own(request, guarded)
    except _STOPS as stop:
        return await to_the_end(partial(_stopped_by, call, stop))


def _stopped_by(call: NodeCall, stop: Exception) -> ToolMessage:
    """Keeps the stop for the end of the node. The message only fills the call's place until then."""
    _stops.get().append(call.as_interrupt(stop))
    return call.message("", "error")
