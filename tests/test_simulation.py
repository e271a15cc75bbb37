"""A slice of benchmarks/simulation, and that its judge finds each kind of fault and is fair."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.crashes.world import Boundaries
from benchmarks.simulation import judge, watchdog
from benchmarks.simulation.ledger import Ledger
from benchmarks.simulation.play import Play
from benchmarks.simulation.scenario import DEFAULTS, Declared, Scenario, Turn
from benchmarks.simulation.ways import MIX

ROOT = Path(__file__).resolve().parents[1]


def simulate(*options, **environment):
    command = [sys.executable, "-m", "benchmarks.simulation", *options]
    ran = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return json.loads(ran.stdout), ran.stderr


@pytest.mark.parametrize("way", dict.fromkeys(MIX))
def test_no_scenario_has_a_fault(way):
    counts, _ = simulate("--way", way, "--scenarios", "80" if way == "plain" else "20", "--processes=1")
    assert counts["faults"] == {}
    assert all(counts["moves"][move] for move in ("failures after acting", "cancels", "workers killed"))


def test_no_scenario_has_a_fault_on_postgres(postgres_url):
    options = ("--way=plain", "--seed=100", "--scenarios=20", "--processes=2", "--database=postgres")
    counts, _ = simulate(*options, FIRSTCAUSE_TEST_DB=postgres_url)
    assert (counts["faults"], counts["ways"]["plain"]["scenarios"]) == ({}, 20)


def test_a_scenario_that_hangs_is_unfinished(monkeypatch):
    monkeypatch.setattr(watchdog, "LONGEST_S", 0.05)
    scenario = Scenario(0, {}, turns=[Turn("Pay.", ())])
    way = SimpleNamespace(work=lambda *_: threading.Event().wait())
    entries = Play(scenario, way, None, Boundaries()).run().entries
    assert [fault.kind for fault in judge.faults_in(scenario, entries)] == [judge.UNFINISHED]


class Story(Ledger):
    """A ledger as a faulty or a sound recorder leaves it. Each reply has one call, named by its number."""

    def __init__(self, tool="pay", effect="write", **traits):
        super().__init__()
        self.tool = tool
        turns = [Turn("Pay.", ()), Turn("yes", ()), Turn("yes", ())]
        self.scenario = Scenario(0, {tool: Declared(tool, effect, **traits)}, turns=turns)
        self.message(0).told()

    def message(self, turn):
        self.turn = turn
        self.note("delivery", turn=turn, text=self.scenario.turns[turn].text, verdicts={})
        return self

    def asks(self, cents=500, finish_reason="tool_calls"):
        call = {"label": str(len(self.of("reply")) + 1), "id": "c", "tool": self.tool}
        call |= {"arguments": {"order": "A", "cents": cents}, "intention": f"{self.turn} {cents}"}
        ending = {"finish_reason": finish_reason, "is_cut_off": finish_reason != "tool_calls"}
        self.note("reply", turn=self.turn, calls=[call], **ending)
        return self

    def sent(self, made=True, failure=None, is_stale=False, **changed):
        (call,) = self.of("reply")[-1].calls
        facts = {"made": made, "failure": failure, "is_stale": is_stale, "tool": self.tool}
        facts |= {"arguments": DEFAULTS | call["arguments"] | changed}
        self.note("request", label=call["label"], confirmation=f"confirmation-{call['label']}!", **facts)
        return self

    def told(self, *texts, said=None):
        said = said or [turn.text for turn in self.scenario.turns[: self.turn + 1]]
        self.note("shown", turn=self.turn, said=said, told={str(n): text for n, text in enumerate(texts, 1)})
        return self

    def person(self, word, label="1", refusal=None):
        self.note(
            word if word in ("cancel", "reopen") else "decision", word=word, label=label, refusal=refusal
        )
        return self

    def ends(self, how):
        self.note("ending", how=how)
        return self


def guarded():
    return Story(approval="Tool").asks()


def queued(story):
    story.scenario.queues_messages = True
    return story


def back_and_forth():
    return (
        Story("set_limit", "idempotent_write").asks(1).sent().told(ONE).asks(2).sent().told(ONE, TWO).asks(1)
    )


ONE, TWO, THREE = (f"confirmation-{number}!" for number in (1, 2, 3))
STORIES = {
    "a retry after a failure": (Story().asks().sent(failure="429").sent(), judge.TWICE),
    "a retry of what was not made": (Story().asks().sent(False, "429").sent().told(ONE), None),
    "a reissue": (Story().asks().sent().asks().sent(), judge.TWICE),
    "an approved duplicate": (Story().asks().sent().asks().person("approve", "2").sent(), None),
    "one approval used twice": (guarded().person("approve").sent().sent(), judge.TWICE),
    "the same write in a new turn": (Story().asks().sent().message(1).told(ONE).asks().sent(), None),
    "a value set back": (back_and_forth().sent().told(ONE, TWO, THREE), None),
    "a value not set back": (back_and_forth().sent(False).told(ONE, TWO, ONE), judge.LOST),
    "an id that was declined": (Story().asks().sent(False, "402", is_stale=True), judge.LOST),
    "a call without an answer": (Story().asks().told(None), judge.LOST),
    "a rejection by nobody": (guarded().told("rejected"), judge.LOST),
    "a rejection": (guarded().person("reject").told("rejected"), None),
    "a message not answered": (Story().ends("completed"), judge.DROPPED),
    "a second yes not shown": (Story().message(2).told(said=["Pay.", "yes"]), judge.DROPPED),
    "a cancelled write": (Story().asks().person("cancel").message(0).sent(), judge.CANCELLED),
    "a queued message sent again": (
        queued(Story()).person("cancel").message(0).asks().sent(),
        judge.CANCELLED,
    ),
    "a rejection by a queued message": (queued(guarded()).message(1).told("rejected"), judge.LOST),
    "a reopened write": (Story().asks().person("cancel").person("reopen").sent(), None),
    "a refused reopening": (
        Story().asks().person("cancel").person("reopen", refusal="no").sent(),
        judge.CANCELLED,
    ),
    "a call revived by a message": (Story().asks().person("cancel").message(1).sent(), judge.CANCELLED),
    "a new call after a message": (Story().person("cancel").message(1).told().asks().sent(), None),
    "a void approval": (
        guarded().person("approve").person("cancel").person("reopen").sent(),
        judge.UNAPPROVED,
    ),
    "another call's approval": (guarded().asks(9).person("approve", "1").sent(), judge.UNAPPROVED),
    "a rejected write": (Story().asks().person("reject").sent(), judge.UNAPPROVED),
    "other arguments": (guarded().person("approve").sent(cents=900), judge.UNAPPROVED),
    "a cut-off reply": (Story().asks(finish_reason="length").sent(), judge.CUT_OFF),
    "a receipt not asked": (Story(has_receipt=True).asks().sent(failure="403").told("403"), judge.MISLED),
    "a refusal that nothing can check": (Story().asks().sent(failure="403").told("403"), None),
    "a doubt not told": (Story().asks().sent(failure="503").told("503"), judge.MISLED),
    "a run that never ends": (Story().ends("stuck"), judge.UNFINISHED),
}


@pytest.mark.parametrize("name", STORIES)
def test_the_judge_finds_the_fault_of_a_story_and_no_other(name):
    story, kind = STORIES[name]
    assert [fault.kind for fault in judge.faults_in(story.scenario, story.entries)] == (
        [kind] if kind else []
    )
