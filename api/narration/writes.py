"""What a reader must hear before any other advice: writes in doubt, and writes that lost their worker."""

from collections.abc import Iterable, Sequence

from firstcause.eventstore.stored import Event
from firstcause.projections.causes.views import Causes
from firstcause.projections.run.views import CutOffWrite, Next, State

_NEWEST_TOLD = 4


def writes_in_doubt(state: State, causes: Causes | None = None) -> list[Next]:
    """Those that may have taken effect. `causes` adds the failures of calls that no event named."""
    doubts = [each for each in state.next if each.action == "query_receipt"]
    unnamed = {
        error.tool_call_id: Next(action=error.action, step=error.step or 0, tool_call_id=error.tool_call_id)
        for error in (causes.errors if causes else ())
        if (error.type, error.tool, error.action) == ("tool.failed", None, "query_receipt")
        and not error.recovered
    }
    return [*doubts, *unnamed.values()]


def cut_off_words(write: CutOffWrite, events: Sequence[Event]) -> tuple[str, str]:
    """What happened, and how it was settled. `events` are those of the write's call, in order."""
    start = next(
        (e for e in events if e.type == "tool.started" and e.facts.get("attempt") == write.attempt), None
    )
    who = f"The worker {write.worker}" if write.worker else "Its worker"
    tool = (start and start.tool) or "a write"
    happened = f"{who} was lost during {tool} at step {write.step}, before it had recorded a result."
    later = [event for event in events if start and event.seq > start.seq]
    sentences = list(_settling(later, write.attempt))[-_NEWEST_TOLD:]
    return happened, " ".join(sentences) or "Nothing has settled it yet."


def _settling(events: Sequence[Event], attempt: int) -> Iterable[str]:
    was_sent_again = False
    for event in events:
        facts, person = event.facts, event.actor or "A person"
        match event.type:
            case "receipt.checked" if facts.get("sees_to_repeat"):
                yield f"{person} saw to that."
            case "receipt.checked":
                found = "Its receipt showed" if facts.get("by_worker") else f"{person} found"
                if facts.get("outcome") != "applied":
                    yield f"{found} that it had not taken effect."
                else:
                    unrepeated = "" if was_sent_again else ", so it was not sent again"
                    yield f"{found} that it had taken effect{unrepeated}."
            case "decision.withdrawn" if facts.get("of") == "receipt":
                yield f"{person} took that back."
            case "decision.recorded" if facts.get("decision") != "approve":
                answered = "rejected it" if facts.get("decision") == "reject" else "supplied its result"
                yield f"{person} {answered}."
            case "tool.started":
                was_sent_again = True
                yield "It was sent again."
            case "tool.succeeded" | "tool.failed":
                ended = "succeeded" if event.type == "tool.succeeded" else "failed"
                is_late = facts.get("attempt") == attempt
                yield f"It was later reported to have {ended}." if is_late else f"That attempt {ended}."
            case "write.repeated":
                yield "So it took effect twice."
