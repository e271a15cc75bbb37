"""python -m benchmarks.frameworks [--trials N] [FRAMEWORK ...]

Prints a Markdown table of how often one approved refund was paid. Exits with 1 if, with firstcause, any
trial did not pay exactly once and finish.
"""

import argparse
import importlib
import os
import sys
import tempfile
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from benchmarks.frameworks import NO_TELEMETRY
from benchmarks.frameworks.trial import ANSWER, Trial, wait_until

PACKAGES = {
    "phaseo": "phaseo-agent-sdk",
    "openai_agents": "openai-agents",
    "pydantic_ai": "pydantic-ai-slim",
    "langgraph": "langgraph",
    "langchain": "langchain",
}
RUNTIMES = {"dbos": "dbos", "temporal": "temporalio"}
"""Durable runtimes, which are used instead of firstcause. They run only when named."""


def killed_after_paying(trial, approve):
    os.waitpid(replace(trial, fault="kill").in_a_process(approve), 0)
    if len(trial.notes("ledger")) != 1:
        raise RuntimeError(f"the worker ended before the refund: {trial.notes('endings')}")
    return [trial.in_a_process(approve)]


def both_at_once(trial, approve):
    return [replace(trial, fault="meet").in_a_process(approve) for _ in range(2)]


def second_during_the_refund(trial, approve):
    first = replace(trial, fault="hold").in_a_process(approve)
    wait_until(lambda: trial.notes("ledger"))
    return [first, replace(trial, fault="hold").in_a_process(approve)]


SCENARIOS = {
    "`kill -9` after the refund": killed_after_paying,
    "Two resume at once": both_at_once,
    "One resumes during the refund": second_during_the_refund,
}


def refunds_in(framework, scenario, is_recorded):
    """How often it paid, whether any worker finished, and how the others ended."""
    with tempfile.TemporaryDirectory(prefix="firstcause-frameworks-") as folder:
        trial = Trial(Path(folder), is_recorded=is_recorded)
        os.waitpid(trial.in_a_process(framework.start), 0)
        if trial.notes("endings") != ["None"] or trial.notes("ledger"):
            raise RuntimeError(f"the run did not pause for its approval: {trial.notes('endings')}")
        for name in ("endings", "left"):
            (trial.folder / name).unlink()
        for pid in scenario(trial, framework.approve):
            os.waitpid(pid, 0)
        endings = trial.notes("endings")
        return len(trial.notes("ledger")), ANSWER in endings, [each for each in endings if each != ANSWER]


def cell(outcomes):
    counts = Counter(f"{paid}" if finished else f"{paid}, unfinished" for paid, finished, _ in outcomes)
    return (
        next(iter(counts))
        if len(counts) == 1
        else "; ".join(f"{k} ({n}×)" for k, n in sorted(counts.items()))
    )


def cells_alone(runtime, trials):
    with getattr(runtime, "server", nullcontext)():
        return [
            cell([refunds_in(runtime, scenario, False) for _ in range(trials)])
            for scenario in SCENARIOS.values()
        ]


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("frameworks", nargs="*", metavar="FRAMEWORK", help=", ".join(PACKAGES | RUNTIMES))
    parser.add_argument("--trials", type=int, default=5)
    given = parser.parse_args()
    if given.trials < 1 or not set(given.frameworks) <= (PACKAGES | RUNTIMES).keys():
        parser.error(f"give at least 1 trial, and frameworks out of {', '.join(PACKAGES | RUNTIMES)}")
    for name in [name for name in os.environ if name.startswith("DBOS")]:  # they could name a conductor
        del os.environ[name]
    os.environ.update(NO_TELEMETRY)
    importlib.import_module("firstcause.api.local.store")  # once, for every forked worker

    print("| Refunds paid, alone → with firstcause |", " | ".join(SCENARIOS), "|")
    print("|---" * (len(SCENARIOS) + 1) + "|", flush=True)
    is_right = True
    for name in given.frameworks or PACKAGES:
        framework, cells = importlib.import_module(f"benchmarks.frameworks.with_{name}"), []
        if name in RUNTIMES:
            print(
                f"| {RUNTIMES[name]} {version(RUNTIMES[name])} |",
                " | ".join(cells_alone(framework, given.trials)),
                "|",
                flush=True,
            )
            continue
        for title, scenario in SCENARIOS.items():
            alone, recorded = (
                [refunds_in(framework, scenario, is_recorded) for _ in range(given.trials)]
                for is_recorded in (False, True)
            )
            is_right &= all(outcome[:2] == (1, True) for outcome in recorded)
            cells.append(f"{cell(alone)} → **{cell(recorded)}**")
            others = [dict(Counter(e for *_, ended in side for e in ended)) for side in (alone, recorded)]
            print(f"{name}, {title}: other endings {others[0]} → {others[1]}", file=sys.stderr)
        print(f"| {PACKAGES[name]} {version(PACKAGES[name])} |", " | ".join(cells), "|", flush=True)
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
