"""The stores that the features work on: one of a few long runs, and one of many short ones."""

from dataclasses import dataclass
from pathlib import Path

import firstcause
from benchmarks import work
from benchmarks.copies import catch_up
from benchmarks.features import agent
from firstcause.api.local.store import LocalStore

TRIALS = 3
"""A feature may use a run up, as erasure does, so each trial has its own."""
SHORT_RUN_STEPS = 8
# By the last digit of a short run's number. The others complete.
_LAST_TOOLS = {0: "refund", 1: "load_customer", 6: "load_customer"}


@dataclass(frozen=True)
class Subject:
    """What one trial works on."""

    run: str
    other: str
    """A run that is like it until halfway."""
    step: int
    """The run's last, in which its call `last` waits for approval."""
    seq: int
    export: Path
    """Of such a run, which the store lacks."""
    folder: Path
    """For whatever the trial writes."""
    webhook: str


def long_runs(store: LocalStore, steps: int) -> None:
    for trial in range(TRIALS):
        agent.record(store, f"run-{trial}", work.some_steps(steps), "refund")
    half = steps // 2
    agent.record(store, "other", work.some_steps(half) + work.some_steps(steps - half, steps), "refund")
    catch_up(store)


def exports_of_long_runs(folder: Path, steps: int) -> list[Path]:
    files = [folder / f"away-{trial}.jsonl" for trial in range(TRIALS)]
    with firstcause.open(folder / "away.db") as store:
        for file in files:
            agent.record(store, file.stem, work.some_steps(steps), "refund")
            file.write_text("".join(store.export(file.stem)), encoding="utf-8")
    return files


def short_runs(store: LocalStore, count: int) -> None:
    """Two in ten fail, and one in ten waits for approval. No index has read them yet."""
    for number in range(count):
        steps = work.some_steps(SHORT_RUN_STEPS, number * SHORT_RUN_STEPS)
        agent.record(store, f"run-{number}", steps, _LAST_TOOLS.get(number % 10))
