"""Guards every tool of a run, whichever toolset it comes from."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai import ApprovalRequired, CallDeferred, ModelRetry, RunContext
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import ToolReturn
from pydantic_ai.toolsets import ToolsetTool, WrapperToolset

from firstcause import Failed, Paused, Rejected
from firstcause.adapter import (
    CallState,
    Confirm,
    ErrorResult,
    Received,
    Recording,
    as_object,
    fields_of,
    guard_as_received,
    received,
    unless_an_error,
    with_edit_noted,
)
from firstcause.integrations.pydantic_ai.dispatch import DEFERRALS, Dispatch, is_followed, server_of
from firstcause.integrations.pydantic_ai.messages import as_recorded, as_returned

TOLD = "x.pydantic_ai.told"
"""The tool meant its failure for the model. After a resume, no exception is at hand to say so."""

_WANTS_A_RESULT = "its result comes from outside the run"
_WAYS_TO_TELL: dict[str, type[ModelRetry | ToolFailed]] = {"retry": ModelRetry, "failed": ToolFailed}


class Step:
    """The response whose calls are at hand."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        reply = recording.log.replies[-1] if recording.log.replies else None
        self.number = reply.step if reply else None
        self.calls = {call.id: call.arguments for call in reply.calls} if reply else {}
        """With the arguments that the model gave, or a person in their place."""
        for call_id in self.calls:
            if (edit := self.edit_of(call_id)) is not None:
                self.calls[call_id] = edit
        self.told = {
            event.tool_call_id: event.data["way"]
            for event in recording.log.of_type(TOLD)
            if event.step == self.number
        }
        self.guarded: set[str] = set()
        self.deferred: set[str] = set()
        self.validated: dict[str, Callable[[], Received]] = {}
        self.is_fresh = False
        """It came in this process, so no earlier one has recorded what was wrong with it."""

    def edit_of(self, call_id: str) -> dict[str, Any] | None:
        return self.recording.log.edited_arguments(call_id, self.number)

    def move_to(self, number: int | None, calls: dict[str, Any]) -> None:
        self.number, self.calls, self.is_fresh = number, calls, True
        self.told, self.guarded, self.deferred, self.validated = {}, set(), set(), {}


def received_by(tool: ToolsetTool[Any], given: Any, values: dict[str, Any], ctx: RunContext[Any]) -> Received:
    def flat(arguments: dict[str, Any]) -> dict[str, Any]:
        """If a function's only parameter is a model, its fields are the tool's arguments."""
        if len(arguments) != 1 or arguments.keys() & tool.tool_def.parameters_json_schema.get(
            "properties", {}
        ):
            return arguments
        return fields_of(*arguments.values()) or arguments

    def validate() -> dict[str, Any]:
        text = json.dumps(as_object(given))
        return flat(tool.args_validator.validate_json(text, context=ctx.validation_context))

    schema = tool.tool_def.parameters_json_schema
    return received(as_object(given), flat(values), schema=schema, without_hooks=validate)


def _noted(result: Any, edit: dict[str, Any] | None) -> Any:
    if edit is None:
        return result
    if isinstance(result, ToolReturn):
        return replace(result, return_value=_noted(result.return_value, edit))
    return with_edit_noted(as_recorded(result), edit)


def _is_an_error_result(error: BaseException) -> bool:
    from fastmcp.exceptions import ToolError

    return isinstance(error, ToolError)


def _goes_to_the_model(failed: Failed, call: CallState | None, tool: ToolsetTool[Any]) -> bool:
    """An MCP toolset may be set to keep its server's errors from the model."""
    if (
        call
        and call.on_error == "fail-run"
        and getattr(server_of(tool), "tool_error_behavior", None) == "error"
    ):
        return False
    return failed.to_model


