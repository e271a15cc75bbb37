"""Model turns: recorded one event at a time for a framework, or asked for as the policy allows."""

import contextvars
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from firstcause.eventstore.errors import Refused
from firstcause.eventstore.signals import Classification
from firstcause.eventstore.stored import Event
from firstcause.projections.drafts import Sent, plain
from firstcause.projections.providers import stream_in
from firstcause.projections.providers.finishes import ENDED_EARLY
from firstcause.projections.providers.parts import text_of
from firstcause.projections.transcripts import check_transcript
from firstcause.recorder.calls import seconds_until
from firstcause.recorder.failures import Error, failed_event, record_failure
from firstcause.recorder.held_run import HeldRun
from firstcause.recorder.outcomes import Failed, Paused, classification_in
from firstcause.recorder.receipts import settle
from firstcause.recorder.replies import ProviderError, Reply, is_whole, reply_of
from firstcause.recorder.requests import Requests
from firstcause.recorder.schemas import Mismatch, Schema, parsed
from firstcause.recorder.screening import ambiguity, screen
from firstcause.recorder.stand_in import StandIn
from firstcause.recorder.steps import Consume, Ended, Invoke, Plan
from firstcause.recorder.streams import Gathered
from firstcause.recorder.tool_calls import not_run
from firstcause.recorder.unread_bodies import LastBody, UnreadBody


def model_requested(
    held: HeldRun,
    provider: str | None = None,
    model: str | None = None,
    *,
    params: dict[str, Any] | None = None,
    context: Any = None,
    step: int | None = None,
    preceded_by: Sequence[Sent] = (),
) -> Plan[int]:
    """Records a model request if the rules allow it, and returns its step. Settles unknown outcomes first.

    `preceded_by` has `x.*` events of your own. They share the request's commit, and outlast its refusal.
    """
    if (stand_in := held.stand_in) and not (stand_in.is_live or stand_in.has_adapter):
        stand_in.give_up("its code asks the model itself, so only a live model can answer it")
    request = plain(_request(provider, model, params, context, step))
    if facts := [plain(event) for event in preceded_by]:
        if not all(str(event.get("type")).startswith("x.") for event in facts):
            raise Refused("invalid_request", "preceded_by: the type of each event must begin with x.")
        if requested := (yield from held.record_with_intent(facts, request)):
            return requested.step or 0
        held.journal.record(*facts)
    return (yield from _requested(held, request))


def _request(
    provider: str | None, model: str | None, params: dict[str, Any] | None, context: Any, step: int | None
) -> dict[str, Any]:
    given = {"provider": provider, "model": model, "params": params, "context": context}
    return {
        "type": "model.requested",
        "step": step,
        "data": {name: each for name, each in given.items() if each},
    }


def _requested(held: HeldRun, event: dict[str, Any]) -> Plan[int]:
    event = plain(event)
    try:
        return ((yield from held.offer_intent(event)) or held.record_intent(event)[0]).step or 0
    except Refused as refusal:
        if refusal.code not in ("outcome_unknown", "decision_required"):
            raise
    if waiting := (yield from settle(held)):
        raise Paused(held.run_id, waiting)
    return held.record_intent(event)[0].step or 0


def model_responded(held: HeldRun, response: Any = None, /, **fields: Any) -> Reply:
    """Records an SDK's response or a `Reply`. Keywords set a `Reply`'s fields, or replace the response's.

    One that is neither complete nor to be continued is recorded as a failure, and raises `Failed`.
    """
    reply = replace(Reply() if response is None else reply_of(response), **fields)
    if failure := reply.failure:
        stored = _record_failed(held, reply.step, failure, reply.data, reply.request_id)
        raise Failed(held.run_id, stored[0].id, classification_in(stored[-1]), "model_failed")
    return record_response(held, reply, _ambiguities(reply))


def model_failed(
    held: HeldRun,
    error: Error,
    *,
    partial: Any = None,
    request_id: str | None = None,
    step: int | None = None,
) -> Classification:
    """Records a request that failed or was cancelled, with what had arrived of its answer."""
    return classification_in(_record_failed(held, step, error, partial, request_id)[-1])


def _record_failed(
    held: HeldRun, step: int | None, error: Error, partial: Any, request_id: Any
) -> list[Event]:
    request_id = request_id or getattr(error, "request_id", None)
    event = {"type": "model.failed", "step": step, "request_id": _as_name(request_id)}
    return record_failure(held, event | {"data": {"partial": partial} if partial else {}}, error)


def record_response(held: HeldRun, reply: Reply, with_it: list[dict[str, Any]]) -> Reply:
    return replace(reply, step=held.record(response_event(reply), *with_it)[0].step)


def response_event(reply: Reply) -> dict[str, Any]:
    request_id = _as_name(reply.request_id)
    return {"type": "model.responded", "step": reply.step, "request_id": request_id, "data": reply.data}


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
    """Asks the model for one reply.

    It calls `create(**transcript, tools=..., **params)`, retries, and records it all.

    `format` and `provider` follow from an SDK's own method. A final answer that fails `output`, a type or a
    JSON Schema, is asked for again with the wrong fields named. `on_text` gets a stream's text as it comes.
    """
    asking = Asking(
        held,
        create,
        format=format,
        provider=provider,
        output=output,
        last_steps=last_steps,
        on_text=on_text,
        **params,
    )
    with held.ending_on_a_stop():
        reply = yield from asking.reply()
        return record_response(held, reply, screened(held, reply))


