"""Plays the scenarios of one way, in processes that are forked once its framework is imported."""

import gc
import importlib
import logging
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import firstcause
from benchmarks.crashes.world import Boundaries
from benchmarks.simulation.judge import faults_in
from benchmarks.simulation.play import Play
from benchmarks.simulation.scenario import draw
from benchmarks.simulation.story import story_of
from benchmarks.simulation.ways import NEED_NEW_CALL_IDS

POLICY = firstcause.Policy(backoff_s=0.0)
_stage = None
"""This process's way, store and boundaries."""


@dataclass
class Result:
    seed: int
    faults: list[str]
    moves: Counter
    story: str


def results_of(way, seeds, target, processes):
    module = importlib.import_module(f"benchmarks.simulation.ways.{way}")
    firstcause.open(target).close()
    with ProcessPoolExecutor(
        min(processes, len(seeds)), get_context("fork"), initializer=_set_the_stage, initargs=(module, target)
    ) as pool:
        yield from pool.map(_result_of, seeds, chunksize=5)


def _set_the_stage(way, target):
    global _stage
    logging.disable(logging.ERROR)  # the frameworks log each failure of a tool
    if isinstance(target, Path):  # a SQLite file has one writer at a time
        target = target.with_stem(f"runs-{os.getpid()}")
    store, boundaries = firstcause.open(target, policy=POLICY), Boundaries()
    boundaries.surround_writes_to(store)
    _stage = way, store, boundaries
    gc.freeze()


def _result_of(seed):
    scenario = draw(seed)
    scenario.reuses_call_ids &= not _stage[0].__name__.endswith(NEED_NEW_CALL_IDS)
    if hasattr(_stage[0], "send"):  # to `send`, a message without an id is always a new one
        scenario.queues_messages = scenario.has_message_ids = True
    entries = Play(scenario, *_stage).run().entries
    faults = faults_in(scenario, entries)
    moves = Counter(move for entry in entries for move in _moves_in(entry))
    return Result(seed, [fault.kind for fault in faults], moves, story_of(scenario, entries, faults))


def _moves_in(entry):
    """What is counted, to show that the scenarios reach what they are meant to."""
    match entry.kind:
        case "request":
            yield from ["writes"] * entry.made
            yield from ["failures after acting" if entry.made else "other failures"] * bool(entry.failure)
        case "reply":
            yield from ["cut-off replies"] * entry.is_cut_off
        case "ending":
            yield f"workers {entry.how}"
        case "decision" | "receipt" | "cancel" | "reopen" | "fork":
            yield "late resends" if entry.is_late else f"{entry.kind}s"
        case "deadline" | "rival":
            yield f"{entry.kind}s"
