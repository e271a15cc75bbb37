"""`RecordedAgent`, which stands where Phaseo's `Agent` stood."""

import json
import uuid
from collections.abc import Iterable
from datetime import datetime
from typing import Any, Unpack

from phaseo_agent import (
    Agent,
    AgentRunResult,
    AgentStateAccessor,
    AgentStreamResult,
    AgentToolDecision,
    AgentToolOutput,
)

from firstcause import AsyncStore, Paused, Refused, Run, State, Store
from firstcause.adapter import (
    QUESTION,
    Adapter,
    EachTurn,
    Invocation,
    ParentCall,
    Recording,
    RunLog,
    StartOptions,
    TakesTurns,
    Turn,
    parent_call,
    pause_of,
    take_run,
    taking_turns,
)
from firstcause.integrations.phaseo.context import LIVE, context_in, events_for
from firstcause.integrations.phaseo.loop import AgentLoop
from firstcause.integrations.phaseo.results import INPUT, PhaseoLog
from firstcause.integrations.phaseo.tools import all_tools, checked

Decided = Iterable[AgentToolDecision | str] | None


class RecordedAgent(Agent):
    """`tools` gives each tool's effect and receipt. The other options are those of `store.start`.

    `approver` is the same remote store, opened with a token that may record approvals and tool outputs.
    The agent is its own state accessor: `load` reads the log.
    """

    def __init__(
        self,
        plain: Agent,
        store: Store | AsyncStore,
        *,
        approver: Store | AsyncStore | None = None,
        **options: Unpack[StartOptions],
    ) -> None:
        super().__init__(plain.definition)
        self._adapter = Adapter(store, approver, **options)
        self._adapter.sends_own_instructions = False

    def run(
        self, *, input: Any, run_id: str | None = None, message_id: str | None = None, **options: Any
    ) -> AgentRunResult:
        """With a `run_id` that has this message, it goes on with that run or returns its result."""
        invocation = self._invocation_with(input, message_id)
        parent = options.pop("_parent", None) or parent_call()
        return self._work(parent or run_id or str(uuid.uuid4()), invocation, options, input=input)

    def for_worker(self, *, each_turn: EachTurn | None = None, **options: Any) -> TakesTurns:
        """For `worker.add`, with keywords of `run` such as `client`. `each_turn(turn)` gives more of them."""
        return taking_turns(self._take_turn, options, each_turn)

    def _take_turn(self, turn: Turn, *, client: Any, context: Any = None, **options: Any) -> None:
        log = None if turn.message is None else self._adapter.log_of(turn.run_id)
        # Only the first turn starts on the given context. Later ones have what the tools made of it.
        if log and log.message is None:
            invocation = self._invocation_with(turn.message, turn.message_id)
            options["context"] = context
        else:
            invocation = self._invocation(
                None if turn.message is None else _text_of(turn.message), turn.message_id
            )
        invocation.known_log = log
        self._work(turn.run_id, invocation, options | {"client": client}, live_context=context)

    def stream(self, **options: Any) -> AgentStreamResult:
        return super().stream(**options, _parent=parent_call())  # the stream's thread does not inherit it

    def continue_run(
        self,
        *,
        run: AgentRunResult | None = None,
        run_id: str | None = None,
        human_input: str | None = None,
        message_id: str | None = None,
        approvals: Decided = None,
        rejections: Decided = None,
        tool_outputs: Iterable[AgentToolOutput] | None = None,
        actor: str | None = None,
        **options: Any,
    ) -> AgentRunResult:
        """`run` gives the id, and the response that the decisions are about. `actor` is who made them."""
        if (run_id := run.run.id if run else run_id) is None:
            raise ValueError("A run or run_id is required")
        store = self._adapter.store
        state = store.state(run_id)
        if state.agent != self._adapter.options.get("agent", self.definition.id):
            raise ValueError(f"Run {run_id} belongs to agent {state.agent}")
        decisions = [
            *_decisions("approve", approvals),
            *_decisions("reject", rejections),
            *(
                {"tool_call_id": o.tool_call_id, "decision": "supply", "result": o.output}
                for o in tool_outputs or ()
            ),
        ]
        if message_id is not None and not human_input:
            raise Refused("invalid_request", "message_id: it needs its human_input")
        invocation = self._invocation(human_input or None, message_id)
        if human_input and self.definition.human_review and not state.cancellation:
            decisions += self._as_a_review(invocation, state)
        invocation.decisions = lambda log: [_placed(each, run, log) | {"actor": actor} for each in decisions]
        return self._work(run_id, invocation, options, live_context=run.run.context if run else None)

    def _as_a_review(self, invocation: Invocation, state: State) -> list[dict[str, Any]]:
        """Takes the message out of `invocation` if it answers a `human_review`, or has done so before."""
        log = invocation.known_log = self._adapter.log_of(state.run_id)
        words = [
            event
            for event in log.events
            if event.type == "message.added" or (event.tool == QUESTION.name and "result" in event.data)
        ]
        if invocation.message_id is None:
            known = [
                e for e in words[-1:] if invocation.message in (e.data.get("content"), e.data.get("result"))
            ]
        else:
            known = [event for event in words if event.id == invocation.message_id]
        if known and known[0].type == "message.added":
            return []
        review = next(
            (d for d in state.next if (d.tool, d.action) == (QUESTION.name, "await_decision")), None
        )
        answers = []
        if review and not (known and invocation.message_id):
            answer = {"tool_call_id": review.tool_call_id, "decision": "supply", "result": invocation.message}
            answers.append(answer | ({"id": invocation.message_id} if invocation.message_id else {}))
        elif known and invocation.message_id is None and log.is_completed:
            self._adapter.open_a_turn(log, invocation)
        if review or known:
            invocation.message = invocation.message_id = None
        return answers

    def load(self, run_id: str) -> AgentRunResult | None:
        store = self._adapter.store
        try:
            state = store.state(run_id)
        except Refused as refusal:
            if refusal.code != "not_found":
                raise
            return None
        view, paused = PhaseoLog(RunLog.read(store, run_id)), self.paused(run_id)
        waiting = [] if paused is None else paused.calls
        if paused and paused.run_id != run_id:
            held_up = ("retry_read", "retry_write", "query_receipt")
            waiting = [due for due in state.next if due.action in held_up]
        result = view.result(waiting=waiting)
        record = result.run
        record.status, record.stop_reason = state.status, state.stop_reason
        if waiting:
            record.status, record.pause = "waiting_for_human", view.pause(waiting)
        elif state.status == "completed":
            said = next((each.content for each in reversed(result.messages) if each.role == "assistant"), "")
            parse = self.definition.parse_output
            record.result = result.output = checked(
                self.definition.output_schema, parse(said) if parse else said
            )
        elif state.status == "failed":
            record.error = view.log.of_type("error.classified")[-1].data.get("safe_message")
        return result

    def save(self, result: AgentRunResult) -> None:
        """The log already has all of it."""

    def paused(self, run_id: str) -> Paused | None:
        """The calls, of this run or a sub-agent's, for which a person must decide or record a receipt."""
        return pause_of(self._adapter.store, run_id)

    def _invocation_with(self, input: Any, message_id: str | None) -> Invocation:
        invocation = self._invocation(_text_of(input), message_id)
        invocation.with_message = [{"type": INPUT, "data": {"is_json": not isinstance(input, str)}}]
        return invocation

    def _invocation(self, message: str | None, message_id: str | None) -> Invocation:
        found = {
            name: {"description": tool.description, "schema": tool.parameters, "on_error": tool.on_error}
            for name, tool in all_tools(self.definition.tools).items()
        }
        if self.definition.human_review:
            found[QUESTION.name] = {"effect": QUESTION.spec.effect}
        instructions = self.definition.instructions
        system = instructions if isinstance(instructions, str) and instructions else None
        return Invocation(self.definition.id, self._adapter.declare(found), system, message, message_id)

    def _work(
        self,
        run_id: str | ParentCall,
        invocation: Invocation,
        options: dict[str, Any],
        input: Any = None,
        live_context: Any = None,
    ) -> AgentRunResult:
        accessor: AgentStateAccessor | None = options.pop("state", None)
        context, result = options.pop("context", None), None
        own_id = run_id if isinstance(run_id, str) else ""
        if context is not None:
            log = self._adapter.log_of(own_id, invocation.known_log) if own_id else RunLog([])
            invocation.known_log, invocation.with_decisions = log, events_for(context, log)
            invocation.with_message = [*invocation.with_decisions, *invocation.with_message]
        try:
            recording = take_run(self._adapter, run_id, invocation)
            own_id = recording.run_id
            if recording.is_held:
                with recording.run.sync as run:
                    context = _context_to_use(recording, context, live_context)
                    loop = AgentLoop(run, self._adapter, self.definition, PhaseoLog(recording.log), options)
                    result = _to_its_end(run, loop, context, None if recording.is_retry else input)
        except Paused as stop:
            if stop.halted or isinstance(run_id, ParentCall):
                raise
        if isinstance(run_id, ParentCall) and result is None and (paused := self.paused(own_id)):
            raise paused
        if result is None:
            result = self.load(own_id)
            assert result
            result.run.context = context if result.run.context is None else result.run.context
        if accessor:
            accessor.save(result)
        return result


