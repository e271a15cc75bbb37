"""Plays one scenario: a queue delivers its messages to workers, and people act between and during them."""

import threading
import time
import traceback
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

import firstcause
from benchmarks.crashes.processes import KILLED, die, end_of, fork
from benchmarks.crashes.workers import HasFailed, end_the_lease
from benchmarks.simulation import tools, watchdog
from benchmarks.simulation.ledger import Ledger, undoes_a_cancellation
from benchmarks.simulation.model import Model
from benchmarks.simulation.people import People
from benchmarks.simulation.scenario import Dice
from benchmarks.simulation.service import Service
from benchmarks.simulation.ways import Job, Waits, World

_MOST_DELIVERIES = 40
_LAST_BOUNDARY = 22
_IMPATIENCE = {"cancelled": 0.5, "failed": 0.3, "paused": 0.1, "killed": 0.1}
"""How likely the user is to send the next message after such an ending."""
_STOPS = {
    firstcause.Paused: "paused",
    firstcause.Cancelled: "cancelled",
    firstcause.Failed: "failed",
    HasFailed: "failed",
}


class Play:
    def __init__(self, scenario, way, store, boundaries):
        self.scenario, self.way, self.store, self.boundaries = scenario, way, store, boundaries
        self.ledger, self.dice = Ledger(), Dice(f"play {scenario.seed}")
        model = Model(scenario, self.ledger, self._interrupt)
        service = Service(scenario, self.ledger, self._interrupt)
        self.people = People(scenario, self.ledger, store, service, self.dice)
        self.world = World(scenario, store, boundaries.around(model.answer))
        tools.connect(boundaries.around(service.send), boundaries.around(service.find))
        self._deadline = scenario.deadline_s and time.time() + scenario.deadline_s
        self._turn, self._decided = 0, []

    def run(self):
        try:
            with watchdog.limited():
                while self._turn < len(self.scenario.turns) and self._see_through():
                    self._turn += 1
                for _ in range(self.scenario.forks if self.ledger.of("shown") else 0):
                    if self.people.fork():
                        self._see_a_fork_through()
        except watchdog.Hung:
            self.ledger.note("ending", how="stuck", detail=traceback.format_exc())
        except Exception:
            self.ledger.note("ending", how="broke", detail=traceback.format_exc())
        return self.ledger

    def _see_through(self):
        """Delivers the turn's job until it is answered or dropped. False if nothing more is to be sent."""
        dice, people = self.dice, self.people
        job, repeats = self._job(), dice.choices((0, 1, 2), (70, 24, 6))[0]
        for _ in range(_MOST_DELIVERIES):
            ending = self._deliver(job)
            if ending.how == "broke":
                return False
            if ending.how == "completed" and (job.text or self._was_shown()):
                if not repeats:
                    return True
                job, repeats = self._job(self._repeated_turn()), repeats - 1
                continue
            if self._can_move_on() and dice.chance(_IMPATIENCE.get(ending.how, 0)):
                return True
            if ending.how == "cancelled" and dice.chance(0.8):
                if dice.chance(0.15):
                    return False
                people.reopen()
            elif ending.how == "failed" and self.scenario.queues_messages:  # no worker takes it by itself
                people.reopen()
            job = self._between_workers(ending)
        self.ledger.note("ending", how="stuck", detail=f"after {_MOST_DELIVERIES} deliveries")
        return False

    def _see_a_fork_through(self):
        """No message is sent. A person may leave it unfinished, for the next fork to find."""
        for _ in range(_MOST_DELIVERIES):
            self.people.resend()
            ending = self._deliver(Job(0))
            if ending.how in ("completed", "broke") or self.dice.chance(0.1):
                return
            if ending.how == "cancelled" or (ending.how == "failed" and self.scenario.queues_messages):
                self.people.reopen()
            for due in self.people.waiting():
                self.people.answer(due)
        self.ledger.note("ending", how="stuck", detail=f"after {_MOST_DELIVERIES} deliveries to a fork")

    def _between_workers(self, ending):
        """Lets people act, and returns the next job."""
        dice, people = self.dice, self.people
        if not self.ledger.of("shown") and ending.how == "killed":
            return self._job()  # there may be no run yet
        if dice.chance(0.3):
            people.resend()
        waiting, decided = people.waiting(), None
        if waiting and ending.saved and dice.chance(0.4):
            decided = self._decided_in_the_framework(waiting, ending.saved)
        if not decided:
            for due in waiting:
                if dice.chance(0.5 if ending.how == "killed" else 0.92):
                    people.answer(due)
        if people.may_cancel() and dice.chance(0.5):
            people.cancel()
        if dice.chance(0.5):
            self._let_the_deadline_pass()
        if decided:
            self._decided.append(decided)
            return decided
        if self._decided and dice.chance(0.25):
            return replace(dice.choice(self._decided), options=self._options())
        # A refusal may ask for the run to be taken further without the message first.
        if (self._was_shown() or ending.how == "refused") and dice.chance(0.5):
            return Job(self._turn, options=self._options())
        return self._job()

    def _decided_in_the_framework(self, waiting, saved):
        if any(due.action != "await_decision" for due in waiting):
            return None
        verdicts = {due.tool_call_id: self.people.verdict_on(due) for due in waiting}
        approved = {call_id: word == "approve" for call_id, (_, word) in verdicts.items()}
        labels = dict(verdicts.values())
        return Job(self._turn, approved=approved, verdicts=labels, saved=saved, options=self._options())

    def _job(self, turn=None):
        turn = self._turn if turn is None else turn
        message_id = f"message-{turn}" if self.scenario.has_message_ids else None
        return Job(turn, self.scenario.turns[turn].text, message_id, options=self._options())

    def _repeated_turn(self):
        """Without an id, an older message that comes again cannot be told from a new one."""
        return self.dice.randint(0, self._turn) if self.scenario.has_message_ids else self._turn

    def _was_shown(self):
        return any(shown.turn == self._turn for shown in self.ledger.of("shown"))

    def _can_move_on(self):
        following = self._turn + 1
        return (
            self._was_shown()
            and following < len(self.scenario.turns)
            and all(self.scenario.can_be_told_apart(following, earlier) for earlier in range(following))
        )

    def _has_deadline(self):
        """It is the first turn's, and the queue drops it once someone has reopened the run."""
        is_reopened = any(map(undoes_a_cancellation, self.ledger.of("reopen")))
        return self._deadline and self._turn == 0 and not is_reopened

    def _options(self):
        return {"deadline": datetime.fromtimestamp(self._deadline, UTC)} if self._has_deadline() else {}

    def _let_the_deadline_pass(self):
        if self._has_deadline() and not self.ledger.of("deadline"):
            time.sleep(max(0, self._deadline + 0.002 - time.time()))
            self.ledger.note("deadline", since=self._deadline)

    def _deliver(self, job):
        self.ledger.note("delivery", turn=job.turn, text=job.text, verdicts=job.verdicts)
        if job.text and self.scenario.queues_messages:
            self.way.send(self.world, job)
        kills = sum(ending.how == "killed" for ending in self.ledger.of("ending"))
        if kills >= self.scenario.kills or self.dice.chance(0.25):
            return self.ledger.note("ending", **self._work(job))
        boundary = self.dice.randint(1, _LAST_BOUNDARY)
        with self.ledger.shared_with_a_fork():
            status = end_of(fork(partial(self._work_until_killed, job, boundary)))
        if status != KILLED:
            raise RuntimeError(f"a worker exited with {status}")
        end_the_lease(self.store, self.scenario.run_id)
        return self.ledger.note("ending", how="killed", detail=f"at boundary {boundary}", saved=None)

    def _work_until_killed(self, job, boundary):
        """A worker that ends before that boundary is killed before it can acknowledge its job."""
        watchdog.limit_this_fork()
        self.boundaries.arm(boundary, die)
        if (ending := self._work(job))["how"] == "broke":
            self.ledger.note("ending", **ending)
        die()

    def _work(self, job):
        saved = None
        try:
            how, detail = "completed", self.way.work(self.world, job)
        except Waits as waits:
            how, detail, saved = "paused", None, waits.saved
        except tuple(_STOPS) as stop:
            how, detail = next(word for kind, word in _STOPS.items() if isinstance(stop, kind)), str(stop)
        except firstcause.Refused as refusal:
            # `resume` has nothing to hold in a completed run.
            is_over = (
                refusal.code == "run_stopped" and self.store.run(self.scenario.run_id).status == "completed"
            )
            how, detail = ("completed", None) if is_over else ("refused", str(refusal))
        except Exception:
            how, detail = "broke", traceback.format_exc()
        return {"how": how, "detail": detail, "saved": saved}

    def _interrupt(self, moment, only=("cancel", "deadline", "rival"), call=None):
        what = None if self.scenario.family else self.scenario.interruptions.get(moment)
        with self.ledger.lock:
            if what not in only or any(past.moment == moment for past in self.ledger.of("interruption")):
                return
            self.ledger.note("interruption", moment=moment)
        if what == "cancel" and self.people.may_cancel():
            with self.boundaries.uncounted():
                self.people.cancel()
        elif what == "deadline":
            self._let_the_deadline_pass()
        elif what == "receipt":
            with self.boundaries.uncounted():
                self.people.look_too_early(call)
        elif what == "rival" and self._was_shown():
            rival = threading.Thread(target=self._rival, daemon=True)
            rival.start()
            rival.join()

    def _rival(self):
        self.ledger.note("rival", **self._work(self._job()) | {"saved": None})
