"""A copy of a function tool that the log guards."""

import asyncio
import copy
import inspect
from dataclasses import replace
from typing import Any

import agents
from agents import AgentsException, FunctionTool, RunContextWrapper
from agents.tool import (
    ToolOriginType,
    default_tool_error_function,
    get_function_tool_origin,
    invoke_function_tool,
    resolve_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext
from agents.util._approvals import evaluate_function_tool_approval
from pydantic import TypeAdapter

from firstcause import Failed, Paused, Refused, Rejected
from firstcause.adapter import (
    Confirm,
    as_object,
    ask_about,
    guard_as_received,
    json_safe,
    needs_approval,
    outlasting_its_threads,
    unless_an_error,
    with_edit_noted,
)
from firstcause.integrations.openai_agents.arguments import Arguments
from firstcause.integrations.openai_agents.mcp import as_one_request
from firstcause.integrations.openai_agents.turn import REPLACED, STOPPED, Turn, readable

_RUN_BY_THE_PROVIDER = (
    agents.WebSearchTool,
    agents.FileSearchTool,
    agents.CodeInterpreterTool,
    agents.ImageGenerationTool,
    agents.ToolSearchTool,
    agents.ProgrammaticToolCallingTool,
)
_RICH_OUTPUTS = agents.ToolOutputText | agents.ToolOutputImage | agents.ToolOutputFileContent


def known_of(tool: FunctionTool) -> dict[str, Any]:
    """What the SDK's own declaration says."""
    origin = get_function_tool_origin(tool)
    to_model = resolve_function_tool_failure_error_function(tool) is not None
    known: dict[str, Any] = {"on_error": "return-to-model" if to_model else "fail-run"}
    # Each attempt resumes the same child run, which guards its own writes.
    if origin and origin.type == ToolOriginType.AGENT_AS_TOOL:
        known["effect"] = "idempotent_write"
    return known


def check_guarded(tools: list[Any]) -> None:
    """A resume would run any other tool a second time."""
    for tool in tools:
        if isinstance(tool, agents.HostedMCPTool):
            is_safe = tool.tool_config.get("require_approval") == "never"
        else:
            invoker = getattr(tool, "on_invoke_tool", None)
            is_guarded = isinstance(getattr(invoker, "__self__", None), _Guard)
            is_safe = is_guarded or isinstance(tool, _RUN_BY_THE_PROVIDER)
        if not is_safe:
            detail = (
                f"{type(tool).__name__} {tool.name} cannot be guarded: make it a function tool of the agent"
            )
            raise Refused("invalid_request", detail)


def guarded(tool: FunctionTool, turn: Turn) -> FunctionTool:
    guard = _Guard(tool, turn)
    copied = set_function_tool_failure_error_function(copy.copy(tool), None)
    copied.on_invoke_tool, copied.needs_approval = guard.invoke, guard.needs_approval
    copied.timeout_seconds = None  # it bounds each attempt, and not the look for a receipt
    copied.tool_input_guardrails = [_noted(each, turn) for each in tool.tool_input_guardrails or ()]
    copied.tool_output_guardrails = [_noted(each, turn) for each in tool.tool_output_guardrails or ()]
    return copied


def _noted(guardrail: Any, turn: Turn) -> Any:
    async def judge(data: Any) -> Any:
        verdict = await guardrail.run(data)
        if verdict.behavior["type"] != "allow" and not turn.is_past:
            call = {"step": turn.step, "tool_call_id": data.context.tool_call_id}
            message = verdict.behavior.get("message", "A guardrail stopped this call.")
            await turn.recording.run.append({"type": REPLACED, **call, "data": {"message": message}})
        return verdict

    return replace(guardrail, guardrail_function=judge, name=guardrail.get_name())


class _Guard:
    def __init__(self, tool: FunctionTool, turn: Turn) -> None:
        self.tool, self.turn = tool, turn
        self.arguments = Arguments(tool, turn.schema_of)

    async def needs_approval(self, context: RunContextWrapper[Any], _: dict[str, Any], call_id: str) -> bool:
        turn = self.turn
        if turn.is_past or turn.waits_for(turn.step, call_id):
            return turn.waits_for(turn.step, call_id)
        call = await turn.recording.call(call_id, turn.step)
        if call.action == "await_decision":
            return True
        if call.decision or call.attempts or call.answer_seq:
            return False
        if self.arguments.mismatch(turn.arguments_of(call_id)):
            return False
        arguments = readable(turn.arguments_of(call_id))
        approval = await evaluate_function_tool_approval(self.tool, context, arguments, call_id)
        own = turn.recording.run.tools.get(call.tool or "")
        if approval.outcome == "invoke" and not needs_approval(own, arguments):
            return False
        shown = self.arguments.received(arguments, arguments).shown
        is_changed = shown != as_object(arguments)
        await ask_about(turn.recording, call, shown if is_changed else None)
        turn.asks_about_more |= is_changed
        return True

    async def invoke(self, context: ToolContext[Any], arguments: str) -> Any:
        turn = self.turn
        turn.has_acted = True
        turn.context.catch_up(turn.step)
        ended = asyncio.get_running_loop().create_future()
        turn.in_flight.add(ended)
        try:
            if turn.is_past:
                return (await turn.recording.told(context.tool_call_id, turn.step)).content
            answer = await self._answer(context, arguments)
            edit = turn.recording.log.edited_arguments(context.tool_call_id, turn.step)
            return answer if edit is None else with_edit_noted(_as_recorded(answer), edit)
        except Exception as error:
            stop = error
        finally:
            turn.in_flight.remove(ended)
            ended.set_result(None)
        if _is_a_new_question(stop, turn):
            while turn.in_flight:  # the SDK would cancel them
                await asyncio.wait(turn.in_flight)
            turn.asks_about_more = True
        else:
            turn.stop = turn.stop or stop
        raise AgentsException(STOPPED)

    async def _answer(self, context: ToolContext[Any], arguments: str) -> Any:
        recording, step, call_id = self.turn.recording, self.turn.step, context.tool_call_id
        call, given = await recording.call(call_id, step), self.turn.arguments_of(call_id)
        fresh: list[Any] = []
        changes: list[dict[str, Any]] = []
        timed_out = False

        async def act(confirm: Confirm) -> Any:
            nonlocal timed_out
            changes.clear()
            await confirm(self.arguments.received(given, arguments, pin_in=context))
            try:
                with self.turn.context.noting(changes, step, call_id):
                    result = await self._attempt(context, arguments, writes=call.effect != "read")
            except Exception as error:
                timed_out = isinstance(error, agents.ToolTimeoutError)
                raise
            fresh.append(unless_an_error(result))
            return _as_recorded(result)

        if (mismatch := self.arguments.mismatch(given)) and not (call.settled or call.attempts):
            failed = await recording.run.refuse_arguments(call_id, mismatch, step=step)
        else:
            try:
                first = self.arguments.received(given, arguments)
                recorded = await guard_as_received(
                    recording,
                    call,
                    given,
                    first,
                    act,
                    with_outcome=lambda: changes + self.turn.context.as_recorded(step, call_id),
                )
                return fresh[0] if fresh else recorded
            except Rejected as rejected:
                return str(rejected)
            except Failed as error:
                failed = error
        return await self._tell_the_model(context, failed, timed_out)

    async def _attempt(self, context: ToolContext[Any], arguments: str, *, writes: bool) -> Any:
        bare = set_function_tool_failure_error_function(copy.copy(self.tool), None)
        bare.timeout_behavior = "raise_exception"
        with as_one_request(bare, writes=writes):
            if not writes:
                return await invoke_function_tool(function_tool=bare, context=context, arguments=arguments)
            seconds, bare.timeout_seconds = bare.timeout_seconds, None  # the SDK's would abandon a thread
            write = invoke_function_tool(function_tool=bare, context=context, arguments=arguments)
            return await outlasting_its_threads(
                write, seconds, lambda limit: agents.ToolTimeoutError(bare.name, limit)
            )

    async def _tell_the_model(self, context: ToolContext[Any], failed: Failed, timed_out: bool) -> Any:
        """The tool's own settings say whether it is told. Their functions get the safe error."""
        tool = self.tool
        word = resolve_function_tool_failure_error_function(tool, context)
        if timed_out:
            is_result = tool.timeout_behavior == "error_as_result"
            word = (tool.timeout_error_function or default_tool_error_function) if is_result else None
        if word is None and failed.to_model and not timed_out:
            word = default_tool_error_function
        if word is None or (failed.stop_reason == "invalid_arguments" and not failed.to_model):
            raise failed
        told = str(failed) if word is default_tool_error_function else word(context, failed)
        return await told if inspect.isawaitable(told) else told


def _is_a_new_question(stop: Exception, turn: Turn) -> bool:
    """Found only as the call was to start, when the SDK can no longer make an interruption of it."""
    if not (isinstance(stop, Paused) and stop.run_id == turn.recording.run_id and turn.recording.is_held):
        return False
    if stop.halted:
        return False
    call = stop.calls[0]
    return call.action == "await_decision" and not turn.waits_for(call.step, call.tool_call_id)


def _as_recorded(result: Any) -> Any:
    """JSON where there is any. The SDK shows the model the `str()` of every other object."""
    if isinstance(result, _RICH_OUTPUTS):
        return result.model_dump(mode="json", exclude_none=True)
    try:
        return json_safe(TypeAdapter(Any).dump_python(result, mode="json", fallback=str))
    except (ValueError, Refused):
        return result
