"""Stand-ins for an agent's tools, which put each call through the run."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Any, cast

from phaseo_agent import AgentDefinition, AgentRuntimeContext, AgentTool, AgentToolCall
from pydantic import BaseModel

from firstcause import CallContext, Failed, NotApplied, Rejected, Run
from firstcause.adapter import (
    Adapter,
    CallState,
    ParentCall,
    Received,
    RunLog,
    inside_call,
    json_safe,
    known_call,
    own_copy,
    received,
    unless_an_error,
    with_edit_noted,
)
from firstcause.integrations.phaseo.context import ContextLog
from firstcause.integrations.phaseo.results import OUTPUT, REASONS

_UNANSWERED = {
    "code": "bad_argument",
    "message": "This tool has no function: a person must supply its result.",
}


class _ForTheModel(Exception):
    """Its text is safe to show."""


def all_tools(tools: Iterable[AgentTool]) -> dict[str, AgentTool]:
    """With those that `next_turn_params` brings in."""
    found: dict[str, AgentTool] = {}
    for tool in (pending := list(tools)):
        if found.setdefault(tool.id, tool) is tool:
            later = (tool.next_turn_params or {}).get("tools", ())
            pending += [each for each in later if each.id not in found]
    return found


def checked(schema: Any, value: Any) -> Any:
    """Each form of schema that Phaseo takes, but raising the schema's own error."""
    if schema is None:
        return value
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        return schema.model_validate(value)
    if callable(schema):
        return schema(value)
    if parse := getattr(schema, "model_validate", None) or getattr(schema, "parse", None):
        return parse(value)
    if not (outcome := schema.safe_parse(value)).success:
        raise ValueError(str(getattr(outcome, "error", "validation failed")))
    return outcome.data


