"""Model turns: recorded one event at a time for a framework, or asked for as the policy allows."""

import contextvars
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from firstcause.api.recorder.calls import seconds_until
from firstcause.api.recorder.failures import Error, failed_event, tell_failure
from firstcause.api.recorder.finishes import ENDED_EARLY
from firstcause.api.recorder.hold import HeldRun
from firstcause.api.recorder.loop import not_run
from firstcause.api.recorder.outcomes import Failed, Paused, classification_in
from firstcause.api.recorder.receipts import settle
from firstcause.api.recorder.replies import ProviderError, Reply, is_whole, reply_of
from firstcause.api.recorder.schemas import Mismatch, Schema, parsed
from firstcause.api.recorder.screening import ambiguity, screen
from firstcause.api.recorder.steps import Consume, Ended, Invoke, Plan, wait
from firstcause.api.recorder.streams import Gathered
from firstcause.api.recorder.tools import tool_schemas
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.signals import Classification
from firstcause.eventstore.stored import Event
from firstcause.projections.transcripts import FORMATS

_HISTORY = ("messages", "input", "contents")
_NOT_RECORDED = ("model", "extra_headers", "extra_query", "timeout")
_SDKS = {"openai.resources.responses": "openai-responses", "openai.": "openai", "anthropic.": "anthropic"}


def model_requested(
    held: HeldRun,
    provider: str | None = None,
    model: str | None = None,
    *,
    params: dict[str, Any] | None = None,
    context: Any = None,
    step: int | None = None,
) -> Plan[int]:
    """Asks leave for a model request, and returns its step. Writes of unknown outcome are settled first."""
    given = {"provider": provider, "model": model, "params": params, "context": context}
    event = {
        "type": "model.requested",
        "step": step,
        "data": {k: value for k, value in given.items() if value},
    }
    try:
        return held.intend(event)[0].step or 0
    except Refused as refusal:
        if refusal.code not in ("outcome_unknown", "decision_required"):
            raise
    if waiting := (yield from settle(held)):
        raise Paused(held.run_id, waiting)
    return held.intend(event)[0].step or 0


def model_responded(held: HeldRun, response: Any = None, /, **fields: Any) -> Reply:
    """Records an SDK's response or a `Reply`. Keywords set a `Reply`'s fields, or replace the response's.

    One that is neither complete nor to be continued is recorded as a failure, and raises `Failed`.
    """
    reply = replace(Reply() if response is None else reply_of(response), **fields)
    if failure := reply.failure:
        stored = _tell_failed(held, reply.step, failure, reply.data, reply.request_id)
        raise Failed(held.run_id, stored[0].id, classification_in(stored[-1]), "model_failed")
    return _tell_responded(held, reply, _ambiguities(reply))


def model_failed(
    held: HeldRun,
    error: Error,
    *,
    partial: Any = None,
    request_id: str | None = None,
    step: int | None = None,
) -> Classification:
    """Records a request that failed or was cancelled, with what had arrived of its answer."""
    return classification_in(_tell_failed(held, step, error, partial, request_id)[-1])


def _tell_failed(held: HeldRun, step: int | None, error: Error, partial: Any, request_id: Any) -> list[Event]:
    request_id = request_id or getattr(error, "request_id", None)
    event = {"type": "model.failed", "step": step, "request_id": _as_name(request_id)}
    return tell_failure(held, event | {"data": {"partial": partial} if partial else {}}, error)


def _tell_responded(held: HeldRun, reply: Reply, with_it: list[dict[str, Any]]) -> Reply:
    event = {"type": "model.responded", "step": reply.step, "request_id": _as_name(reply.request_id)}
    stored = held.tell(event | {"data": reply.data}, *with_it)[0]
    return replace(reply, step=stored.step)


def _as_name(request_id: Any) -> str | None:
    return request_id[:256] or None if isinstance(request_id, str) else None


