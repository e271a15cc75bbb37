"""A model that gives the turn's recorded responses first, and records those that follow."""

import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Any, cast

from agents import HostedMCPTool, Model, ModelBehaviorError, ModelProvider, ModelResponse, Usage
from openai.types.responses import Response, ResponseCompletedEvent, ResponseFunctionToolCall

from firstcause import Refused, Reply
from firstcause.adapter import AsyncModelCall, Overheard, ProviderError, as_dict, finishes, reply_of
from firstcause.integrations.openai_agents.tools import check_guarded
from firstcause.integrations.openai_agents.turn import Turn, readable

_REQUESTS = ("get_response", "stream_response")
_PARAMETERS = ("system_instructions", "input", "model_settings", "tools")
# Of the models for OpenAI, LiteLLM and any-llm, which all drop the finish reason.
_FETCHES = ("_fetch_response", "_fetch_chat_response", "_fetch_responses_response")


class RecordedModel(Model):
    def __init__(self, model: Model, turn: Turn) -> None:
        self.wrapped: Model = model.wrapped if isinstance(model, RecordedModel) else model
        self._turn = turn
        for name, value in vars(Model).items():
            if callable(value) and name not in _REQUESTS:
                setattr(self, name, getattr(self.wrapped, name))

    async def get_response(self, *args: Any, **keywords: Any) -> ModelResponse:
        request = dict(zip(_PARAMETERS, args, strict=False)) | keywords
        if recorded := await self._replayed(request):
            response, end_turn = recorded
            return ModelResponse(response.output, _usage_in(response), response.id, end_turn=end_turn)
        overheard = Overheard(self.wrapped, _FETCHES)
        async with await self._call_for(request, lambda error: _failure_behind(error, overheard)) as call:
            answer = await overheard.model.get_response(*args, **keywords)
        answer.output = _with_new_ids(answer.output, self._turn.used_ids, call.step)
        body = {
            "id": answer.response_id,
            "output": [as_dict(item) for item in answer.output],
            "usage": _counts_in(answer.usage),
        }
        call.request_id = answer.request_id
        if await self._responded(call, body, answer, overheard.reply()):
            answer.end_turn = False
        answer.output = _readable(answer.output)
        return answer

    async def stream_response(self, *args: Any, **keywords: Any) -> AsyncIterator[Any]:
        request = dict(zip(_PARAMETERS, args, strict=False)) | keywords
        if recorded := await self._replayed(request):
            response, end_turn = recorded
            event = ResponseCompletedEvent(type="response.completed", response=response, sequence_number=0)
            yield self.with_turn_decision(event, end_turn=end_turn)
            return
        items: list[Any] = []
        failure: Any = None
        overheard = Overheard(self.wrapped, _FETCHES)
        call = await self._call_for(request, lambda error: failure or _failure_behind(error, overheard))
        async with call:
            stream = cast(AsyncGenerator[Any, None], overheard.model.stream_response(*args, **keywords))
            async with aclosing(stream):
                async for event in stream:
                    failure = _failure_in(event) or failure
                    if (response := getattr(event, "response", None)) is not None:
                        call.request_id = getattr(response, "_request_id", None) or response.id
                    control = getattr(event, "_agents_control", None)
                    if event.type == "response.output_text.delta":
                        call.text.append(event.delta)
                    elif event.type == "response.output_item.done":
                        items.append(event.item)
                    elif event.type == "response.completed" or (control and control.checkpoint_reason):
                        response = event.response
                        response.output = response.output or items  # some servers do not repeat them
                        response.output = _with_new_ids(response.output, self._turn.used_ids, call.step)
                        body = as_dict(response)
                        if await self._responded(call, body, control, overheard.reply()):
                            event = self.with_turn_decision(event, end_turn=False)
                        response.output = _readable(response.output)
                    yield event
        await call.failed(failure or finishes.ENDED_EARLY)  # unless it has responded

    async def _replayed(self, request: dict[str, Any]) -> tuple[Any, bool | None] | None:
        turn = self._turn
        check_guarded(request["tools"])
        if any(isinstance(tool, HostedMCPTool) for tool in request["tools"]):
            turn.recording.adapter.refuse_a_replay("the provider would run the tools of an MCP server")
        if turn.to_replay:
            logged = turn.to_replay.popleft()
            step, raw = logged.step, logged.raw
            calls = [{"id": call.id, "name": call.name, "arguments": call.arguments} for call in logged.calls]
        elif turn.recording.is_answered_from_a_record:
            call = await self._call_for(request, lambda error: error)
            reply = await call.responded(await call.recorded(), step=call.step)
            step, raw, calls = reply.step, reply.raw, reply.tool_calls
        else:
            return None
        if not (isinstance(raw, dict) and "output" in raw):
            raise Refused(
                "not_resumable", f"run {turn.recording.run_id} was not recorded from this framework"
            )
        turn.at(step, calls)
        body = dict(raw)
        end_turn = body.pop("end_turn", None)
        response = Response.model_construct(**body)
        response.output = _readable(response.output)
        return response, end_turn

    async def _call_for(
        self, request: dict[str, Any], explain: Callable[[BaseException], Any]
    ) -> AsyncModelCall:
        turn = self._turn
        await turn.recording.instruct(request["system_instructions"])
        params = request["model_settings"].to_traceable_dict()
        return AsyncModelCall(
            turn.recording.run,
            *_names_of(self.wrapped),
            params={name: value for name, value in params.items() if value is not None},
            context={"agent": turn.agent},
            explain=explain,
        )

    async def _responded(
        self, call: AsyncModelCall, body: dict[str, Any], control: Any, overheard: Reply | None
    ) -> bool:
        """True if the provider asks for the reply to be continued, and the SDK does not know."""
        reply = reply_of(body)
        told = overheard or reply
        reason, error = told.finish_reason, told.error or reply.failure
        goes_on = bool(control and (control.end_turn is False or control.checkpoint_reason))
        if control and control.checkpoint_reason:  # the SDK has checked that nothing in it is half made
            reason = error = None
        if finishes.is_complete(reason):
            reason = "tool_calls" if reply.tool_calls else finishes.PAUSED if goes_on else "stop"
        raw = {"id": body.get("id"), "output": reply.raw, "usage": body.get("usage")}
        reply = replace(reply, raw=raw, finish_reason=reason, request_id=call.request_id or reply.request_id)
        if goes_on or reply.is_to_be_continued:
            raw["end_turn"] = False
        await call.responded(reply, step=call.step, error=error)
        self._turn.at(call.step, reply.tool_calls)
        return reply.is_to_be_continued and not goes_on


