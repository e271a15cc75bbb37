"""The events of tool calls, and which call of which step a span is about."""

from collections import defaultdict, deque
from typing import Any

from firstcause.api.importers.otlp import conventions
from firstcause.api.importers.otlp.draft import Draft
from firstcause.api.importers.otlp.failures import summary_of
from firstcause.api.importers.otlp.messages import Call, Message, results_of
from firstcause.api.importers.otlp.notes import Note, NotedCall, NotedError
from firstcause.api.importers.otlp.spans import Span
from firstcause.api.importers.otlp.values import digest
from firstcause.api.importers.results import REJECTED, outcome_of
from firstcause.projections.drafts import present


def add_call(draft: Draft, span: Span, note: Note, error: dict[str, Any] | None) -> None:
    asked = conventions.call_of(span)
    for child in draft.known.children[span.id]:
        if child.role == "tool" and any(call.name == asked.name for call in child.calls):
            return  # a framework and the client beneath it both report the call
    call, naming = _find(draft, span, asked)
    where = {"step": call.step, "tool_call_id": call.id}
    result = conventions.result_of(span)
    kind, data = outcome_of(result)
    if error is not None:
        kind, data = "tool.failed", present(error=data.get("error", {}) | error, seen=result)
    draft.note_call(note, call, "ran")
    add_decisions(draft, span, note)
    if call.state == "answered" and kind == "tool.succeeded":
        return
    draft.emit(span, "start", "tool.started", span.start, naming, **where)
    if kind == "tool.succeeded":
        draft.emit(span, "result", kind, span.end, data, **where)
        return
    note.error = note.error or NotedError(signal=summary_of(data["error"]))
    cause = note.error.event_id
    note.error.event_id = draft.emit(span, "error", kind, span.end, data, caused_by=cause, **where)


def add_decisions(draft: Draft, span: Span, note: Note) -> None:
    for n, (call_id, time, data) in enumerate(conventions.decisions_of(span)):
        call = draft.known.calls.get(call_id)
        where = {"step": call.step if call else None, "tool_call_id": call_id}
        draft.emit(span, f"decision.{n}", "x.decision", time, data, **where)
        if call and call.state in ("asked", "paused") and data["decision"] == "reject":
            draft.emit(span, f"rejection.{n}", "tool.failed", time, {"error": REJECTED}, **where)
            draft.note_call(note, call, "answered")


def add_pause(draft: Draft, span: Span, note: Note, asked: Call, reason: str) -> None:
    call, naming = _find(draft, span, asked)
    if call.state == "asked":
        data = {"reason": f"{call.name} {reason}", **naming}
        where = {"step": call.step, "tool_call_id": call.id}
        draft.emit(span, f"pause.{len(note.calls)}", "approval.requested", span.end, data, **where)
        draft.note_call(note, call, "paused")


def answer_calls(draft: Draft, span: Span, note: Note, history: list[Message]) -> None:
    """Where tools are not traced, the next request is the only witness of their results."""
    results = results_of(span, history)
    for (n, message), call_id in zip(results.items(), _answered_by(draft, [*results.values()]), strict=True):
        call = draft.known.calls.get(call_id or "")
        if call and call.state in ("asked", "paused") and call.id not in draft.rejected:
            kind, data = outcome_of(message.content, is_flagged=message.has_failed)
            draft.emit(span, f"message.{n}", kind, span.start, data, step=call.step, tool_call_id=call.id)
            draft.note_call(note, call, "answered")


def _answered_by(draft: Draft, results: list[Message]) -> list[str | None]:
    """The id of each result's call. Gemini's have none, and answer a tool's calls in their order."""
    if all(result.answers in draft.known.calls for result in results):
        return [result.answers for result in results]
    waiting: defaultdict[str | None, deque[str]] = defaultdict(deque)
    for call in draft.known.last_calls:
        waiting[call.name].append(call.id)
    ids = []
    for result in results:
        # An instrumentation makes up "refund_2" from a part's place, which differs for a call and its result.
        name, _, place = (result.answers or "").rpartition("_")
        tool = result.tool if result.answers is None else name if place.isdecimal() else None
        ids.append(waiting[tool].popleft() if waiting[tool] else result.answers)
    return ids


def ask(draft: Draft, note: Note, step: int, call: Call, call_id: str) -> dict[str, Any]:
    early = draft.known.calls.get(call_id)
    state = early.state if early and early.step == step else "asked"
    noted = NotedCall(step=step, id=call_id, name=call.name, arguments=digest(call.arguments), state=state)
    draft.note_call(note, noted, state)
    return {"id": call_id, "name": call.name, "arguments": call.arguments}


def _find(draft: Draft, span: Span, call: Call) -> tuple[NotedCall, dict[str, Any]]:
    """The call that is meant, and the data that names it if no response has."""
    known, last, arguments = draft.known, draft.known.turn, digest(call.arguments)
    found = known.calls.get(call.id or "")
    if call.id is None and (unrun := known.unrun[call.name]):
        same = (other for other in unrun.values() if other.arguments == arguments)
        found = next(same, None) or next(reversed(unrun.values()))
    # An id that ran in an earlier step has been used again.
    if found and (found.state != "ran" or found.step == known.step):
        return found, {}
    # A response that made other calls did not make this one: its own response is still to come.
    is_ahead = known.step < 0 or (last is not None and last.step == known.step and last.made_calls)
    step = known.step + 1 if is_ahead else known.step
    new = NotedCall(
        step=step,
        id=call.id or span.id,
        name=call.name,
        arguments=arguments,
        state="asked",
        unnamed_since=span.start,
    )
    return new, present(name=call.name, arguments=call.arguments)
