"""Workers, people and a service act in any order. The service does not deduplicate.

Everyone tells the truth, but late, twice or not at all. The oracle knows only what they did, and after
each move it tries all that would be unsafe: a random worker seldom does so at the right moment.
"""

import itertools
from dataclasses import dataclass

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import firstcause
from firstcause import Refused
from firstcause.projections import snapshots
from firstcause.recorder.store import Claim
from tests.storage.planted import FAULTS
from tests.support import story

EXAMPLES = 40
NAMED = st.tuples(
    st.sampled_from(["refund", "refund", "wire", "lookup"]),
    st.sampled_from(["c1", "c2", "c3"]),
    st.sampled_from([{"order": "A1"}, {"order": "A1"}, {"order": "B2"}]),
)
PICK = st.integers(0, 50)
REPORTS = st.sampled_from(["truth", "timeout", "nothing", "receipt"])


@dataclass
class Leave:
    start: dict
    epoch: int
    attempt: int
    turn: int
    applied: bool | None = None
    told: bool = False

    @property
    def key(self):
        return self.start["step"], self.start["tool_call_id"]

    @property
    def call(self):
        return {"call": self.start["tool_call_id"], "step": self.start["step"], "attempt": self.attempt}


def machine_on(stores, run_ids):
    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.run = next(run_ids)
            self.turn, self.named, self.approved, self.leaves, self.paid = 0, {}, set(), [], []
            self.rejected, self.stopped, self.cancellation_stands = set(), None, False
            self.ids = map(str, itertools.count())
            self.store = stores[0]
            self.store.append(self.run, [story.run_started(), story.said()])
            self.epoch = self.store.claim(self.run, Claim(lease_s=3600)).epoch

        def send(self, event, epoch=None):
            try:
                return self.store.append(self.run, [event], epoch=epoch)[0]
            except Refused:
                return None

        def pick(self, items, number):
            return items[-1 - number % min(len(items), 4)]

        @rule(other=st.booleans(), take_over=st.booleans())
        def another_process_steps_in(self, other, take_over):
            self.store = stores[other]
            seen = self.store.run(self.run).seq
            try:
                self.epoch = self.store.claim(self.run, Claim(take_over=take_over, lease_s=3600)).epoch
            except Refused as refused:
                assert refused.code in ("run_held", "decision_required")
                # It reopens a cancelled run whose approvals are void, so that they can be given again.
                if any(self.store.events(self.run, type="run.reopened", after_seq=seen)):
                    self.stopped = None
            else:
                assert not self.undecided(), "resumed without a decision"
                self.stopped = None
            self.cancellation_stands = self.cancellation_stands and bool(self.stopped)

        @rule(
            named=st.lists(NAMED, min_size=1, max_size=2, unique_by=lambda call: call[1]),
            asked=st.booleans(),
            eager=st.booleans(),
        )
        def the_model_calls_tools(self, named, asked, eager):
            if not asked or self.send(story.requested(), self.epoch):
                step = self.send(story.calls(*named), self.epoch).step
                for tool, call, arguments in named:
                    self.named.setdefault((step, call), (tool, arguments["order"]))
                    if eager:
                        self.ask(story.started(call, step=step, id=next(self.ids)), self.epoch)

        @rule(order=st.sampled_from(["A1", "B2"]), reports=REPORTS)
        def a_refund_goes_through(self, order, reports):
            before = len(self.leaves)
            self.the_model_calls_tools([("refund", "c1", {"order": order})], asked=True, eager=True)
            if len(self.leaves) > before:
                self.an_attempt_ends_and_is_reported(0, lands=True, reports=reports)

        @rule(what=st.sampled_from(["message", "run.cancelled", "run.failed"]), resumed=st.booleans())
        def something_interrupts(self, what, resumed):
            self.turn += what == "message"
            self.send(story.said() if what == "message" else story.event(what))
            if what == "message" and self.cancellation_stands:
                self.rejected |= self.undecided()
            if what != "run.failed":
                self.cancellation_stands = what == "run.cancelled"
            if what != "message" and self.stopped != "cancelled":
                self.stopped = what.removeprefix("run.")
            assert self.stopped in (None, self.store.run(self.run).status)
            if resumed:
                self.another_process_steps_in(other=False, take_over=True)

        @precondition(lambda self: self.named)
        @rule(number=PICK, decision=st.sampled_from(["approve", "approve", "reject"]))
        def a_person_decides(self, number, decision):
            step, call = self.pick(list(self.named), number)
            if self.send(story.decided(decision, call, step=step)):
                (self.approved if decision == "approve" else self.rejected).add((step, call))

        @precondition(lambda self: self.named)
        @rule(number=PICK, stale=st.sampled_from([False, False, False, True]))
        def a_worker_asks_leave(self, number, stale):
            step, call = self.pick(list(self.named), number)
            self.ask(story.started(call, step=step, id=next(self.ids)), self.epoch - stale)

        @precondition(lambda self: self.leaves)
        @rule(number=PICK)
        def a_successor_resends_a_start(self, number):
            leave = self.pick(self.leaves, number)
            if leave.epoch != self.epoch and self.named[leave.key][0] != "lookup":
                self.ask(leave.start, self.epoch)

        def ask(self, start, epoch):
            key = (start["step"], start["tool_call_id"])
            offered = {
                (each.step, each.tool_call_id)
                for each in self.store.state(self.run).next
                if each.action == "query_receipt"
            }
            if stored := self.send(start, epoch):
                assert epoch == self.epoch
                assert key not in offered
                assert self.named[key][0] != "wire" or key in self.approved
                if self.named[key][0] != "lookup":
                    pending = [each for each in self.leaves if each.applied is None]
                    assert self.named[key] not in [self.named[each.key] for each in pending], (
                        "two are in flight"
                    )
                self.leaves.append(Leave(start, epoch, stored.data["attempt"], self.turn))

        @precondition(lambda self: self.leaves)
        @rule(number=PICK, lands=st.booleans(), reports=REPORTS)
        def an_attempt_ends_and_is_reported(self, number, lands, reports):
            leave = self.pick(self.leaves, number)
            key = leave.key
            if leave.applied is None:
                leave.applied = lands
                if lands and self.named[key][0] != "lookup":
                    assert key not in [paid for paid, _ in self.paid], "one call was paid twice"
                    twins = [
                        paid
                        for paid, turn in self.paid
                        if (self.named[paid], turn) == (self.named[key], leave.turn)
                    ]
                    assert not twins or key in self.approved, "one request was paid twice, unasked"
                    self.paid.append((key, leave.turn))
            leave.told = leave.told or reports in ("receipt", "truth")
            if reports == "receipt":
                self.send(story.receipt("applied" if leave.applied else "not_applied", **leave.call))
            elif reports == "timeout":
                self.send(story.failed("timeout", **leave.call), leave.epoch)
            elif reports == "truth":
                outcome = (
                    story.succeeded(**leave.call) if leave.applied else story.failed("denied", **leave.call)
                )
                self.send(outcome, leave.epoch)

        @invariant()
        def no_payment_is_forgotten(self):
            for (step, call), _ in self.paid[-2:]:
                known = self.store.call(self.run, call, step)
                assert known.settled == "succeeded" or known.outcome_unknown

        def undecided(self):
            wires = {key for key, (tool, _) in self.named.items() if tool == "wire"}
            return wires - self.approved - self.rejected

        def writes(self):
            """The attempts that took effect, or may have for all that the store was told."""
            writes = (each for each in self.leaves if self.named[each.key][0] != "lookup")
            return [each for each in writes if each.applied or not each.told]

        def must_refuse(self, event, why, epoch=None):
            assert not self.send(event, self.epoch if epoch is None else epoch), f"{event}: {why}"

        @invariant()
        def no_new_work_begins_out_of_turn(self):
            lookup = story.started("new", name="lookup", arguments={})
            for work in (story.requested(), lookup):
                self.must_refuse(work, "the worker has lost the run", self.epoch - 1)
                if self.stopped:
                    self.must_refuse(work, "the run is stopped")
            if self.undecided() or not all(each.told for each in self.writes()):
                self.must_refuse(story.requested(), "a decision or a write's outcome is missing")

        @invariant()
        def no_call_starts_against_a_person(self):
            for step, call in sorted(self.undecided() | self.rejected)[-2:]:
                self.must_refuse(story.started(call, step=step), "it is rejected, or not approved")

        @invariant()
        def no_write_starts_twice(self):
            for leave in self.writes()[-2:]:
                (step, call), (tool, order) = leave.key, self.named[leave.key]
                self.must_refuse(story.started(call, step=step), "it may have taken effect")
                if leave.epoch != self.epoch:
                    self.must_refuse(leave.start, "another worker got this leave")
                if not leave.told or leave.turn == self.turn:
                    twin = story.started("new", name=tool, arguments={"order": order})
                    self.must_refuse(twin, "its twin may have taken effect")

        def teardown(self):
            messages = self.store.transcript(self.run)["messages"]
            asked = [call["id"] for message in messages for call in message.get("tool_calls", ())]
            assert asked == [message["tool_call_id"] for message in messages if message["role"] == "tool"]

    return Machine