class Asking:
    """How one caller asks the model, worked out once for any number of steps."""

    def __init__(
        self,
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
    ) -> None:
        self._requests = Requests(create, format, provider, params)
        self.format = self._requests.format
        check_transcript(self.format, last_steps)
        self._schema = None if output is None else Schema(output)
        self._held, self._create = held, create
        self.last_steps, self._on_text = last_steps, on_text

    def request(self, after_a_result: bool = False) -> dict[str, Any]:
        requests, context = self._requests, self._context(after_a_result)
        return _request(requests.vendor, requests.model, requests.recorded, context, None)

    def _context(self, after_a_result: bool) -> dict[str, Any]:
        """What the model sees, if not the whole history."""
        with self._held.journal.replica() as replica:
            state = replica.state
            context: dict[str, Any] = {"compacted_seq": state.compacted_seq} if state.from_step else {}
            if self.last_steps is None:
                return context
            steps = min(self.last_steps, state.step_to_request - state.from_step)
            kept = replica.response_seqs[-steps:] if steps else []
            ranges = [[kept[0], state.seq + after_a_result]] if kept else []
        rest = "the system messages and the user's request"
        return context | {"last_steps": self.last_steps, "ranges": ranges, "rest": rest}

    def reply(self, step: int | None = None, shorten: Callable[[], Plan[bool]] | None = None) -> Plan[Reply]:
        """A reply that can be acted on, and is not stored yet. A `step` has had its request stored.

        `shorten` is tried on a history that is too long, and says whether it is now shorter.
        """
        held = self._held
        if step is None:
            yield from self._wait_for_turn()
        while True:
            if step is None:
                step = yield from _requested(held, self.request())
            with held.journal.replica() as replica:
                history = replica.transcript.fields(self.format, self.last_steps, self._requests.dialect)
            keywords = self._requests.keywords(history, held.tools.values(), held.tool_schemas)
            sent = partial(self._create, **keywords)
            if held.stand_in:
                sent = self._in_a_replay(held.stand_in, sent)
            reply, ended = yield from _receive(held, sent, self._on_text, self._requests.read_reply)
            reply.step = step
            if ended.given_up and held.is_suspended:  # nothing went wrong, and the next worker asks again
                held.check()
            error = self._error_in(reply, ended)
            if error is None:
                return reply
            stored = _record_failed(held, step, error, reply.data, reply.request_id)
            ended.raise_interruption()
            held.refresh()
            verdict = classification_in(stored[-1])
            step = None
            if shorten and verdict.category == "context_length" and (yield from shorten()):
                continue
            if verdict.action not in ("retry_read", "regenerate_with_schema"):
                failed = Failed(held.run_id, stored[0].id, verdict, "model_failed")
                if verdict.action != "reduce_context":  # what to leave out is the caller's to say
                    held.close(failed_event(held, failed, None))
                raise failed
            yield from held.sleep(verdict.wait_s or 0)

    def _in_a_replay(self, stand_in: StandIn, request: partial[Any]) -> partial[Any]:
        if recorded := stand_in.reply(self.format, self.last_steps):
            is_heard = self._on_text and recorded.content and not recorded.error
            return partial(iter, [text_of(recorded.content), recorded] if is_heard else [recorded])
        if self._requests.has_remote_tools:
            stand_in.give_up("the provider would run the tools of an MCP server")
        return request

    def output_of(self, answer: Any) -> Any:
        """A final answer as the `output` schema reads it. Raises `Mismatch`."""
        if self._schema is None:
            return answer
        return self._schema.check(parsed(answer) if isinstance(answer, str) else answer)

    def _error_in(self, reply: Reply, ended: Ended) -> Error | None:
        if ended.error is not None:
            return ended.error
        if ended.given_up:
            return {"code": "cancelled"}
        if not ended.value:
            return ENDED_EARLY
        if failure := reply.failure:
            return failure
        if self._schema and not (reply.tool_calls or reply.is_to_be_continued):
            try:
                reply.output = self.output_of(reply.content)
            except Mismatch as mismatch:
                return mismatch.signal("output")
        return None

    def _wait_for_turn(self) -> Plan[None]:
        held = self._held
        held.check()
        with held.journal.replica():
            due = held.journal.due()
        # A receipt may show that a write is still to be made.
        if any(each.action == "query_receipt" for each in due):
            if waiting := (yield from settle(held)):
                raise Paused(held.run_id, waiting)
            due = held.journal.due()
        for each in due:
            if each.tool_call_id and each.action in ("run_tool", "retry_write"):
                raise not_run(each)
            if each.tool_call_id is None and each.not_before:
                yield from held.sleep(seconds_until(held, each.not_before))


def _receive(
    held: HeldRun,
    request: Callable[[], Any],
    on_text: Callable[[str], Any] | None,
    read: Callable[[Any], Reply],
) -> Plan[tuple[Reply, Ended]]:
    """What arrived, and how it ended. A stream that merely stopped ends with the value False."""
    context = contextvars.copy_context()
    last_body = LastBody(context)
    ended = yield Invoke(request, context, held.stopping)
    if isinstance(ended.error, AttributeError) and isinstance(ended.error.obj, UnreadBody):
        return read(ended.error.obj), Ended(True)  # the function took it for a response
    if ended.error is not None or ended.given_up:
        return Reply(), ended
    gathered = Gathered()
    response, gathered.request_id = stream_in(ended.value) or (ended.value, None)
    try:
        if is_whole(response) or response is None:
            return read(last_body.behind(response)), Ended(True)

        def each(chunk: Any) -> Any:
            text = gathered.add(chunk)
            return on_text(text) if text and on_text else None

        ended = yield Consume(response, gathered.opened, each, held.stopping, ended.was_awaited)
        return gathered.reply(), replace(ended, value=gathered.is_complete)
    except ProviderError as error:
        return gathered.reply(), Ended(error=error)


def screened(held: HeldRun, reply: Reply) -> list[dict[str, Any]]:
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
