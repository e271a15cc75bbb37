"""What a run asks of a person: a decision on a call, or the receipt of a write."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from hashlib import sha256

from firstcause.api import narration
from firstcause.api.access.caller import Caller
from firstcause.api.web.links import url
from firstcause.api.web.text import readable
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.queries import EventQuery
from firstcause.eventstore.stored import Event
from firstcause.projections.run.views import CallState, RunSummary

REQUIRED = ("await_decision", "query_receipt")
OPTIONAL = ("human", "request_access")


@dataclass(frozen=True)
class Ask:
    run: RunSummary
    """Read before the call, so a decision that carries its `seq` is refused if the call has moved on."""
    call: CallState
    arguments: str
    unmasked: bool
    since: datetime
    why: str
    may_answer: bool

    @property
    def wants_receipt(self) -> bool:
        return self.call.action == "query_receipt"

    @property
    def key(self) -> str:
        """The same for as long as the question is."""
        call = self.call
        question = (self.run.run_id, call.step, call.tool_call_id, call.named_seq, call.action, call.attempts)
        return "ask-" + sha256(repr(question).encode()).hexdigest()[:12]

    def address(self, back: str | None = None) -> str:
        call = self.call
        attempt = call.unsettled_attempt or call.attempts
        where = {"run": self.run.run_id, "step": call.step, "call": call.tool_call_id}
        return url("call", **where, seen_seq=self.run.seq, attempt=attempt, back=back)


def asks_of(caller: Caller, run: RunSummary, actions: tuple[str, ...]) -> Iterator[Ask]:
    state = caller.store.state(run.run_id)
    calls = [(each.tool_call_id, each.step) for each in state.repeated_writes]
    calls += [
        (each.tool_call_id, each.step) for each in state.next if each.tool_call_id and each.action in actions
    ]
    for call_id, step in calls:
        if ask := ask_about(caller, run, caller.store.call(run.run_id, call_id, step)):
            yield ask


def ask_about(caller: Caller, run: RunSummary, call: CallState) -> Ask | None:
    being_run = call.in_flight and run.held and call.started_epoch == run.epoch
    is_open = call.repeated or call.action in (*REQUIRED, *OPTIONAL)
    if run.mode != "guarded" or run.erased or being_run or not is_open:
        return None
    receipt = call.repeated or call.action == "query_receipt"
    unmasked = not receipt and caller.may("decide")
    named = event_at(caller, run.run_id, call.named_seq, exact=unmasked)
    arguments = narration.arguments_of(named, call.tool_call_id)
    why, since = _reason(caller, run, call)
    return Ask(
        run=run,
        call=call,
        arguments="" if arguments is None else readable(arguments),
        unmasked=unmasked,
        since=since or (call.started_at if receipt else None) or named.recorded_at,
        why=why,
        may_answer=caller.may("intervene") if receipt else caller.may("decide") and not call.ambiguous,
    )


def _reason(caller: Caller, run: RunSummary, call: CallState) -> tuple[str, datetime | None]:
    if call.repeated:
        return "Two attempts of this write succeeded.", None
    if call.in_flight:
        return "It was started, and no result was recorded.", None
    kind = "approval.requested" if call.action == "await_decision" else "tool.failed"
    query = EventQuery(run_id=run.run_id, step=call.step, tool_call_id=call.tool_call_id, type=kind, last=1)
    for event in caller.event_page(query).items:
        words = narration.summary(event, 400) if kind == "tool.failed" else event.data.get("reason")
        return narration.brief(words, 600), event.recorded_at
    return "", None


def event_at(
    caller: Caller, run_id: str, seq: int, *, exact: bool = False, restricted: bool = False
) -> Event:
    query = EventQuery(run_id=run_id, after_seq=max(seq - 1, 0), exact=exact, restricted=restricted)
    found = caller.event_page(query, limit=1).items if seq else []
    if not found:
        raise Refused("not_found", f"run {run_id} has no event {seq}")
    return found[0]
