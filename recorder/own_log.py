"""What a program adds to the log of the run that it holds, and reads from it."""

from collections.abc import Mapping
from typing import Any

from firstcause.eventstore import codec
from firstcause.eventstore.catalog import INTENTS
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.stored import Event
from firstcause.projections.drafts import Batch, each_of, message_event, plain, present
from firstcause.projections.providers.parts import text_of
from firstcause.projections.run.views import State
from firstcause.recorder.held_run import HeldRun
from firstcause.recorder.replies import Reply, is_whole, reply_of

_MESSAGES_LOOKED_AT = 20


def say(held: HeldRun, content: Any, *, role: str = "user", message_id: str | None = None) -> Event:
    """Adds a message, unless it is a retry of one in the log. It decides nothing."""
    repeats = False
    if role == "user" and message_id is None:
        said = held.journal.events(type="message.added", last=_MESSAGES_LOOKED_AT)
        newest = next((each for each in reversed(said) if each.data.get("role") == "user"), None)
        if newest and codec.canonical(newest.data.get("content")) == codec.canonical(
            codec.json_safe(content)
        ):
            if held.journal.state().next:
                return newest
            repeats = True
    return _own_copies(held.record(message_event(content, role, message_id, repeats=repeats)))[0]


def compact(held: HeldRun, summary: Any, *, keep_steps: int = 0) -> Event:
    """From now on the model is sent the summary in place of all but the newest steps.

    It also replaces any earlier summary. The log keeps everything. Given as a model's response, in place
    of its text, the summary counts in the run's usage and against its budget.
    """
    reply = reply_of(summary) if is_whole(summary) else Reply()
    if not (text := text_of(reply.content) if reply.content else "").strip():
        raise Refused("invalid_request", "a summary is text or a model's response, and is not blank")
    check_keep_steps(keep_steps)
    held.check()
    spent = present(usage=reply.usage, provider=reply.provider, model=reply.model)
    event = {"type": "history.compacted", "data": {"summary": text, "keep_steps": keep_steps, **spent}}
    return _own_copies(held.record(event))[0]


def check_keep_steps(keep_steps: int) -> None:
    if type(keep_steps) is not int or keep_steps < 0:
        raise Refused("invalid_request", "keep_steps is a whole number, 0 or more")


def label(held: HeldRun, labels: Mapping[str, str | int | float | bool]) -> Event:
    """Adds labels by which the run can be found, such as the id of an order that it has just read."""
    return append(held, {"type": "run.labelled", "data": {"labels": labels}})[0]


def append(held: HeldRun, events: Batch) -> list[Event]:
    """Appends any events, such as your own `x.*`, with this worker's epoch."""
    batch = [plain(event) for event in each_of(events)]
    for event in batch:
        if event.get("type") in ("receipt.checked", "tool.failed") and held.is_running(
            event.get("tool_call_id")
        ):
            raise Refused("run_held", f"this worker is still running call {event['tool_call_id']}")
    if not batch:
        return []
    has_intent = any(event.get("type") in INTENTS for event in batch)
    return _own_copies(held.record_intent(*batch) if has_intent else held.journal.record(*batch))


def _own_copies(stored: list[Event]) -> list[Event]:
    """The worker's replica keeps the events, and what a caller does to its own must not reach the model."""
    return [each if each.type.startswith("x.") else each.model_copy(deep=True) for each in stored]


def state(held: HeldRun) -> State:
    """Returns the run's state."""
    return held.journal.state()


def transcript(held: HeldRun, format: str = "openai", *, last_steps: int | None = None) -> dict[str, Any]:
    """Returns the run's history as the fields of a model request."""
    return held.journal.retrying(lambda: held.store.transcript(held.run_id, format, last_steps=last_steps))