def ask(
    held: HeldRun,
    create: Callable[..., Any],
    /,
    *,
    format: str | None = None,
    provider: str | None = None,
    output: Any = None,
    last_steps: int | None = None,
    on_text: Callable[[str], Any] | None = None,
    **params: Any,
) -> Plan[Reply]:
    """One model turn. Calls `create(**transcript, tools=..., **params)`, retries, and records it all.

    `format` and `provider` follow from an SDK's own method. A final answer that fails `output`, a type or a
    JSON Schema, is asked for again with the wrong fields named. `on_text` gets a stream's text as it comes.
    """
    owner = type(getattr(getattr(create, "func", create), "__self__", None)).__module__
    sdk = next((kind for prefix, kind in _SDKS.items() if owner.startswith(prefix)), None)
    format = format or sdk or "openai"
    if format not in FORMATS or not params.keys().isdisjoint(_HISTORY):
        formats = ", ".join(FORMATS)
        raise Refused("invalid_request", f"ask sends the history from the log, as one of {formats}")
    recorded = {name: value for name, value in params.items() if name not in _NOT_RECORDED}
    if held.tools:
        params.setdefault("tools", tool_schemas(held.tools.values(), format))
    if sdk == "openai" and (params.get("stream") or getattr(create, "__name__", "") == "stream"):
        params.setdefault("stream_options", {"include_usage": True})
    provider = provider or (sdk and sdk.partition("-")[0])
    schema = None if output is None else Schema(output)

    with held.ending_on_a_stop():
        held.check()
        due = held.journal.state().next
        # A receipt may show that a write is still to be made.
        if any(each.action == "query_receipt" for each in due):
            if waiting := (yield from settle(held)):
                raise Paused(held.run_id, waiting)
            due = held.journal.state().next
        for each in due:
            if each.tool_call_id and each.action in ("run_tool", "retry_write"):
                raise not_run(each)
            if each.tool_call_id is None and each.not_before:
                yield from wait(seconds_until(held, each.not_before), held.must_stop)
        while True:
            context = None if last_steps is None else _context(held, last_steps)
            step = yield from model_requested(
                held, provider, params.get("model"), params=recorded, context=context
            )
            history = held.journal.ask(
                partial(held.store.transcript, held.run_id, format, last_steps=last_steps)
            )
            reply, ended = yield from _receive(held, partial(create, **history | params), on_text)
            reply.step = step
            error = _error_in(reply, ended, schema)
            if error is None:
                return _tell_responded(held, reply, _screened(held, reply))
            stored = _tell_failed(held, step, error, reply.data, reply.request_id)
            ended.raise_interruption()
            held.refresh()
            verdict = classification_in(stored[-1])
            if verdict.action not in ("retry_read", "regenerate_with_schema"):
                failed = Failed(held.run_id, stored[0].id, verdict, "model_failed")
                if verdict.action != "reduce_context":  # what to leave out is the caller's to say
                    held.close(failed_event(held, failed, None))
                raise failed
            yield from wait(verdict.wait_s or 0, held.must_stop)


def _context(held: HeldRun, last_steps: int) -> dict[str, Any]:
    """The model sees the steps that are kept, and before them only the system's and the user's request."""
    if type(last_steps) is not int or last_steps < 0:
        raise Refused("invalid_request", "last_steps is a whole number, 0 or more")
    kept = held.journal.events(type="model.responded", last=last_steps) if last_steps else []
    ranges = [[kept[0].seq, held.journal.state().seq]] if kept else []
    return {"last_steps": last_steps, "ranges": ranges, "rest": "the system messages and the user's request"}


def _receive(
    held: HeldRun, request: Callable[[], Any], on_text: Callable[[str], Any] | None
) -> Plan[tuple[Reply, Ended]]:
    """What arrived, and how it ended. A stream that merely stopped ends with the value False."""
    ended = yield Invoke(request, contextvars.copy_context(), held.must_stop)
    if ended.error is not None or ended.given_up:
        return Reply(), ended
    gathered = Gathered()
    try:
        if is_whole(ended.value) or ended.value is None:
            return reply_of(ended.value), Ended(True)

        def each(chunk: Any) -> Any:
            text = gathered.add(chunk)
            return on_text(text) if text and on_text else None

        ended = yield Consume(ended.value, gathered.opened, each, held.must_stop)
        return gathered.reply(), replace(ended, value=gathered.is_complete)
    except ProviderError as error:
        return Reply(gathered.text or None, request_id=gathered.request_id), Ended(error=error)


def _error_in(reply: Reply, ended: Ended, schema: Schema | None) -> Error | None:
    if ended.error is not None:
        return ended.error
    if ended.given_up:
        return {"code": "cancelled"}
    if not ended.value:
        return ENDED_EARLY
    if failure := reply.failure:
        return failure
    if schema and not (reply.tool_calls or reply.is_to_be_continued):
        try:
            reply.output = schema.check(
                parsed(reply.content) if isinstance(reply.content, str) else reply.content
            )
        except Mismatch as mismatch:
            return mismatch.signal("output")
    return None


def _screened(held: HeldRun, reply: Reply) -> list[dict[str, Any]]:
    """Stored with the response, so that no crash leaves a person to decide a call that can never run."""
    events = _ambiguities(reply)
    ambiguous = {event["tool_call_id"] for event in events}
    found = (
        screen(held, reply.step or 0, call["id"], call["name"], call.get("arguments"))
        for call in reply.tool_calls
        if call["id"] not in ambiguous
    )
    return events + [event for event in found if event]


def _ambiguities(reply: Reply) -> list[dict[str, Any]]:
    uses = Counter(call.get("id") for call in reply.tool_calls)
    return [ambiguity(reply.step, call_id) for call_id in uses.elements() if call_id and uses[call_id] > 1]