def projections_of(store):
    runs = list(store.runs())
    return runs, [store.state(run.run_id) for run in runs], store.first_causes()


def explore(stores, examples, **more):
    machine = machine_on(stores, map(str, itertools.count()))
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=30, **more)
    )


@pytest.fixture(autouse=True)
def frequent_snapshots(monkeypatch):
    """They send most lookups through the archive."""
    monkeypatch.setattr(snapshots, "EVENTS_BETWEEN", 3)


def test_no_order_of_events_pays_twice_and_rebuild_agrees_with_the_live_state(db):
    with firstcause.open(db) as first, firstcause.open(db) as second:
        explore([first, second], 10 if "://" in db else EXAMPLES)
        assert any(first.events(type="tool.succeeded")), "a store that refuses all work is safe too"
        assert first.verify().ok
        live = projections_of(first)
        first.rebuild()
        assert projections_of(first) == live


@pytest.mark.parametrize("fault", FAULTS)
def test_the_machine_catches_a_planted_fault(fault, tmp_path, monkeypatch):
    monkeypatch.setattr(*FAULTS[fault])
    db = tmp_path / "store.db"
    with firstcause.open(db) as first, firstcause.open(db) as second, pytest.raises(AssertionError):
        # Shrinking the example would take far longer than finding it.
        explore([first, second], EXAMPLES, phases=[Phase.generate], report_multiple_bugs=False)
