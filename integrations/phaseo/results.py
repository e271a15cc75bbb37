"""Phaseo's `AgentRunResult`, rebuilt from the log."""

import json
from collections.abc import Sequence
from typing import Any

from phaseo_agent import (
    AgentHumanPause,
    AgentMessage,
    AgentModelResponse,
    AgentPendingToolCall,
    AgentRunRecord,
    AgentRunResult,
    AgentStepRecord,
    AgentToolCall,
    AgentUsageSummary,
)

from firstcause import Event
from firstcause.adapter import QUESTION, Answer, LoggedMessage, LoggedReply, Next, RunLog
from firstcause.integrations.phaseo.context import LIVE, context_in

OUTPUT = "x.phaseo.output"
"""What the model was told of a supplied result, once `on_response_received` had changed it."""
INPUT = "x.phaseo.input"
"""The message that follows is the run's input. `is_json` says that it was given as a value, not as text."""
REASONS = {
    "approval": "Tool requires approval",
    "hitl": "Tool requires human input",
    "manual": "Tool requires external output",
}
_KINDS = {reason: kind for kind, reason in REASONS.items()}
_BESIDE_THE_MESSAGE = ("native_response_id", "response_meta", "cost", "warnings")
_CACHED_TOKENS = ("cached_tokens", "cache_read_input_tokens")


def fields_of(response: AgentModelResponse) -> dict[str, Any]:
    """As the recorder takes them. What only Phaseo knows goes under `phaseo` in the usage."""
    message = response.message
    own = {name: value for name in _BESIDE_THE_MESSAGE if (value := getattr(response, name))}
    return {
        "content": message.content or "",
        "tool_calls": [{"id": c.id, "name": c.name, "arguments": c.input} for c in message.tool_calls],
        "finish_reason": response.finish_reason,
        "usage": (response.usage or {}) | ({"phaseo": own} if own else {}) or None,
        "provider": response.provider or None,
        "model": str(response.model) if response.model else None,
        "request_id": response.request_id,
    }


def response_in(event: Event) -> AgentModelResponse:
    data, usage = event.data, dict(event.data.get("usage") or {})
    own = usage.pop("phaseo", {})
    calls = [AgentToolCall(c["id"], c["name"], c.get("arguments")) for c in data.get("tool_calls") or ()]
    return AgentModelResponse(
        AgentMessage("assistant", data.get("content") or "", calls),
        usage or None,
        event.request_id,
        provider=event.provider,
        model=event.model,
        finish_reason=data.get("finish_reason"),
        **own,
    )


def is_review(turn: LoggedMessage | LoggedReply) -> bool:
    return isinstance(turn, LoggedReply) and [call.name for call in turn.calls] == [QUESTION.name]


