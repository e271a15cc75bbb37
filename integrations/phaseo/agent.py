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
from firstcause.integrations._nesting import Nest, nest
from firstcause.integrations._past import Past
from firstcause.integrations._pauses import QUESTION, pause_of
from firstcause.integrations._setup import Setup, Wish
from firstcause.integrations._taken import Taken
from firstcause.integrations.phaseo.context import LIVE, context_in, events_for
from firstcause.integrations.phaseo.results import INPUT, Story
from firstcause.integrations.phaseo.tools import all_tools, checked
from firstcause.integrations.phaseo.visit import Visit
from firstcause.recorder.opening import StartOptions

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
        self._setup = Setup(store, approver, **options)

    def run(
        self, *, input: Any, run_id: str | None = None, message_id: str | None = None, **options: Any
    ) -> AgentRunResult:
        """With a `run_id` that has this message, it goes on with that run or returns its result."""
        wish = self._wish(input if isinstance(input, str) else json.dumps(input, indent=2), message_id)
        wish.with_message = [{"type": INPUT, "data": {"is_json": not isinstance(input, str)}}]
        parent = options.pop("_parent", None) or nest.get()
        return self._work(parent or run_id or str(uuid.uuid4()), wish, options, input=input)

    def stream(self, **options: Any) -> AgentStreamResult:
        return super().stream(**options, _parent=nest.get())  # the stream's thread does not inherit it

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
        store = self._setup.store
        state = store.state(run_id)
        if state.agent != self._setup.options.get("agent", self.definition.id):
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
        wish = self._wish(human_input or None, message_id)
        if human_input and self.definition.human_review and not state.cancellation:
            decisions += self._as_a_review(wish, state)
        wish.decisions = lambda past: [_placed(each, run, past) | {"actor": actor} for each in decisions]
        return self._work(run_id, wish, options, live_context=run.run.context if run else None)

    def _as_a_review(self, wish: Wish, state: State) -> list[dict[str, Any]]:
        """Takes the message out of `wish` if it answers a `human_review`, or has done so before."""
        past = self._setup.past_of(state.run_id)
        words = [
            event
            for event in past.events
            if event.type == "message.added" or (event.tool == QUESTION.name and "result" in event.data)
        ]
        if wish.message_id is None:
            known = [e for e in words[-1:] if wish.message in (e.data.get("content"), e.data.get("result"))]
        else:
            known = [event for event in words if event.id == wish.message_id]
        if known and known[0].type == "message.added":
            return []
        review = next(
            (d for d in state.next if (d.tool, d.action) == (QUESTION.name, "await_decision")), None
        )
        answers = []
        if review and not (known and wish.message_id):
            answer = {"tool_call_id": review.tool_call_id, "decision": "supply", "result": wish.message}
            answers.append(answer | ({"id": wish.message_id} if wish.message_id else {}))
        elif known and wish.message_id is None and past.is_completed:
            self._setup.open_a_turn(past, wish)
        if review or known:
            wish.message = wish.message_id = None
        return answers

    def load(self, run_id: str) -> AgentRunResult | None:
        store = self._setup.store
        try:
            state = store.state(run_id)
        except Refused as refusal:
            if refusal.code != "not_found":
                raise
            return None
        story, paused = Story(Past(store.events(run_id, exact=True))), self.paused(run_id)
        waiting = [] if paused is None else paused.calls
        if paused and paused.run_id != run_id:
            held_up = ("retry_read", "retry_write", "query_receipt")
            waiting = [due for due in state.next if due.action in held_up]
        result = story.result(waiting=waiting)
        record = result.run
        record.status, record.stop_reason = state.status, state.stop_reason
        if waiting:
            record.status, record.pause = "waiting_for_human", story.pause(waiting)
        elif state.status == "completed":
            said = next((each.content for each in reversed(result.messages) if each.role == "assistant"), "")
            parse = self.definition.parse_output
            record.result = result.output = checked(
                self.definition.output_schema, parse(said) if parse else said
            )
        elif state.status == "failed":
            record.error = story.past.of_type("error.classified")[-1].data.get("safe_message")
        return result

    def save(self, result: AgentRunResult) -> None:
        """The log already has all of it."""

    def paused(self, run_id: str) -> Paused | None:
        """The calls, of this run or a sub-agent's, for which a person must decide or record a receipt."""
        return pause_of(self._setup.store, run_id)

    def _wish(self, message: str | None, message_id: str | None) -> Wish:
        found = {
            name: {"description": tool.description, "schema": tool.parameters, "on_error": tool.on_error}
            for name, tool in all_tools(self.definition.tools).items()
        }
        if self.definition.human_review:
            found[QUESTION.name] = {"effect": QUESTION.spec.effect}
        instructions = self.definition.instructions
        system = instructions if isinstance(instructions, str) and instructions else None
        return Wish(self.definition.id, self._setup.declare(found), system, message, message_id)

    def _work(
        self,
        run_id: str | Nest,
        wish: Wish,
        options: dict[str, Any],
        input: Any = None,
        live_context: Any = None,
    ) -> AgentRunResult:
        accessor: AgentStateAccessor | None = options.pop("state", None)
        context, result = options.pop("context", None), None
        taken_id = run_id if isinstance(run_id, str) else ""
        if context is not None:
            wish.with_decisions = events_for(context, self._setup.past_of(taken_id) if taken_id else Past([]))
            wish.with_message = [*wish.with_decisions, *wish.with_message]
        try:
            taken = self._setup.take(run_id, wish)
            taken_id = taken.run_id
            if taken.is_held:
                with taken.run.sync as run:
                    context = _context_to_use(taken, context, live_context)
                    visit = Visit(run, self._setup, self.definition, Story(taken.past), options)
                    result = _to_its_end(run, visit, context, None if taken.is_retry else input)
        except Paused:
            if isinstance(run_id, Nest):
                raise
        if isinstance(run_id, Nest) and result is None and (paused := self.paused(taken_id)):
            raise paused
        if result is None:
            result = self.load(taken_id)
            assert result
            result.run.context = context if result.run.context is None else result.run.context
        if accessor:
            accessor.save(result)
        return result