class RecordedProvider(ModelProvider):
    def __init__(self, provider: ModelProvider, turn: Turn) -> None:
        self.wrapped: ModelProvider = provider.wrapped if isinstance(provider, RecordedProvider) else provider
        self._turn = turn

    def get_model(self, model_name: str | None) -> Model:
        return RecordedModel(self.wrapped.get_model(model_name), self._turn)


def _with_new_ids(output: list[Any], used: set[str], step: int | None) -> list[Any]:
    """The SDK skips a call whose id this turn has used, even one that a person has approved."""
    return [
        item.model_copy(update={"call_id": f"{item.call_id}_{step}"})
        if isinstance(item, ResponseFunctionToolCall) and item.call_id in used
        else item
        for item in output
    ]


def _readable(output: list[Any]) -> list[Any]:
    return [
        item.model_copy(update={"arguments": readable(item.arguments)})
        if isinstance(item, ResponseFunctionToolCall)
        else item
        for item in output
    ]


def _names_of(model: Model) -> tuple[str | None, str | None]:
    """The SDK's interface has neither, but its own models have `model`, as `provider/name` for LiteLLM."""
    provider, name = (getattr(model, field, None) for field in ("provider", "model"))
    name = name if isinstance(name, str) else None
    if isinstance(provider, str):
        return provider, name
    if any(kind.__module__.startswith("agents.models.openai") for kind in type(model).__mro__):
        return "openai", name
    return (name.partition("/")[0] if name and "/" in name else None), name


def _failure_in(event: Any) -> Any:
    match event.type:
        case "error":
            return ProviderError(as_dict(event))
        case "response.failed":
            return finishes.reported(as_dict(event.response.error))
        case "response.incomplete":
            reason = getattr(event.response.incomplete_details, "reason", None)
            return finishes.unfinished(reason or "incomplete")
    return None


def _failure_behind(error: BaseException, overheard: Overheard[Model]) -> Any:
    """The SDK has one error for every reply that it rejects, and names the reason only in its text."""
    if not isinstance(error, ModelBehaviorError):
        return error
    if (reply := overheard.reply()) and reply.failure:
        return reply.failure
    if code := re.search(r"error=ResponseError\(code='(\w+)'", error.message):
        return finishes.reported({"code": code[1], "message": error.message})
    reasons = re.findall(r"(?:\bstatus=|IncompleteDetails\(reason=')(\w+)", error.message)
    reason = finishes.worst_of(*reversed(reasons))
    return error if finishes.is_complete(reason) else finishes.unfinished(reason)


def _counts_in(usage: Usage) -> dict[str, Any]:
    totals = (
        "input_tokens",
        "output_tokens",
        "total_tokens",
        "input_tokens_details",
        "output_tokens_details",
    )
    return {name: as_dict(getattr(usage, name)) for name in totals}


def _usage_in(response: Response) -> Usage:
    return Usage(requests=1, **_counts_in(cast(Usage, response.usage))) if response.usage else Usage()
