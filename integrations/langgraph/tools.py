"""LangGraph's `ToolNode`, with each call guarded by the run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph import prebuilt
from langgraph.errors import GraphInterrupt
from langgraph.prebuilt.tool_node import ToolCallRequest

from firstcause import CallContext, Failed, Rejected
from firstcause.adapter import in_a_thread, outlasting_its_threads
from firstcause.integrations.langgraph.call import STOPS, Inject, NodeCall
from firstcause.integrations.langgraph.recording import recording_in

_stops: ContextVar[list[Exception]] = ContextVar("firstcause_stops")

Execute = Callable[[ToolCallRequest], Any]
Wrapper = Callable[[ToolCallRequest, Execute], Any]


class ToolNode(prebuilt.ToolNode):
    """Takes the same arguments as LangGraph's. Outside a recorded graph it does the same, too."""

    def __init__(
        self, tools: Sequence[Any], *, wrap_tool_call: Any = None, awrap_tool_call: Any = None, **options: Any
    ) -> None:
        is_only_sync = wrap_tool_call and not awrap_tool_call
        super().__init__(
            tools,
            wrap_tool_call=partial(_wrap, partial(inject_by, self), wrap_tool_call or _directly),
            awrap_tool_call=None
            if is_only_sync
            else partial(_awrap, partial(inject_by, self), awrap_tool_call or _directly),
            **options,
        )

    def invoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        with _stopping_together():
            return super().invoke(input, config, **options)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        with _stopping_together():
            return await super().ainvoke(input, config, **options)


def inject_by(node: prebuilt.ToolNode, request: ToolCallRequest, call: Any) -> Any:
    return node._inject_tool_args(call, request.runtime, request.tool)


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


def _wrap(inject: Inject, own: Wrapper, request: ToolCallRequest, execute: Execute) -> Any:
    if (recording := recording_in(request.runtime.config)) is None:
        return own(request, execute)
    call = NodeCall(recording, request, inject)
    try:
        return answer(call, own, execute)
    except STOPS as stop:
        return _stopped_by(call, stop)


async def _awrap(inject: Inject, own: Wrapper, request: ToolCallRequest, execute: Execute) -> Any:
    if (recording := recording_in(request.runtime.config)) is None:
        return await own(request, execute)
    call = NodeCall(recording, request, inject)
    try:
        return await answer_async(call, own, execute)
    except STOPS as stop:
        return await in_a_thread(partial(_stopped_by, call, stop))


def answer(call: NodeCall, own: Wrapper, execute: Execute) -> Any:
    """The guard stands between the user's wrapper and the tool, however often that asks. Raises `STOPS`."""

    def guarded(request: ToolCallRequest) -> Any:
        def act(context: CallContext) -> Any:
            with call.running(context, request) as checked:
                return call.result_of(execute(checked))

        with call.answering():
            try:
                return call.output_for(call.run.guard(call.id, act, **call.screened(request)))
            except (Failed, Rejected) as ending:
                return call.message_for(ending)

    if rejection := call.find():
        return rejection
    with call.own_interrupts():
        with _unless_overruled(call):
            output = own(call.request, guarded)
        return guarded(call.abandoned) if call.abandoned else output


async def answer_async(call: NodeCall, own: Wrapper, execute: Execute) -> Any:
    recording = call.recording

    async def attempt(context: CallContext, request: ToolCallRequest) -> Any:
        with call.running(context, request) as checked:
            return await in_a_thread(partial(call.result_of, await execute(checked)))

    async def guarded(request: ToolCallRequest) -> Any:
        async def act(context: CallContext) -> Any:
            work = attempt(context, request)
            return await (outlasting_its_threads(work, None, TimeoutError) if call.writes else work)

        with call.answering(), recording.awaited_at_the_end() if call.writes else nullcontext():
            try:
                named = await in_a_thread(partial(call.screened, request))
                result = await recording.run.aio.guard(call.id, act, **named)
                return await in_a_thread(partial(call.output_for, result))
            except (Failed, Rejected) as ending:
                return await in_a_thread(partial(call.message_for, ending))

    if rejection := await in_a_thread(call.find):
        return rejection
    with call.own_interrupts():
        with _unless_overruled(call):
            output = await own(call.request, guarded)
        return await guarded(call.abandoned) if call.abandoned else output


@contextmanager
def _unless_overruled(call: NodeCall) -> Iterator[None]:
    """The user's wrapper can neither hide a stop, nor report as failed a write that it did not wait for."""
    try:
        yield
    except Exception as error:
        if isinstance(error, STOPS) or not (call.stop or call.abandoned):
            raise
    if call.stop:
        raise call.stop


def _stopped_by(call: NodeCall, stop: Exception) -> ToolMessage:
    """Keeps the stop for the end of the node. The message only fills the call's place until then."""
    _stops.get().append(call.as_interrupt(stop))
    return call.message("", "error")
