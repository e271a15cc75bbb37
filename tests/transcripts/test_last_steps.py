"""A store reads a few stretches of a run for its last steps, and must give what the whole run gives."""

import random
from contextlib import suppress

import pytest

import firstcause
from firstcause.eventstore.log import BareLog
from firstcause.projections.providers import FORMATS
from firstcause.projections.transcripts import build_transcript
from firstcause.recorder.replica import Replica
from tests.support import story
from tests.support.provider_rules import check
from tests.support.story import answered, called, event, run_started, said, started, succeeded


def any_events(seed):
    """Batches of events. A third of the runs are observed, and some of all go back to earlier steps."""
    dice = random.Random(seed)
    goes_back = seed % 4 == 3
    yield [run_started(mode="observed" if seed % 3 == 0 else "guarded"), said("first")]
    step = -1
    for number in range(dice.randrange(20, 70)):
        call, tool = dice.choice(["a", "b"]), dice.choice(["lookup", "lookup", "set_address"])
        named = {"name": tool, "arguments": {"n": number}}
        of_step = max(step - (dice.randrange(6) if goes_back else 0), 0)
        match dice.choice("cccccsssfuuuyaenrxmk" if seed < 24 else "cccccccsuuuuyaaaenmzz"):
            case "z":
                yield [event("history.compacted", summary=f"summary {number}", keep_steps=dice.randrange(4))]
            case "c":
                step += 1
                yield [story.calls((tool, "a", {"n": number}), (tool, "b", {"m": number}), step=step)]
                yield [started(call), succeeded(call, f"result {number}")]
            case "s":
                yield [succeeded(call, f"late {number}", step=of_step)]
            case "f":
                yield [started(call, step=of_step), story.failed(dice.choice(["timeout", "denied"]), call)]
            case "u":
                yield [said(f"message {number}")]
            case "y":
                yield [event("message.added", role="system", content=f"rule {number}")]
            case "a" | "e" as kind:
                step += 1
                yield [answered(f"answer {number}" if kind == "a" else None, step=step)]
            case "n":  # a call of the program's own
                yield [started(dice.choice(["a", "own"]), step=of_step, **named)]
            case "r":  # a call that runs before its response is recorded
                yield [started("a", step=step + 1, **named)]
            case "x":
                yield [event("x.note") for _ in range(dice.choice([1, 70]))]
            case "m":
                yield [event("model.failed", error={"code": "model_format", "fields": ["total"]})]
            case "k":
                yield [story.receipt(dice.choice(["applied", "not_applied"]), call, step=of_step)]


@pytest.fixture
def events_read(monkeypatch):
    read, between = [], BareLog.between

    def counted(*arguments):
        read.extend(found := between(*arguments))
        return found

    monkeypatch.setattr(BareLog, "between", counted)
    return read


def test_the_last_steps_are_those_of_the_whole_run(db, events_read):
    spared = 0
    with firstcause.open(db) as store:
        for seed in range(40):
            run_id = f"run-{seed}"
            for batch in any_events(seed):
                with suppress(firstcause.Refused):
                    store.append(run_id, batch)
            events = list(store.events(run_id, exact=True))
            assert store.transcript(run_id) == build_transcript(events), seed
            whole = len(events_read)
            for steps in (0, 1, 2, 5, 100):
                events_read.clear()
                expected = build_transcript(events, last_steps=steps)
                assert store.transcript(run_id, last_steps=steps) == expected, (seed, steps)
                spared += len({each.seq for each in events_read}) < whole
            events_read.clear()
    assert spared > 24


def test_a_worker_sends_what_the_log_gives_after_any_compaction(db):
    with firstcause.open(db) as store:
        for seed in (each for each in range(24, 48) if each % 3):
            for batch in any_events(seed):
                with suppress(firstcause.Refused):
                    store.append(f"run-{seed}", batch)
            events, replica = list(store.events(f"run-{seed}", exact=True)), Replica("r")
            format = FORMATS[seed // 3 % len(FORMATS)]
            for count, each in enumerate(events, 1):
                replica.add(each)
                assert replica.transcript.fields(format) == build_transcript(events[:count], format), seed
            for format in FORMATS:
                check(build_transcript(events, format), format)


def test_the_steps_that_a_summary_replaced_are_not_read(db, events_read):
    counts = []
    with firstcause.open(db) as store:
        for length in (40, 200):
            step = [called("lookup"), started(name="lookup"), succeeded()]
            compacted = event("history.compacted", summary="So far", keep_steps=2)
            store.append(f"run-{length}", [run_started(), said("Task"), *step * length, compacted, *step])
            events_read.clear()
            assert len(store.transcript(f"run-{length}")["messages"]) == 2 + 3 * 2
            counts.append(len(events_read))
    assert counts[0] == counts[1] < 60


@pytest.mark.parametrize("asks_again", [False, True])
def test_a_long_run_takes_no_more_events_than_a_short_one(db, events_read, asks_again):
    counts = []
    with firstcause.open(db) as store:
        for length in (40, 200):
            run_id, step = f"run-{length}", [called("lookup"), started(name="lookup"), succeeded()]
            opening = [run_started(), event("message.added", role="system", content="Rules"), said("Task")]
            store.append(run_id, [*opening, *step * length, *[said("More")] * asks_again, *step])
            events_read.clear()
            messages = store.transcript(run_id, last_steps=3)["messages"]
            assert [each["content"] for each in messages[:2]] == ["Rules", "Task"]
            counts.append(len(events_read))
    assert counts[0] == counts[1] < 60
