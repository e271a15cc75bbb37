"""A seal of format 1 that sums runs up. Release 0.1.0 made the one in `dated_seal.json`, of `SEALED`."""

import hashlib
import io
from pathlib import Path

import pytest

from firstcause.api.seals import load_seal
from firstcause.eventstore.records import Record
from firstcause.projections.proof.heads import Head
from firstcause.projections.proof.seals import SealCheck


def recorded(run_id, seq, type, time):
    hash = hashlib.sha256(f"{run_id} {seq} {type}".encode()).digest()
    return Record("default", run_id, seq, "e", type, 1, *[None] * 5, time, None, hash=hash)


def runs(prefix, count, began):
    """Every third of the first 800 is put under a hold."""
    types = ("run.started", "run.completed", "hold.placed")
    return [
        [
            recorded(f"{prefix}{n}", seq, type, began + 10 * n + seq)
            for seq, type in enumerate(types[: 2 + (n % 3 == 0 and n < 800)], 1)
        ]
        for n in range(count)
    ]


def erased(some, lag):
    """By a host whose clock dates the erasure `lag` after each run's last event."""
    return [
        [*run, recorded(run[0].run_id, len(run) + 1, "run.erased", run[-1].recorded_at + lag)] for run in some
    ]


SEALED = runs("r", 1400, began=100_000)
OLDER, AS_OLD = runs("older", 400, began=0), runs("other", 400, began=106_000)
HISTORIES = {
    "as it was": SEALED,
    "erased later": erased(SEALED, 10**9),
    "erased by a slow clock": erased(SEALED, 0),
    "erased by a clock that is a little slow": SEALED[:800] + erased(SEALED[800:], 1),
    "others before and after": AS_OLD + SEALED + OLDER,
    "others among the listed": SEALED[:400] + AS_OLD + SEALED[400:] + OLDER,
    "older ones among the summed up": SEALED[:900] + OLDER + SEALED[900:],
    "restored backwards behind others": AS_OLD + SEALED[::-1],
    "restored in parts, then erased": erased(SEALED[:900] + OLDER + SEALED[900:], 0),
}


def problems(history):
    check = SealCheck(load_seal(Path(__file__).with_name("dated_seal.json")), io.BytesIO())
    by_id = {run[0].run_id: run for run in history}
    for run in history:
        for record in run:
            check.see(record)

    def find_nearest(heads):
        return [Head.at(by_id[each.run_id][: each.seq][-1]) for each in heads if each.run_id in by_id]

    return [(problem.run_id, problem.seq) for problem in check.problems(find_nearest)]


@pytest.mark.parametrize("history", HISTORIES.values(), ids=HISTORIES)
def test_an_untouched_history_passes_and_a_touched_one_is_named(history):
    assert problems(history) == []
    touched = {
        "r700": [],
        "r800": SEALED[800][:1],
        "r1000": [SEALED[1000][0], recorded("r1000", 2, "run.failed", SEALED[1000][1].recorded_at)],
    }
    history = [kept for run in history if (kept := touched.get(run[0].run_id, run))]
    assert sorted(problems(history)) == [("r1000", 2), ("r700", 1), ("r800", 2)]


def test_it_fails_when_more_runs_are_gone_than_it_can_name():
    assert (None, None) in problems(SEALED[:900] + AS_OLD)
