"""Whether the model has had its last word, as the log tells it, so that a resume finds the same."""

from firstcause.eventstore.errors import Refused
from firstcause.eventstore.stored import Event
from firstcause.projections.providers.finishes import is_complete, is_to_be_continued, unfinished
from firstcause.recorder.failures import failed_event, record_failure
from firstcause.recorder.held_run import HeldRun
from firstcause.recorder.outcomes import Failed, classification_in


def _newest(held: HeldRun, kind: str, after: Event | None = None) -> Event | None:
    events = held.journal.events(type=kind, last=10)
    found = next((each for each in reversed(events) if not (each.late or each.facts.get("ignored"))), None)
    return None if found and after and found.seq < after.seq else found


def newest_reply(held: HeldRun) -> Event | None:
    known = held.journal.final_reply()
    return known[0] if known else _newest(held, "model.responded")


def is_turn_paused(held: HeldRun) -> bool:
    reply = newest_reply(held)
    return reply is not None and is_to_be_continued(reply.data.get("finish_reason"))


def check_finished(held: HeldRun, reply: Event | None) -> None:
    """Fails a run that would end on a reply which is not complete."""
    reason = reply and reply.data.get("finish_reason")
    if reply is None or is_complete(reason) or _newest(held, "run.completed", after=reply):
        return
    stored = record_failure(held, {"type": "model.failed", "step": reply.step}, unfinished(reason))
    failed = Failed(held.run_id, stored[0].id, classification_in(stored[-1]), "model_failed")
    held.close(failed_event(held, failed, None))
    raise failed


def check_answered(held: HeldRun, reply: Event | None) -> None:
    """What the model said before a request that failed is not its answer."""
    if _newest(held, "model.failed", after=reply):
        detail = "the model's last request failed, so it has no answer: ask again, or give complete an output"
        raise Refused("invalid_request", detail)
