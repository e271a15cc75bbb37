"""People who decide calls, look up receipts, cancel, reopen and fork. They are truthful, but resend."""

from functools import partial

import firstcause
from benchmarks.simulation import features
from benchmarks.simulation.model import newest_call

_ACTOR = "ana"


class People:
    def __init__(self, scenario, ledger, store, service, dice):
        self.scenario, self.ledger, self.store = scenario, ledger, store
        self.service, self.dice = service, dice
        self._sent = []

    @property
    def run_id(self):
        return self.scenario.run_id

    def waiting(self):
        due = self.store.state(self.run_id).next
        return [each for each in due if each.action in ("await_decision", "query_receipt")]

    def verdict_on(self, due):
        """The call's label, and what the person says. They see if it repeats one, and mostly reject that."""
        call, _ = newest_call(self.ledger, due.tool_call_id)
        repeats = any(request.intention == call["intention"] for request in self.ledger.of("request"))
        return call["label"], "approve" if self.dice.chance(0.35 if repeats else 0.85) else "reject"

    def answer(self, due):
        """Half of them first try without the step, and give it only if they are refused."""
        exact = {"step": due.step}
        if due.action == "await_decision":
            label, word = self.verdict_on(due)
            kind, send = "decision", self.store.decide
        else:
            label = newest_call(self.ledger, due.tool_call_id)[0]["label"]
            found = self.service.look_up(due.operation_id)
            kind, word = "receipt", "applied" if found else "not_applied"
            send, exact = partial(self.store.receipt, result=found), exact | {"attempt": due.attempt}
        for place in [{}, exact] if self.dice.chance(0.5) else [exact]:
            act = partial(send, self.run_id, due.tool_call_id, word, actor=_ACTOR, **place)
            if self._send(kind, act, label=label, word=word, place=place):
                return

    def look_too_early(self, call):
        """The request is on its way, so the service does not have it yet."""
        if self.service.look_up(call.operation_id) is None:
            place = {"step": call.step, "attempt": call.attempt}
            act = partial(self.store.receipt, self.run_id, call.tool_call_id, "not_applied", **place)
            label = newest_call(self.ledger, call.tool_call_id)[0]["label"]
            self._try("receipt", act, label=label, word="not_applied", place=place)

    def may_cancel(self):
        return len(self.ledger.of("cancel")) < self.scenario.cancellations

    def cancel(self):
        self._send("cancel", partial(self.store.cancel, self.run_id, actor=_ACTOR))

    def reopen(self):
        if features.REOPEN and self.dice.chance(0.7):
            self._send("reopen", partial(self.store.reopen, self.run_id, actor=_ACTOR), by="reopen")
        else:
            self._try("reopen", lambda: self.store.resume(self.run_id).close(), by="resume")

    def fork(self):
        """From any step of any run of the family. Half of them first try without settling what is unknown."""
        scenario = self.scenario
        source, new_id = self.dice.choice([scenario.name, *scenario.family]), f"{scenario.run_id}-fork"
        asked = [event.step for event in self.store.events(source, type="model.requested")]
        step = self.dice.choice(asked or [0])
        act = partial(self.store.fork, source, step, new_id, actor=_ACTOR)
        for tries_at_once in (self.dice.chance(0.5), False):
            for due in () if tries_at_once else self.waiting():
                if due.action == "query_receipt":
                    self.answer(due)
            if self._send("fork", act, source=source, step=step):
                scenario.family.append(new_id)
                return True
        return False

    def resend(self):
        if self._sent:
            kind, act, facts = self.dice.choice(self._sent)
            self._try(kind, act, is_late=True, **facts)

    def _send(self, kind, act, **facts):
        if is_accepted := self._try(kind, act, **facts):
            self._sent.append((kind, act, facts))
        return is_accepted

    def _try(self, kind, act, is_late=False, **facts):
        refusal = None
        try:
            act()
        except firstcause.Refused as refused:
            refusal = refused.code
        except firstcause.Stopped as stopped:
            refusal = type(stopped).__name__
        self.ledger.note(kind, refusal=refusal, is_late=is_late, **facts)
        return refusal is None