def _context_to_use(taken: Taken, given: Any, live: Any) -> Any:
    """None for the one in the log."""
    logged = context_in(taken.past)
    if logged is not LIVE:
        # A request that is delivered again must not undo what the tools have put there since.
        return None if taken.is_retry and logged is not None and logged != given else given
    if given is None and live is None:
        raise Refused("invalid_request", f"the context of run {taken.run_id} is not JSON: pass context=")
    return live if given is None else given


def _to_its_end(run: Run, visit: Visit, context: Any, input: Any) -> AgentRunResult | None:
    """None if the run waits."""
    try:
        result = visit.go_on(context, input)
    except InterruptedError:
        run.cancel()
        raise
    except RuntimeError as error:
        if visit.stop_reason:
            run.fail(error, stop_reason=visit.stop_reason)
        raise
    if result.run.status == "waiting_for_human":
        return None
    run.complete(result.output, stop_reason=result.run.stop_reason)
    return result


def _placed(decision: dict[str, Any], seen: AgentRunResult | None, past: Past) -> dict[str, Any]:
    """An approval that is delivered again must not answer a second question about its call."""
    call_id = decision["tool_call_id"]
    step = _step_of(call_id, seen, past)
    kinds = ("approval.requested", "decision.recorded")
    own = [e for e in past.events if (e.step, e.tool_call_id) == (step, call_id) and e.type in kinds]
    is_asked_again = len({event.type for event in own}) == 2 and own[-1].type == "approval.requested"
    if (
        is_asked_again
        and decision["decision"] == "approve"
        and (seen is None or datetime.fromisoformat(seen.run.updated_at) < own[-1].recorded_at)
    ):
        advice = "give run=, the result that showed the new question"
        raise Refused("invalid_request", f"call {call_id} was decided, and waits again: {advice}")
    return decision | {"step": step}


def _step_of(call_id: str, seen: AgentRunResult | None, past: Past) -> int | None:
    for step in reversed(seen.steps if seen else ()):
        if any(call.id == call_id for call in step.tool_calls):
            return int(step.index)
    if (meant := past.step_meant_by(call_id, "give run=, the result that showed it")) is None:
        raise Refused("not_found", f"run {past.events[0].run_id} has no call {call_id}")
    return meant


def _decisions(verdict: str, given: Decided) -> list[dict[str, Any]]:
    named = (AgentToolDecision(each) if isinstance(each, str) else each for each in given or ())
    return [{"tool_call_id": each.tool_call_id, "decision": verdict, "reason": each.reason} for each in named]