def _text_of(input: Any) -> str:
    return input if isinstance(input, str) else json.dumps(input, indent=2)


def _context_to_use(recording: Recording, given: Any, live: Any) -> Any:
    """None for the one in the log."""
    logged = context_in(recording.log)
    if logged is not LIVE:
        # A request that is delivered again must not undo what the tools have put there since.
        return None if recording.is_retry and logged is not None and logged != given else given
    if given is None and live is None:
        raise Refused("invalid_request", f"the context of run {recording.run_id} is not JSON: pass context=")
    return live if given is None else given


def _to_its_end(run: Run, loop: AgentLoop, context: Any, input: Any) -> AgentRunResult | None:
    """None if the run waits."""
    try:
        result = loop.go_on(context, input)
    except InterruptedError:
        run.cancel()
        raise
    except RuntimeError as error:
        if loop.stop_reason:
            run.fail(error, stop_reason=loop.stop_reason)
        raise
    if result.run.status == "waiting_for_human":
        return None
    run.complete(result.output, stop_reason=result.run.stop_reason)
    return result


def _placed(decision: dict[str, Any], seen: AgentRunResult | None, log: RunLog) -> dict[str, Any]:
    """An approval that is delivered again must not answer a second question about its call."""
    call_id = decision["tool_call_id"]
    step = _step_of(call_id, seen, log)
    kinds = ("approval.requested", "decision.recorded")
    own = [event for event in log.about(call_id, step) if event.type in kinds]
    is_asked_again = len({event.type for event in own}) == 2 and own[-1].type == "approval.requested"
    if (
        is_asked_again
        and decision["decision"] == "approve"
        and (seen is None or datetime.fromisoformat(seen.run.updated_at) < own[-1].recorded_at)
    ):
        advice = "give run=, the result that showed the new question"
        raise Refused("invalid_request", f"call {call_id} was decided, and waits again: {advice}")
    return decision | {"step": step}


def _step_of(call_id: str, seen: AgentRunResult | None, log: RunLog) -> int | None:
    for step in reversed(seen.steps if seen else ()):
        if any(call.id == call_id for call in step.tool_calls):
            return int(step.index)
    if (meant := log.step_meant_by(call_id, advice="give run=, the result that showed it")) is None:
        raise Refused("not_found", f"run {log.events[0].run_id} has no call {call_id}")
    return meant


def _decisions(verdict: str, given: Decided) -> list[dict[str, Any]]:
    named = (AgentToolDecision(each) if isinstance(each, str) else each for each in given or ())
    return [{"tool_call_id": each.tool_call_id, "decision": verdict, "reason": each.reason} for each in named]
