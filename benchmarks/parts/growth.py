"""The cost of an append, of `state` and of reading a run's end, late in a run against early.

An append and `state` are timed over the 16 steps that follow, so that they include saving the run's state.
"""

import functools
import io
import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import redirect_stdout

import firstcause
from benchmarks import work
from benchmarks.figures import Figures, Setting, Table, interleaved, seconds, settle_heap
from firstcause.api.cli import main

EARLY, LATE = 10, 10_000
_SAMPLES, _STEPS_A_SAMPLE = 15, 16
_TRANSCRIPT, _SHOW = "`transcript(last_steps=5)`", "`show --last 20`"
_MOST_GROWTH = {"an append": 1.3, "`state`": 1.3, _TRANSCRIPT: 2, _SHOW: 2}


def measure(setting: Setting) -> Figures:
    late = setting.scaled(LATE, 2 * EARLY)
    samples = setting.scaled(_SAMPLES)
    figures = Figures(table=Table(subject="Microseconds"))
    for database in setting.databases:
        with setting.places.empty(database) as target, firstcause.open(target) as store:
            script = work.steps()
            old = _run_of(store, script, late)
            ends = _times_to_read_the_end(
                store, target, {EARLY: _run_of(store, script, EARLY), late: old}, samples
            )
            times = _times(store, script, late, old, samples)
        medians = {key: statistics.median(each) for key, each in times.items()} | ends
        for action, most in _MOST_GROWTH.items():
            before, after = medians[action, EARLY], medians[action, late]
            figures.table.put(f"{action} at step {EARLY}", database, before * 1e6)
            figures.table.put(f"{action} at step {late:,}", database, after * 1e6)
            measure = f"Time of {action} at step {late:,}, against step {EARLY}"
            figures.aim(measure, database, after / before, "at most", most)
    return figures


def _run_of(store: firstcause.Store, script: Iterator[work.Step], length: int) -> str:
    store.append(run_id := work.new_run_id(), work.opening())
    for _ in range(length):
        store.append(run_id, [event for events in next(script).commits() for event in events])
    return run_id


def _times_to_read_the_end(
    store: firstcause.Store, target: str, runs: dict[int, str], samples: int
) -> dict[tuple[str, int], float]:
    def show(run_id: str) -> None:
        with redirect_stdout(io.TextIOWrapper(io.BytesIO())):
            if main(["show", run_id, "--last", "20", "--db", target]):
                raise RuntimeError(f"could not show {run_id}")

    times = {}
    for action, read in {_TRANSCRIPT: functools.partial(store.transcript, last_steps=5), _SHOW: show}.items():
        trials = {
            run_id: functools.partial(seconds, functools.partial(read, run_id)) for run_id in runs.values()
        }
        medians = interleaved(trials, samples)
        times |= {(action, age): medians[run_id] for age, run_id in runs.items()}
    return times


def _times(
    store: firstcause.Store, script: Iterator[work.Step], late: int, old: str, samples: int
) -> dict[tuple[str, int], list[float]]:
    """A young run and the old one take steps in turn, for long enough that each saves its state."""
    times = defaultdict(list)
    settle_heap()
    for _ in range(samples):
        runs = {EARLY: _run_of(store, script, EARLY), late: old}
        spent: dict[tuple[str, int], float] = defaultdict(float)
        for _ in range(_STEPS_A_SAMPLE):
            step = next(script)
            for age, run_id in runs.items():
                for events in step.commits():
                    spent["an append", age] += seconds(functools.partial(store.append, run_id, events)) / 2
                spent["`state`", age] += seconds(functools.partial(store.state, run_id))
        for key, total in spent.items():
            times[key].append(total / _STEPS_A_SAMPLE)
    return times
