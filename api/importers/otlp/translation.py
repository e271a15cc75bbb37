"""From a trace's new spans to the events that its run lacks."""

from typing import Any

from firstcause.api.importers.otlp import conventions
from firstcause.api.importers.otlp.calls import add_call, add_decisions, add_pause
from firstcause.api.importers.otlp.draft import Draft
from firstcause.api.importers.otlp.failures import class_of, error_of, is_cancellation, repeats, summary_of
from firstcause.api.importers.otlp.losses import DROPPED, losses_of
from firstcause.api.importers.otlp.notes import NOTE, Note, NotedError
from firstcause.api.importers.otlp.spans import Span
from firstcause.api.importers.otlp.turns import add_messages_early, add_turn, is_final_answer, is_reported
from firstcause.api.importers.otlp.values import as_name, decoded
from firstcause.projections.drafts import present
from firstcause.projections.secrets.echoes import error_without_possible_secrets


class Translation(Draft):
    def run(self) -> list[dict[str, Any]]:
        if self.known.turn is None and self.turns:
            # A resumed agent runs its approved call first, and only then shows what it was asked.
            add_messages_early(self, self.turns[0])
        ended_before = self.known.ending
        for span in self.batch.in_order:
            self._take(span)
        roots = [span for span, _ in self.taken.values() if self._is_root(span)]
        if self.batch.is_whole and not roots and ended_before is None:
            roots = self._outermost()
        for root in roots:
            self.known.ending = self.taken[root.id][1]
            self.known.ending.ends_run = True
        # Only now is each note final.
        self.events = [self._ready(event) for event in self.events]
        if roots:
            self._end(roots[-1])
        elif ended_before:
            self._explain_end(ended_before)
        return self.events

    @staticmethod
    def _ready(event: dict[str, Any]) -> dict[str, Any]:
        note = event["data"]
        return event | {"data": note.model_dump(exclude_defaults=True)} if event["type"] == NOTE else event

    def _take(self, span: Span) -> None:
        role, error = self.batch.roles[span.id], self._error_of(span)
        cause = self._repeated_by(span, error) if error is not None else None
        if role == "plain" and not (cause or self._is_root(span)):
            return
        note = Note(
            span_id=span.id,
            parent_id=span.parent_id,
            name=as_name(span.name) or "",
            role=role,
            start_ns=span.start,
            end_ns=span.end,
            attributes=conventions.other_attributes_of(span),
            events=conventions.other_events_of(span),
            documents=conventions.documents_of(span),
        )
        if error is not None:
            note.error = NotedError(event_id=cause.event_id if cause else None, signal=summary_of(error))
        pauses = conventions.pauses_of(span)
        if role == "tool" and not pauses and class_of(error or {}) == "GraphInterrupt":
            pauses = [(conventions.call_of(span), "was interrupted for a person's answer")]
        if pauses:
            note.error = None
        elif role == "model" and not is_reported(self, span):
            add_turn(self, span, note, None if cause else error)
        elif role == "tool":
            add_call(self, span, note, error)
        elif role == "agent":
            note.output = decoded(conventions.result_of(span))
        if role != "tool":
            add_decisions(self, span, note)
        for call, reason in pauses:
            add_pause(self, span, note, call, reason)
        self.known.add(note)
        self.taken[span.id] = span, note
        step = note.turn.step if note.turn else note.calls[-1].step if note.calls else None
        if losses := losses_of(span):
            self.emit(span, "dropped", DROPPED, span.end, losses, step=step)
        self.emit(span, "span", NOTE, span.end, note, step=step)

    def _error_of(self, span: Span) -> dict[str, Any] | None:
        """An agent's span that has overtaken those within it may quote arguments that are yet to come."""
        error = error_of(span)
        if (
            error
            and self.batch.roles[span.id] == "agent"
            and not (self.batch.is_whole or self._holds_any(span))
        ):
            error = error_without_possible_secrets("run.failed", {"error": error})["error"]
        return error

    def _holds_any(self, span: Span) -> bool:
        """A plain span between the two leaves no note, so the times must tell."""
        return bool(self.known.children[span.id]) or any(_lies_in(span, note) for note in self._work())

    def _work(self) -> list[Note]:
        return [note for note in self.known.notes.values() if note.role in ("model", "tool")]

    def _repeated_by(self, span: Span, error: dict[str, Any]) -> NotedError | None:
        """The error beneath this span that it only passes on."""
        beneath = [child.error for child in self.known.children[span.id] if child.error]
        if span.parent_id is None and self.known.failure and (beneath or error.get("message")):
            beneath.insert(0, self.known.failure)
        return next((inner for inner in reversed(beneath) if repeats(error, inner.signal)), None)

    def _is_root(self, span: Span) -> bool:
        """The top of the trace, or of the part of it that an agent's own process sends."""
        if span.parent_id is None:
            return True
        if not span.parent_is_remote or span.parent_id in self.batch.by_id:
            return False
        if agent := self.known.agent:
            return _lies_in(span, agent)
        # A gateway's span holds one request of many, which only a whole trace can show.
        return self.batch.is_whole and self.batch.is_around_all_work(span)

    def _outermost(self) -> list[Span]:
        """What ends a trace whose root was not kept: an agent's span around all the work, or an answer."""
        agent, work = self.known.agent, self._work()
        holds_all = agent and all(agent.start_ns <= note.start_ns <= agent.end_ns for note in work)
        if agent and holds_all and agent.span_id in self.taken:
            return [self.taken[agent.span_id][0]]
        last = max(work, key=lambda note: note.end_ns, default=None)
        if (
            not (last and last.span_id in self.taken and last.turn)
            or last.turn.failed
            or last.turn.made_calls
        ):
            return []
        span = self.taken[last.span_id][0]
        return [span] if is_final_answer(span) else []

    def _end(self, root: Span) -> None:
        if self.known.paused:
            return
        note, agent = self.taken[root.id][1], self.known.agent
        # A server's span may succeed in answering that its agent failed.
        if note.error is None and note.role == "plain" and agent:
            note = agent
        if note.error is None or (note.role == "tool" and not root.error_status):
            output = note.output if note.output is not None else decoded(conventions.result_of(root))
            # What a model's span returned is the provider's whole reply. The intake puts its words here.
            output = None if note.turn else output
            self.emit(root, "end", "run.completed", root.end, present(output=output))
            return
        error = self._error_of(self.taken[note.span_id][0]) if note.span_id in self.taken else None
        error = error or dict(note.error.signal)
        if is_cancellation(error):
            self.emit(root, "end", "run.cancelled", root.end, {"reason": "cancelled"})
        else:
            self.emit(root, "end", "run.failed", root.end, {"error": error}, caused_by=note.error.event_id)

    def _explain_end(self, ending: Note) -> None:
        """The run failed before the span came that says why. Its end is stated again, with that cause."""
        if ending.error is None or ending.error.event_id or is_cancellation(ending.error.signal):
            return
        for span, note in reversed(self.taken.values()):
            if note.error and note.error.event_id and repeats(ending.error.signal, note.error.signal):
                data = {"error": ending.error.signal}
                self.emit(span, "end", "run.failed", ending.end_ns, data, caused_by=note.error.event_id)
                return


def _lies_in(span: Span, note: Note) -> bool:
    return span.start <= note.start_ns <= note.end_ns <= span.end