class PhaseoLog:
    """A run's log in Phaseo's terms."""

    def __init__(self, log: RunLog) -> None:
        self.log = log
        self.responses = {e.step: e for e in log.of_type("model.responded") if not e.facts.get("ignored")}
        self.reviews = {
            event.step: event.data
            for event in log.of_type("decision.recorded")
            if event.tool == QUESTION.name
        }
        self._outputs = {(e.step, e.tool_call_id): e.data["output"] for e in log.of_type(OUTPUT)}

    @property
    def open_step(self) -> int | None:
        """The step whose response is the last word, so that its calls or its answer may still be due."""
        kinds = ("model.requested", "model.responded", "message.added")
        last = next((event for event in reversed(self.log.events) if event.type in kinds), None)
        if last is None or last is not self.responses.get(last.step):
            return None
        return last.step if self.reviews.get(last.step, {}).get("decision") in (None, "approve") else None

    def result(self, *, before: int | None = None, waiting: Sequence[Next] = ()) -> AgentRunResult:
        events, context = self.log.events, context_in(self.log)
        messages = self._messages(before, {(due.step, due.tool_call_id) for due in waiting})
        steps, usage = [], AgentUsageSummary()
        for step, event in self.responses.items():
            if step != before:
                steps.append(_step_of(step or 0, response := response_in(event)))
                _add(usage, event, response)
        record = AgentRunRecord(
            id=events[0].run_id,
            agent_id=events[0].data.get("agent") or "",
            status="running",
            input=self._input(messages),
            messages=messages,
            step_count=len(steps),
            context=None if context is LIVE else context,
            created_at=_time_of(events[0]),
            updated_at=_time_of(events[-1]),
            usage=usage,
        )
        return AgentRunResult(record, steps, None, messages, usage)

    def _input(self, messages: list[AgentMessage]) -> Any:
        if not (marks := self.log.of_type(INPUT)):
            return next((message.content for message in messages if message.role == "user"), None)
        said = next(each for each in self.log.of_type("message.added") if each.seq > marks[-1].seq)
        return json.loads(said.data["content"]) if marks[-1].data["is_json"] else said.data["content"]

    def _messages(self, before: int | None, waiting: set[Any]) -> list[AgentMessage]:
        messages = []
        for turn in self.log.turns:
            if isinstance(turn, LoggedMessage):
                messages.append(AgentMessage(turn.role, as_text(turn.content)))
            elif is_review(turn):
                if self.reviews.get(turn.step, {}).get("decision") in ("supply", "reject"):
                    messages.append(AgentMessage("user", as_text(turn.calls[0].answer.content)))
            elif turn.step != before:
                calls = [AgentToolCall(call.id, call.name, call.arguments) for call in turn.calls]
                messages.append(AgentMessage("assistant", turn.content or "", calls))
                for call in turn.calls:
                    if (key := (turn.step, call.id)) not in waiting:
                        answer = Answer(self._outputs[key]) if key in self._outputs else call.answer
                        told = as_text({"error": answer.content} if answer.is_error else answer.content)
                        messages.append(AgentMessage("tool", told, [], call.id, call.name, answer.is_error))
        return messages

    def pause(self, waiting: Sequence[Next]) -> AgentHumanPause:
        """Two kinds are ours: `receipt`, a write of unknown outcome, and `child`, a sub-agent that waits."""
        calls = {(reply.step, call.id): call for reply in self.log.replies for call in reply.calls}
        asked = {(event.step, event.tool_call_id): event for event in self.log.of_type("approval.requested")}
        at, pending = _time_of(self.log.events[-1]), []
        for due in waiting:
            key = due.step, due.tool_call_id or ""
            call = calls[key]
            if call.name == QUESTION.name:
                question = call.arguments["question"]
                return AgentHumanPause(question["reason"], question["payload"], at)
            reason = asked[key].data.get("reason") if key in asked else None
            kind = {"await_decision": _KINDS.get(reason or "", "approval"), "query_receipt": "receipt"}
            changed = self.log.changed_arguments(call.id, due.step)
            named = AgentToolCall(call.id, call.name, call.arguments if changed is None else changed)
            pending.append(AgentPendingToolCall(named, kind.get(due.action, "child"), reason))
        kinds = [each.kind for each in pending]
        first = "tool_approval" if "approval" in kinds else kinds[0]
        return AgentHumanPause(
            "Pending tool calls require input", {"tool_calls": pending}, at, first, pending
        )


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _time_of(event: Event) -> str:
    return event.recorded_at.isoformat().replace("+00:00", "Z")


def _step_of(index: int, response: AgentModelResponse) -> AgentStepRecord:
    same = ("request_id", "native_response_id", "provider", "model", "usage", "response_meta", "warnings")
    fields = {name: getattr(response, name) for name in (*same, "finish_reason")}
    return AgentStepRecord(index, "checkpointed", response.message.tool_calls, model_attempts=1, **fields)


def _add(usage: AgentUsageSummary, event: Event, response: AgentModelResponse) -> None:
    given, (read, written) = response.usage or {}, event.facts.get("usage", (0, 0))
    usage.input_tokens += read
    usage.output_tokens += written
    usage.total_tokens += given.get("total_tokens") or read + written
    usage.cached_tokens += next((given[name] for name in _CACHED_TOKENS if given.get(name)), 0)
    usage.cost += response.cost or given.get("cost") or 0
