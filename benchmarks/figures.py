"""What a part of the benchmark is given, and what it gives back."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, TypeVar

from pydantic import BaseModel

from benchmarks.places import Places

Key = TypeVar("Key")


@dataclass(frozen=True)
class Setting:
    places: Places
    databases: list[str]
    scale: float
    only: list[str]
    """Words that pick among the contenders. None picks all."""

    def scaled(self, size: int, least: int = 1) -> int:
        return max(round(size * self.scale), least)


class Target(BaseModel):
    measure: str
    database: str
    ratio: float
    bound: Literal["at least", "at most"]
    goal: float

    @property
    def reached(self) -> bool:
        return self.ratio >= self.goal if self.bound == "at least" else self.ratio <= self.goal


class Table(BaseModel):
    subject: str
    rows: dict[str, dict[str, float]] = {}
    """By the row's name, and then the column's."""

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows.values() for column in row))

    def put(self, row: str, column: str, value: float) -> None:
        self.rows.setdefault(row, {})[column] = float(f"{value:.4g}")


class Figures(BaseModel):
    table: Table
    details: Table | None = None
    """Printed and kept, but too long for the page."""
    targets: list[Target] = []
    machine: str = ""

    def aim(
        self, measure: str, database: str, ratio: float, bound: Literal["at least", "at most"], goal: float
    ) -> None:
        self.targets.append(
            Target(measure=measure, database=database, ratio=round(ratio, 2), bound=bound, goal=goal)
        )


class Trial(BaseModel):
    """One run of the crash test or the simulation, on one database."""

    options: str
    counts: dict[str, int]


def interleaved(trials: Mapping[Key, Callable[[], float]], rounds: int) -> dict[Key, float]:
    """The median of each trial. They take turns, in an order that rotates, so a slow spell hits them all."""
    keys = list(trials)
    results: dict[Key, list[float]] = {key: [] for key in keys}
    for turn in range(rounds):
        for key in keys[turn % len(keys) :] + keys[: turn % len(keys)]:
            results[key].append(trials[key]())
    return {key: statistics.median(values) for key, values in results.items()}


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def settle_heap() -> None:
    """So that no contender pays for collecting the modules, or the garbage, of another."""
    gc.collect()
    gc.freeze()
