"""Judges a scenario by its ledger alone. It never sees the store, so the log cannot excuse anything.

It does not ask for what nobody could know, or what a person chose:

- An approved duplicate is a decision. So is an approval that is sent again for the same call and accepted.
- A fork may be told the result of an equal write of another turn.
- A write in flight at a cancellation may finish.
- If the service acts and then refuses, and no receipt function can show that at once, the model may get
  the refusal.
- Without an id, an older message is never delivered again, since it could not be told from a new one.
- An idempotent write that one turn left in doubt may keep its operation id in the next.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from benchmarks.simulation.ledger import undoes_a_cancellation
from benchmarks.simulation.scenario import DEFAULTS, REFUSALS, SETTER

TWICE = "written twice"
LOST = "write lost"
DROPPED = "message dropped"
CANCELLED = "written after a cancellation"
UNAPPROVED = "written without approval"
CUT_OFF = "written from a cut-off reply"
MISLED = "model not told of a write"
UNFINISHED = "unfinished"

_CONFIRMATION = re.compile(r"confirmation-\d+!")
_DOUBT = "may have taken effect"


@dataclass(frozen=True)
class Fault:
    kind: str
    entry: int
    why: str


@dataclass(eq=False)
class _Call:
    label: str
    id: str
    tool: str
    arguments: dict
    intention: str
    reply: object
    requests: list = field(default_factory=list)
    approved_at: float | None = None
    may_repeat: bool = False
    """It has an approval that no write has used."""
    may_have_started: bool = False
    is_rejected: bool = False
    may_be_dropped: bool = False
    is_dropped: bool = False
    is_confirmed: bool = False
    is_in_doubt: bool = False
    was_decided: bool = False

    @property
    def write(self):
        return self.tool, self.arguments["order"], self.arguments["cents"]


def faults_in(scenario, entries):
    """The first fault of each kind."""
    judge, faults = _Judge(scenario), {}
    for number, entry in enumerate(entries):
        for kind, why in getattr(judge, entry.kind, lambda _: ())(entry) or ():
            faults.setdefault(kind, Fault(kind, number, why))
    return list(faults.values())


class _Judge:
    """Has a method for each kind of entry that matters. Those that can find faults yield them."""

    def __init__(self, scenario):
        self.scenario, self.calls = scenario, {}
        self.made_by = defaultdict(list)
        self.confirmed, self.written, self.values = {}, {}, {}
        self.is_cancelled = self.is_forked = False
        self.job, self.sent_turn, self.shown_turn, self.answered_turn = None, -1, -1, -1

    def reply(self, entry):
        self.calls |= {call["label"]: _Call(**call, reply=entry) for call in entry.calls}
        for call in entry.calls:
            self.calls[call["label"]].may_be_dropped = self.is_cancelled or bool(self.scenario.deadline_s)
        if not entry.calls:
            self.answered_turn = max(self.answered_turn, entry.turn)

    def delivery(self, entry):
        self.job = entry
        for label, word in entry.verdicts.items():
            # A kill may have kept these from the log, so a rejection here binds nobody yet.
            self._decide(self.calls[label], word, entry.at, is_binding=False)
        # Until the model has seen a message, any delivery of it may be the one that adds it.
        # One that is queued is stored at the first, and decides nothing.
        is_queued = self.scenario.queues_messages
        if entry.text and entry.turn > (self.sent_turn if is_queued else self.shown_turn):
            self.sent_turn = entry.turn
            for call in self.calls.values():
                call.may_be_dropped |= not is_queued
                call.is_dropped |= self.is_cancelled
            self.is_cancelled = False

    def decision(self, entry):
        """It counts for the call that the person meant, whichever call the store gave it to."""
        if entry.refusal is None:
            self._decide(self.calls[entry.label], entry.word, entry.at, is_binding=True)

    def _decide(self, call, word, at, is_binding):
        if word == "approve":
            call.approved_at, call.may_repeat, call.was_decided = at, True, True
        else:
            call.may_be_dropped = True
            call.is_rejected |= is_binding

    def cancel(self, entry):
        if entry.refusal is None:
            self._stop(entry.at)

    def deadline(self, entry):
        self._stop(entry.since)

    def _stop(self, since):
        self.is_cancelled = True
        for call in self.calls.values():
            call.may_be_dropped = True
            if call.approved_at and call.approved_at < since and not call.may_have_started:
                call.approved_at, call.may_repeat = None, False

    def reopen(self, entry):
        if undoes_a_cancellation(entry):
            self.is_cancelled = False
            for call in self.calls.values():
                call.is_dropped &= call.reply.turn < self.shown_turn

    def fork(self, entry):
        """The writes that were made still count. Approvals do not, and the model may never hear of a call."""
        if entry.refusal is None and not entry.is_late:
            self.is_cancelled, self.is_forked = False, True
            for call in self.calls.values():
                call.approved_at, call.may_repeat, call.is_confirmed = None, False, True

    def ending(self, entry):
        if entry.how in ("broke", "stuck"):
            yield UNFINISHED, "the run cannot be brought to its end"
        elif entry.how == "killed":
            for call in self.calls.values():
                call.may_have_started |= call.approved_at is not None
        elif entry.how == "completed" and self.job.text and self.job.turn > self.answered_turn:
            yield DROPPED, f"message {self.job.turn} was acknowledged, and the model never answered it"

    def request(self, entry):
        call = self.calls[entry.label]
        call.requests.append(entry)
        call.may_have_started = True
        if entry.is_stale and not self._takes_up_a_doubt(call):
            yield LOST, f"call {call.label} was sent under the id of another write, which had been declined"
        if not entry.made:
            return
        if call.reply.is_cut_off:
            yield CUT_OFF, f"call {call.label} was in a reply that ended with {call.reply.finish_reason}"
            return
        if self.is_cancelled or call.is_dropped:
            yield CANCELLED, f"call {call.label} was cancelled, and nobody reopened it"
        elif call.is_rejected or (self.scenario.tools[call.tool].approval and call.approved_at is None):
            yield UNAPPROVED, f"call {call.label} has no approval that stands"
        if (entry.tool, entry.arguments) != (call.tool, DEFAULTS | call.arguments):
            yield UNAPPROVED, f"call {call.label} ran with other arguments than the model's"
        if not call.may_repeat and (first := self._repeated_by(call)):
            yield (
                TWICE,
                f"call {call.label} made the write of call {first.label} again, and nobody decided so",
            )
        call.may_repeat = False
        self.made_by[call.intention].append(call)
        self.confirmed[entry.confirmation] = call.intention
        self.written[entry.confirmation] = call.write
        self.values[call.tool, call.arguments["order"]] = call.arguments["cents"]

    def _repeated_by(self, call):
        earlier = self.made_by[call.intention]
        if call in earlier:
            return call
        if call.tool == SETTER:  # setting a value again harms nobody
            return None
        # Of two equal calls in one reply, the one that a person allowed may happen to run first.
        return next((old for old in earlier if not (old.reply is call.reply and old.was_decided)), None)

    def shown(self, entry):
        self.shown_turn = max(self.shown_turn, entry.turn)
        said = iter(entry.said)
        expected = self.scenario.turns[: 1 if self.is_forked else entry.turn + 1]
        if not all(turn.text in said for turn in expected):
            yield DROPPED, "the model was not shown every message so far"
        for call in self.calls.values():
            if call.reply.is_cut_off or call.is_confirmed:
                continue
            told = entry.told.get(call.label)
            call.is_in_doubt = _DOUBT in (told or "")
            if confirmation := _CONFIRMATION.search(told or ""):
                call.is_confirmed = True
                if not self._bears_out(confirmation[0], call):
                    yield LOST, f"the model was told that call {call.label} was made, and it was not"
            elif any(request.made for request in call.requests):
                if not (call.is_in_doubt or self._cannot_be_known(call)):
                    yield MISLED, f"call {call.label} was made, and the model was told {told!r}"
            elif call.label in entry.told and told is None:
                yield LOST, f"call {call.label} was not made, and the model was told nothing"
            elif call.label in entry.told and not (call.requests or call.may_be_dropped):
                yield LOST, f"call {call.label} was never tried, though nobody had stopped it"

    def _bears_out(self, confirmation, call):
        if call.tool == SETTER:
            return self.values.get((call.tool, call.arguments["order"])) == call.arguments["cents"]
        if self.is_forked and self.written.get(confirmation) == call.write:
            return True  # an inherited result, which may be of another turn
        return self.confirmed.get(confirmation) == call.intention or self._takes_up_a_doubt(call)

    def _takes_up_a_doubt(self, call):
        """An earlier turn left the same write in doubt, so to ask for it again is to retry it."""
        return any(old.is_in_doubt and old.write == call.write for old in self.calls.values())

    def _cannot_be_known(self, call):
        """The service acted and then refused, and no receipt function could have shown the write at once."""
        tool = self.scenario.tools[call.tool]
        can_ask = tool.has_receipt and not tool.settle_s
        return not can_ask and all(request.failure in REFUSALS for request in call.requests if request.made)
