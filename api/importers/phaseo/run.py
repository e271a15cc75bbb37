"""The events of one Phaseo run, from each state in which it was saved."""

from datetime import datetime
from typing import Any

from firstcause.api.importers.format import EffectOf, Unreadable, run_id_of
from firstcause.api.importers.phaseo.shapes import Message, Pause, Result, RowError, Step
from firstcause.api.importers.results import REJECTED, outcome_of
from firstcause.api.importers.snapshots import Snapshot
from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused
from firstcause.projections.drafts import present

_DEFAULT_REJECTION = "Tool call rejected"
_CANCELLATIONS = ("Agent stream cancelled", "context canceled")


class PhaseoRun(Snapshot):
    def __init__(self, run_id: str, effect_of: EffectOf, agent: str | None) -> None:
        super().__init__(run_id, effect_of, agent, {"source": "phaseo"})
        self.messages: list[Message] = []
        self.pending: dict[str, str | None] = {}  # each waiting call's kind
        self.rows: set[datetime | None] = {None}
        self.last_pause = 0

    def take(self, result: Result, started: datetime | None) -> None:
        run, count = result.run, len(self.messages)
        messages = run.messages or result.messages
        if any(message.role == "tool" and not message.tool_call_id for message in messages):
            raise Unreadable("a tool's result names no call")
        shared = next(
            (n for n, pair in enumerate(zip(self.messages, messages, strict=False)) if pair[0] != pair[1]),
            None,
        )
        is_another_go = started not in self.rows and count >= len(messages) > self.last_pause > 0
        self.rows.add(started)
        if shared is not None or is_another_go:
            self._branch(messages[self.last_pause if is_another_go else shared :], started)
            return
        if len(messages) < count:
            return
        self.began = self.began or run.created_at
        steps = [step for step in result.steps if step.status != "failed"]
        for position, message in enumerate(messages[count:], count):
            self._message(position, message, steps, started or run.created_at)
        self.messages = messages
        self._end(max(len(messages) - 1, 0), result)

    def _branch(self, messages: list[Message], at: datetime | None) -> None:
        """Phaseo lets two workers continue one pause, and then both run its calls."""
        data = {"messages": [message.model_dump(exclude_defaults=True) for message in messages]}
        self.add(run_id_of("branch", [str(at), data]), "x.continued_again", data, at)

    def _message(self, position: int, message: Message, steps: list[Step], at: datetime | None) -> None:
        if message.role == "assistant":
            self.step += 1
            self._turn(position, message, steps[self.step] if self.step < len(steps) else Step(), at)
        elif message.role == "tool":
            self._result(position, message, at)
        else:
            data = {"role": "user" if message.role == "user" else "system", "content": message.content}
            self.add(f"{position}.main", "message.added", data, at)

    def _turn(self, position: int, message: Message, step: Step, at: datetime | None) -> None:
        calls = [
            {"id": call.id, "name": call.name or "unknown", "arguments": call.input}
            for call in message.tool_calls
        ]
        self.ask(calls)
        params = {"attempts": step.model_attempts} if step.model_attempts > 1 else None
        request = present(provider=step.provider, model=step.model, params=params)
        response = present(
            content=message.content or None,
            tool_calls=calls or None,
            finish_reason=step.finish_reason,
            usage=step.usage,
        )
        where = {"step": self.step, "request_id": step.request_id}
        self.add(f"{position}.request", "model.requested", request, at, **where)
        self.add(f"{position}.main", "model.responded", response, at, **where)

    def _result(self, position: int, message: Message, at: datetime | None) -> None:
        where = self.answer(message.tool_call_id)
        waited_for = self.pending.pop(where["tool_call_id"], None)
        kind, data = outcome_of(message.content)
        # The record cannot tell a rejection with its own reason from an approved call that failed.
        decision = (
            None
            if message.is_error or not waited_for
            else "approve"
            if waited_for == "approval"
            else "supply"
        )
        if message.is_error:
            said = _error_in(message.content)
            decision = "reject" if said == _DEFAULT_REJECTION else None
            error = REJECTED if decision else {"message": said}
            kind, data = "tool.failed", {"error": error, "seen": message.content}
        if decision:
            self.add(f"{position}.decision", "x.decision", {"decision": decision}, at, **where)
        if decision in (None, "approve"):
            self.add(f"{position}.start", "tool.started", None, at, **where)
        self.add(f"{position}.main", kind, data, at, **where)

    def _end(self, position: int, result: Result) -> None:
        run = result.run
        if run.status == "waiting_for_human":
            self._pause(position, run.pause or Pause())
        elif run.status in ("completed", "stopped"):
            data = present(output=run.result, stop_reason=run.stop_reason or run.status)
            self.add(f"{position}.end", "run.completed", data, run.updated_at)
        elif run.status == "cancelled":
            self.add(f"{position}.cancelled", "run.cancelled", {"reason": "user"}, run.updated_at)
        elif run.status == "failed":
            cause = None
            if result.steps and result.steps[-1].status == "failed":
                cause, error = f"{position}.model_error", present(message=result.steps[-1].error)
                self.add(cause, "model.failed", {"error": error}, run.updated_at, step=self.step + 1)
            self.add(
                f"{position}.failed", "run.failed", _failure(run.error or ""), run.updated_at, caused_by=cause
            )

    def _pause(self, position: int, pause: Pause) -> None:
        self.last_pause = position + 1
        waiting = {pending.call.id: pending.reason for pending in pause.pending_tool_calls}
        self.pending = {pending.call.id: pending.kind for pending in pause.pending_tool_calls}
        # A review of the model's answer holds up all of that answer's calls.
        waiting = waiting or dict.fromkeys(self.unanswered, pause.reason)
        for n, (call_id, reason) in enumerate(waiting.items()):
            where = {"step": self.steps_by_call.get(call_id), "tool_call_id": call_id}
            self.add(
                f"{position}.pause.{n}",
                "approval.requested",
                present(reason=reason),
                pause.requested_at,
                **where,
            )
        if not waiting:
            self.add(
                f"{position}.review", "x.review_requested", present(reason=pause.reason), pause.requested_at
            )

    def fail(self, error: RowError, at: datetime | None) -> None:
        event_id = run_id_of("failed", [str(at), error.message])
        if error.message in _CANCELLATIONS:
            self.add(event_id, "run.cancelled", {"reason": "user"}, at)
            return
        data = _failure(error.message)
        wait = error.retry_after_seconds
        headers = None if wait is None else {"retry-after": f"{wait:g}"}
        data["error"] |= present(
            http_status=error.status_code or None, code=error.code or None, headers=headers
        )
        self.add(event_id, "run.failed", data, at, request_id=error.request_id)


def _failure(message: str) -> dict[str, Any]:
    ran_out = message.lower().startswith(("max steps exceeded", "agent exceeded max_steps"))
    return present(error=present(message=message or None), stop_reason="max_steps" if ran_out else None)


def _error_in(content: Any) -> str:
    """Both SDKs tell the model of an error as `{"error": text}`."""
    try:
        match codec.parse(content) if isinstance(content, str) else content:
            case {"error": str(message)}:
                return message
    except (ValueError, Refused):
        pass
    return str(content)