class Tools:
    """Phaseo turns whatever a stand-in raises into text for the model, and tells `on_event` first.

    So a stand-in raises only safe messages. What must end the loop waits in `stop`, for `on_event` to raise.
    """

    def __init__(
        self,
        run: Run,
        adapter: Adapter,
        definition: AgentDefinition,
        context: ContextLog,
        check: Callable[[], None],
        log: RunLog,
    ) -> None:
        self._run, self._adapter, self._definition = run, adapter, definition
        self._context, self._check, self._log = context, check, log
        self._own = all_tools(definition.tools)
        self._prefetched: dict[tuple[int, str], Any] = {}
        self._written: dict[tuple[int, str], Any] = {}
        self._parsed: dict[tuple[int, str], Any] = {}
        self.stop: BaseException | None = None
        self._stand_ins = {
            name: AgentTool(
                name,
                self._execute,
                tool.description,
                tool.parameters,
                event_schema=tool.event_schema,
                on_error="return-to-model",
            )
            for name, tool in self._own.items()
        }
        for name, tool in self._own.items():
            params = self._stand_ins[name].next_turn_params = dict(tool.next_turn_params or {})
            if "tools" in params:
                params["tools"] = self.standing_in_for(params["tools"])

    def __contains__(self, name: str) -> bool:
        return name in self._own

    def standing_in_for(self, tools: Iterable[AgentTool]) -> list[AgentTool]:
        return [self._stand_ins[tool.id] for tool in tools]

    def params_after(self, calls: Iterable[AgentToolCall]) -> dict[str, Any]:
        called = (self._stand_ins[call.name] for call in calls if call.name in self)
        return {name: value for tool in called for name, value in (tool.next_turn_params or {}).items()}

    def note(self, step: int, calls: Iterable[AgentToolCall]) -> None:
        """Keeps each input as the model wrote it, before a hook of the user's can change it in place."""
        self._written = {(step, call.id): own_copy(call.input) for call in calls}
        self._parsed = {}

    def _input_of(self, call: AgentToolCall, step: int) -> Any:
        """Validated once, so that the approval rules, the log and each attempt all have the same."""
        if (key := (step, call.id)) not in self._parsed:
            self._parsed[key] = checked(self._own[call.name].input_schema, own_copy(self._written[key]))
        return own_copy(self._parsed[key])

    def _named(self, call: AgentToolCall, step: int) -> Received:
        return received(self._written[step, call.id], self._input_of(call, step))

    def _state(self, call: AgentToolCall) -> CallState:
        return known_call(self._run, call.id)

    def must_wait(self, call: AgentToolCall, runtime: AgentRuntimeContext) -> bool:
        """Phaseo's `require_approval` for the stand-ins. It asks the user's rules once for each call."""
        logged, tool = self._state(call), self._own[call.name]
        # What `on_tool_called` answered is gone after a crash, and `execute` must not run in its place.
        answers_again = tool.on_tool_called and logged.attempts and not logged.settled
        if (
            logged.decision
            or logged.action == "await_decision"
            or not (logged.action == "run_tool" or answers_again)
        ):
            return logged.action == "await_decision"
        try:
            call = replace(call, input=self._input_of(call, runtime.step_index))
        except Exception as mismatch:
            self._run.refuse_arguments(call.id, mismatch)
            return False
        if kind := self._wanted_of_a_person(tool, call, replace(runtime, tool_call=call)):
            arguments = self._named(call, runtime.step_index).shown
            self._run.request_approval(call.id, name=call.name, arguments=arguments, reason=REASONS[kind])
        return bool(kind)

    def _wanted_of_a_person(
        self, tool: AgentTool, call: AgentToolCall, runtime: AgentRuntimeContext
    ) -> str | None:
        if tool.on_tool_called:
            if (prefetched := tool.on_tool_called(call.input, runtime)) is None:
                return "hitl"
            self._prefetched[runtime.step_index, call.id] = prefetched
            return None
        for_all = self._definition.require_approval
        gate: Any = for_all(call, runtime) if for_all else tool.require_approval
        if gate(call.input, runtime) if callable(gate) else gate:
            return "approval"
        return None if tool.execute else "manual"

    def _execute(self, _input: Any, runtime: AgentRuntimeContext) -> Any:
        try:
            if self.stop:
                raise self.stop
            self._check()
            return json_safe(self._guarded(cast(AgentToolCall, runtime.tool_call), runtime))
        except BaseException as error:
            if not (
                isinstance(error, Rejected | _ForTheModel) or (isinstance(error, Failed) and error.to_model)
            ):
                self.stop = self.stop or error
            raise

    def _guarded(self, call: AgentToolCall, runtime: AgentRuntimeContext) -> Any:
        tool, logged = self._own[call.name], self._state(call)
        has_no_function = not tool.execute and (runtime.step_index, call.id) not in self._prefetched
        if has_no_function and not (logged.settled or logged.attempts):
            raise self._run.refuse_arguments(call.id, _UNANSWERED)
        act = partial(self._act, call, runtime, logged.effect == "read")
        edit = self._log.edited_arguments(call.id, logged.step)
        try:
            result = self._run.guard(
                call.id, act, step=logged.step, **self._screened(call, runtime.step_index, logged)
            )
        except Failed as failed:
            if edit is None or not failed.to_model:
                raise
            raise _ForTheModel(with_edit_noted(str(failed), edit)) from None
        if logged.settled != "supplied":
            return with_edit_noted(json_safe(result), edit)
        told = tool.on_response_received(result, runtime) if tool.on_response_received else result
        if (told := checked(tool.output_schema, told)) != result:
            self._run.append(
                [{"type": OUTPUT, "tool_call_id": call.id, "step": logged.step, "data": {"output": told}}]
            )
        return told

    def _screened(self, call: AgentToolCall, step: int, logged: CallState) -> dict[str, Any]:
        """The call as `guard` takes it."""
        if logged.settled:
            return {}
        try:
            named = self._named(call, step)
        except Exception as mismatch:
            if logged.attempts:
                return {}
            raise self._run.refuse_arguments(call.id, mismatch) from None
        return {"name": call.name, "arguments": named.shown, "received": named.compared}

    def _act(
        self, call: AgentToolCall, runtime: AgentRuntimeContext, only_reads: bool, context: CallContext
    ) -> Any:
        tool = self._own[call.name]
        if (key := (runtime.step_index, call.id)) in self._prefetched:
            return checked(tool.output_schema, unless_an_error(self._prefetched[key]))
        try:
            input = self._input_of(call, runtime.step_index)
        except Exception as mismatch:
            raise NotApplied("its input is not valid") from mismatch

        def set_context(value: Any) -> None:
            self._context.keep(value)
            runtime.set_context(value)

        work = partial(_run_through, tool, input, replace(runtime, set_context=set_context))
        with inside_call(ParentCall(context, self._adapter)), self._context.kept_afterwards():
            # A thread cannot be stopped. A write that was given up on could land after its receipt said no.
            output = unless_an_error(_within(tool, work) if only_reads and tool.timeout_ms else work())
        try:
            return checked(tool.output_schema, output)
        except Exception:
            if only_reads:
                raise
            return output  # the write is made, and a model that heard of a failure would make it again


def _run_through(tool: AgentTool, input: Any, runtime: AgentRuntimeContext) -> Any:
    """A generator does its work only as it is read, which must be while the call is in flight."""
    assert tool.execute
    output = tool.execute(input, runtime)
    if not isinstance(output, Iterator):
        return output
    while True:
        try:
            progress = next(output)
        except StopIteration as end:
            return end.value
        runtime.emit_progress(progress)


def _within(tool: AgentTool, work: Callable[[], Any]) -> Any:
    pool = ThreadPoolExecutor(1)
    running = pool.submit(copy_context().run, work)
    pool.shutdown(wait=False)
    if not wait([running], (tool.timeout_ms or 0) / 1000).done:
        raise TimeoutError(f"Tool {tool.id} timed out after {tool.timeout_ms}ms")
    return running.result()