@dataclass
class GuardedToolset(WrapperToolset[Any]):
    step: Step

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        step, call_id = self.step, ctx.tool_call_id or name
        recording = step.recording
        if not recording.is_held:
            return await self._from_the_log(call_id)
        call = await recording.call(call_id, step.number) if call_id in step.calls else None
        if call:
            call = await self._agree_on_approval(call, ctx.tool_call_approved)
        step.guarded.add(call_id)
        fresh: list[Any] = []
        way = step.told.get(call_id)

        given = step.calls.get(call_id)

        async def act(confirm: Confirm | None = None) -> Any:
            nonlocal way

            async def confirm_arguments(arguments: dict[str, Any]) -> None:
                if confirm:
                    await confirm(received_by(tool, given, arguments, ctx))

            dispatch = Dispatch(tool, confirm_arguments, writes=call is None or call.effect != "read")
            try:
                fresh.append(unless_an_error(await dispatch.call(self.wrapped, name, tool_args, ctx)))
                return as_recorded(fresh[0])
            except (ModelRetry, ToolFailed) as error:
                way = "retry" if isinstance(error, ModelRetry) else "failed"
                real = error.__cause__ or error.__context__
                # A timeout is a `ModelRetry` too, and the write behind it may have landed.
                failure = real if isinstance(real, Exception) else error
                if dispatch.server and (real is None or _is_an_error_result(real)):
                    failure = ErrorResult(error.message)
            except Exception as error:
                way = None
                if not (dispatch.server and _is_an_error_result(error)):
                    raise
                failure = ErrorResult(str(error))
            raise failure

        try:
            if call:
                first = received_by(tool, given, tool_args, ctx)
                recorded = await guard_as_received(
                    recording, call, given, first, act, may_change=is_followed(tool), not_run=DEFERRALS
                )
            else:  # made by another tool, as in code mode
                naming = {"step": step.number, "name": name, "arguments": tool_args}
                recorded = await recording.guard(call_id, act, not_run=DEFERRALS, **naming)
            return _noted(fresh[0] if fresh else as_returned(recorded), step.edit_of(call_id))
        except DEFERRALS as deferral:
            reason = _WANTS_A_RESULT if isinstance(deferral, CallDeferred) else None
            await recording.run.request_approval(call_id, step=step.number, reason=reason)
            raise
        except Paused as paused:
            if (
                paused.halted
                or paused.run_id != recording.run_id
                or paused.calls[0].action != "await_decision"
            ):
                raise
            raise ApprovalRequired from None
        except Rejected as rejected:
            raise ToolFailed(str(rejected)) from None
        except Failed as failed:
            for note in recording.recorded_notes(call_id, step.number, TOLD):
                way = note.data["way"]
            if way is None and not _goes_to_the_model(failed, call, tool):
                raise
            told = with_edit_noted(str(failed), step.edit_of(call_id))
        if way and call_id not in step.told:
            event = {"type": TOLD, "step": step.number, "tool_call_id": call_id, "data": {"way": way}}
            await recording.run.append(event)
        raise _WAYS_TO_TELL[way or "failed"](told)

    async def _agree_on_approval(self, call: CallState, is_approved: bool) -> CallState:
        recording = self.step.recording
        if is_approved and call.action == "await_decision":  # by a handler of the agent's own
            await recording.decide(call.tool_call_id, call.step, decision="approve")
            return await recording.call(call.tool_call_id, call.step)
        if not is_approved and (call.action == "await_decision" or call.decision):
            raise ApprovalRequired
        return call

    async def _from_the_log(self, call_id: str) -> Any:
        recording, step = self.step.recording, self.step.number
        if any((each.step, each.tool_call_id) == (step, call_id) for each in recording.waiting):
            asked = [
                each for each in recording.log.of_type("approval.requested") if each.tool_call_id == call_id
            ]
            wants_a_result = asked and asked[-1].data.get("reason") == _WANTS_A_RESULT
            raise CallDeferred if wants_a_result else ApprovalRequired
        answer = await recording.told(call_id, step)
        if answer.is_error:
            raise ToolFailed(answer.content)
        return as_returned(answer.content)
