"""The capability that `RecordedAgent` adds to one run."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import anyio
from pydantic_ai import DeferredToolRequests, DeferredToolResults, ModelRetry, RunContext, ToolDenied
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import ModelMessage, ModelResponse, RetryFeedbackPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.output import OutputContext
from pydantic_ai.result import StreamedRunResult
from pydantic_ai.toolsets import AbstractToolset
from pydantic_graph import End

from firstcause.adapter import Recording, as_object, ask_about, changed_now
from firstcause.integrations.pydantic_ai.messages import (
    CLOSING,
    as_recorded,
    as_returned,
    dumped,
    reply_to,
    requests_event,
    trailing_requests,
)
from firstcause.integrations.pydantic_ai.models import RecordedModel
from firstcause.integrations.pydantic_ai.tools import GuardedToolset, Step, received_by


class RecordingCapability(AbstractCapability[Any]):
    def __init__(self, recording: Recording, answer: ModelResponse | None) -> None:
        self._recording = recording
        self._answer = answer
        self._step = Step(recording)
        self._is_asking = self._is_closed = False
        self._unsent: list[dict[str, Any]] = []
        """What the next request adds to the history. It shares that request's commit."""
        self.was_cut_off = False
        """The newest response was cancelled as it streamed, which raises nothing."""

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_ordering(self) -> CapabilityOrdering:
        """So that the response on record is the one whose calls run, after every other hook."""
        return CapabilityOrdering(position="outermost")

    def get_wrapper_model(self, model: Model) -> Model:
        return RecordedModel(model, self._recording, self._unsent)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return GuardedToolset(toolset, self._step)

    async def wrap_model_request(
        self,
        ctx: RunContext[Any],
        *,
        request_context: ModelRequestContext,
        handler: Callable[[ModelRequestContext], Awaitable[ModelResponse]],
    ) -> ModelResponse:
        if answer := self._answer:
            self._answer = None
            return answer
        run, requests = self._recording.run, trailing_requests(request_context.messages)
        await self.record_unguarded(requests)
        await self._recording.instruct(requests[-1].instructions if requests else None)
        self._unsent.append(requests_event(requests))
        self._is_asking = True
        try:
            response = await self._storing_the_unsent(handler(request_context))
        except ModelRetry as refusal:
            await run.model_failed({"code": "model_format", "phase": "output", "message": refusal.message})
            raise
        await self._record(response)
        return response

    async def _storing_the_unsent(self, asking: Awaitable[ModelResponse]) -> ModelResponse:
        """Another hook may answer, or raise, before the model is asked. What is sent again is stored once."""
        try:
            return await asking
        finally:
            if unsent := self._unsent.copy():
                self._unsent.clear()
                with anyio.CancelScope(shield=True):
                    await self._recording.run.append(unsent)

    async def _record(self, response: ModelResponse) -> None:
        self.was_cut_off = response.state in ("interrupted", "incomplete")
        if self._is_asking and not self.was_cut_off:
            self._is_asking = False
            reply = await self._recording.run.model_responded(reply_to(response))
            self._step.move_to(reply.step, {call["id"]: call["arguments"] for call in reply.tool_calls})

    def follow(self, stream: StreamedRunResult[Any, Any]) -> None:
        """`run_stream` runs its last calls and gives its output before any hook has seen the response.

        It also keeps their answers out of the run's own messages.
        """
        complete = stream._on_complete
        if complete is None or not self._recording.is_held:
            return

        async def on_complete() -> None:
            await self._record(cast(ModelResponse, stream.all_messages()[-1]))
            await complete()
            assert stream._stream_response
            await self.close(stream.all_messages(), await stream._stream_response.get_output())

        stream._on_complete = on_complete

    async def close(self, messages: Sequence[ModelMessage], output: Any) -> None:
        """Records the answers to the last response's calls, which no model request will carry."""
        if self._is_closed or self.was_cut_off:
            return
        self._is_closed = True
        await self.record_unguarded(messages)
        if (closing := trailing_requests(messages)) and not isinstance(output, DeferredToolRequests):
            await self._recording.run.append({"type": CLOSING, "data": {"messages": dumped(closing)}})

    async def record_unguarded(self, messages: Sequence[ModelMessage]) -> None:
        """The calls that the framework answered by itself: bad arguments, output tools, its own handlers."""
        recording, step = self._recording, self._step
        for part in (part for request in trailing_requests(messages) for part in request.parts):
            if isinstance(part, ToolReturnPart) and part.tool_call_id in step.calls:
                if part.tool_call_id not in step.guarded or part.tool_call_id in step.deferred:
                    await self._record_answer(part)
            elif isinstance(part, RetryFeedbackPart) and step.is_fresh:
                message = part.content if isinstance(part.content, str) else "The output is not valid."
                signal = {"code": "model_format", "phase": "output", "message": message}
                await recording.run.model_failed(signal, step=step.number)

    async def _record_answer(self, part: ToolReturnPart) -> None:
        recording, step, call_id = self._recording, self._step.number, part.tool_call_id
        call = await recording.call(call_id, step)
        if call.answer_seq:
            return
        if part.outcome == "retried" and not call.attempts and call_id not in self._step.deferred:
            await recording.run.refuse_arguments(call_id, _complaint_in(part), step=step)
        elif call.action == "await_decision":
            decision = (
                {"decision": "supply", "result": as_recorded(part.content)}
                if part.outcome == "success"
                else {"decision": "reject", "reason": part.model_response_str(wrap_if_error=False)}
            )
            await recording.decide(call_id, step, actor=part.answered_by, **decision)
        elif part.outcome == "success":
            result = {"result": as_recorded(part.content)}
            await recording.run.append(
                {"type": "tool.succeeded", "step": step, "tool_call_id": call_id, "data": result}
            )

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """Answers those that the log has decided, and makes the others wait."""
        recording, step, results = self._recording, self._step.number, DeferredToolResults()
        approvals = {part.tool_call_id for part in requests.approvals}
        for call_id in (part.tool_call_id for part in (*requests.approvals, *requests.calls)):
            self._step.deferred.add(call_id)
            call = await recording.call(call_id, step)
            if call.decision is None and call.settled is None:
                if recording.is_held:
                    await ask_about(recording, call, self._changed_by_validation(call_id))
                continue
            told = await recording.told_now(call_id, step) if call.settled else None
            if call_id not in approvals and told:
                results.calls[call_id] = (
                    ToolFailed(told.content) if told.is_error else as_returned(told.content)
                )
            elif call_id not in approvals:
                results.calls[call_id] = ToolFailed("This call was approved, but nobody supplied its result.")
            elif told and call.settled == "rejected":
                results.approvals[call_id] = ToolDenied(told.content)
            else:
                results.approvals[call_id] = True
        await self._show_what_would_run(requests)
        return results if results.approvals or results.calls else None

    async def after_tool_validate(
        self, ctx: RunContext[Any], *, call: ToolCallPart, args: Any, **_: Any
    ) -> Any:
        """So that a person is asked once, about the arguments as the other hooks have left them."""
        tools = ctx.tool_manager and ctx.tool_manager.tools
        if tools and call.tool_name in tools and call.tool_call_id in self._step.calls:
            given = self._step.calls[call.tool_call_id]
            self._step.validated[call.tool_call_id] = partial(
                received_by, tools[call.tool_name], given, args, ctx
            )
        return args

    async def wrap_tool_validate(
        self, ctx: RunContext[Any], *, call: ToolCallPart, args: Any, handler: Any, **_: Any
    ) -> Any:
        return await self.after_tool_validate(ctx, call=call, args=await handler(args))

    def _changed_by_validation(self, call_id: str) -> dict[str, Any] | None:
        validated = self._step.validated.get(call_id)
        shown = validated().shown if validated else None
        return None if shown == as_object(self._step.calls.get(call_id)) else shown

    async def _show_what_would_run(self, requests: DeferredToolRequests) -> None:
        for place, part in enumerate(requests.approvals):
            call = await self._recording.call(part.tool_call_id, self._step.number)
            if (changed := await changed_now(self._recording, call)) is None:
                continue
            requests.validated_args[part.tool_call_id] = changed
            requests.approvals[place] = replace(part, args=changed)

    async def after_node_run(self, ctx: RunContext[Any], *, node: Any, result: Any) -> Any:
        """The history of a run that waits shows what would run, too. Its decisions are held against that."""
        if isinstance(result, End) and isinstance(requests := result.data.output, DeferredToolRequests):
            await self._show_what_would_run(requests)
            shown = {part.tool_call_id: part.args for part in requests.approvals}
            response = next(each for each in reversed(ctx.messages) if isinstance(each, ModelResponse))
            for part in response.tool_calls:
                part.args = shown.get(part.tool_call_id, part.args)
        return result

    async def wrap_output_process(
        self,
        ctx: RunContext[Any],
        *,
        output_context: OutputContext,
        output: Any,
        handler: Callable[[Any], Awaitable[Any]],
    ) -> Any:
        """An output function may act, so a run that has completed gives what that returned."""
        if self._recording.was_complete and output_context.has_function:
            return self._recording.output
        if output_context.has_function:
            self._recording.adapter.refuse_a_replay("its agent has an output function, which may act")
        return await handler(output)


def _complaint_in(part: ToolReturnPart) -> dict[str, Any]:
    """Without the rejected values."""
    signal = {"code": "bad_argument", "phase": "arguments"}
    if not isinstance(part.content, list):
        return signal | {"message": str(part.content)}
    problems = [(".".join(map(str, each.get("loc", ()))), each.get("msg")) for each in part.content]
    message = "; ".join(f"{where}: {what}" for where, what in problems)
    return signal | {"message": message, "fields": [where for where, _ in problems if where]}
