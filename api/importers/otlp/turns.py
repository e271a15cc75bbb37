"""The events of a span that reports a request to a model."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from firstcause.api.importers.otlp import conventions
from firstcause.api.importers.otlp.calls import answer_calls, ask
from firstcause.api.importers.otlp.draft import Draft
from firstcause.api.importers.otlp.messages import Call, Message, answer_of, history_of, whole_answer_of
from firstcause.api.importers.otlp.notes import Note, Turn
from firstcause.api.importers.otlp.spans import Span
from firstcause.api.importers.otlp.values import digest
from firstcause.projections.drafts import present
from firstcause.projections.providers import finishes


def is_reported(draft: Draft, span: Span) -> bool:
    """Whether another span reports the same request to the model."""
    parent = draft.known.notes.get(span.parent_id or "")
    if span.id in draft.batch.wrappers or (parent and parent.turn):
        return True
    return any(child.role == "model" for child in draft.known.children[span.id])


def is_final_answer(span: Span) -> bool:
    """For a response without calls. A span without messages shows by its finish reason if it had any."""
    reason = conventions.response_of(span).get("finish_reason")
    is_told = bool(reason or answer_of(span))
    return is_told and finishes.is_complete(reason) and not finishes.promises_calls(reason)


def add_turn(draft: Draft, span: Span, note: Note, error: dict[str, Any] | None) -> None:
    history, answer = history_of(span), answer_of(span)
    answer_calls(draft, span, note, history)
    keys = _keys(history + [answer] if answer else history)
    note.messages, earlier = draft.opened.get(span.id) or _add_messages(draft, span, history, keys)
    answered = keys[len(history) :]
    answer = whole_answer_of(span, answer)
    calls = [call for call in answer.calls if _is_a_call(draft, call)] if answer and error is None else []
    asked = digest(keys[: len(history)] or span.parent_id)
    step = _step_for(draft, span, asked, calls)
    request_id = conventions.response_id_of(span)
    note.turn = Turn(step=step, history=asked, failed=error is not None, made_calls=bool(calls))
    request = conventions.request_of(span) | present(context={"earlier": earlier} if earlier else None)
    draft.emit(span, "request", "model.requested", span.start, request, step=step, request_id=request_id)
    response = conventions.response_of(span)
    if note.error and error is not None:
        failure = present(error=error | present(provider=request.get("provider")))
        partial = answer and answer.content
        # A reply that broke off is paid for like any other.
        failure |= present(partial=present(content=partial) | response if "usage" in response else partial)
        note.error.event_id = draft.emit(
            span, "error", "model.failed", span.end, failure, step=step, request_id=request_id
        )
        return
    if answer:
        note.messages += answered
        # A call that requests out of order have put in another step stands there, and not twice.
        calls = [c for c in calls if draft.known.step_of_early(c.id, span.start) in (None, step)]
        named = [ask(draft, note, step, c, c.id or f"{span.id}-{n}") for n, c in enumerate(calls)]
        response = present(
            content=answer.content,
            tool_calls=named or None,
            finish_reason=answer.finish_reason,
            raw=answer.raw or _raw_of(answer, calls),
        ) | response  # fmt: skip
    draft.emit(span, "response", "model.responded", span.end, response, step=step, request_id=request_id)


def _is_a_call(draft: Draft, call: Call) -> bool:
    """One that the provider ran itself waits for no answer, and is part of the reply unless it has a span."""
    return not call.is_hosted or call.id in draft.traced_calls or call.id in draft.known.calls


def _raw_of(answer: Message, calls: list[Call]) -> dict[str, Any] | None:
    hosted = [_as_data(call) for call in answer.calls if call.is_hosted and call not in calls]
    return present(reasoning=answer.reasoning, hosted_calls=hosted or None) or None


def _as_data(item: Call | Message) -> dict[str, Any]:
    return asdict(
        item, dict_factory=lambda fields: {k: v for k, v in fields if v not in (None, False, [], "")}
    )


def _step_for(draft: Draft, span: Span, asked: str, calls: list[Call]) -> int:
    known, last = draft.known, draft.known.turn
    if last and last.failed and last.history == asked and last.step == known.step:
        return last.step
    for call in calls:
        early = known.step_of_early(call.id, span.start)
        if early is not None and early not in known.answered_steps:
            return early
    return known.step + 1


def add_messages_early(draft: Draft, span: Span) -> None:
    """Before the span's turn, which then does not add them again."""
    history = history_of(span)
    draft.opened[span.id] = _add_messages(draft, span, history, _keys(history))


def _add_messages(
    draft: Draft, span: Span, history: list[Message], all_keys: list[str]
) -> tuple[list[str], list[Any]]:
    """Adds the messages that are new. Returns their keys, and the turns that no span here reports."""
    known = draft.known
    replies = [n for n, message in enumerate(history) if message.role == "assistant" and not message.calls]
    # A chat's first request holds its earlier turns, which were other runs.
    this_turn = replies[-1] + 1 if replies and known.turn is None else 0
    keys, earlier, follows_known_calls = [], [], False
    for n, (message, key) in enumerate(zip(history, all_keys, strict=False)):
        ids = [message.answers] + [call.id for call in message.calls]
        is_known = key in known.messages or any(call_id in known.calls for call_id in ids if call_id)
        if message.role == "assistant":
            follows_known_calls = is_known and bool(message.calls)
        if is_known or (message.role == "tool" and follows_known_calls):
            continue
        keys.append(key)
        if message.role == "system" or (message.role == "user" and n >= this_turn):
            if message.content is not None:
                data = {"role": message.role, "content": message.content}
                draft.emit(span, f"message.{n}", "message.added", span.start, data)
        else:
            earlier.append(_as_data(message))
    return keys, earlier


def _keys(messages: list[Message]) -> list[str]:
    """What tells each message from all others, in every request that repeats it."""
    counts: Counter[str] = Counter()
    keys = []
    for message in messages:
        said = digest(message.role, message.answers, [call.name for call in message.calls] or message.content)
        counts[said] += 1
        keys.append(digest(said, counts[said]))
    return keys
