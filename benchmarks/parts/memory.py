"""The peak memory of the commands that pass over a whole store.

It is the peak resident memory of each command's process, on runs of 20 steps that `import` reads from JSON
Lines.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.figures import Figures, Setting, Table
from benchmarks.work import TASK, some_steps
from tests.support.service import COMMAND

# Enough that a command which held the whole store would stand out from what the interpreter takes.
RUNS, RUN_STEPS = 200, 20
# A child starts out with its parent's peak, so the parent has to be a small process.
_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def measure(setting: Setting) -> Figures:
    figures = Figures(table=Table(subject="Megabytes"))
    few = setting.scaled(RUNS)
    for database in setting.databases:
        small, large = (_peaks(setting, database, runs) for runs in (few, 10 * few))
        for name in small:
            figures.table.put(f"`{name}`", f"{database}, {few:,} runs", small[name])
            figures.table.put(f"`{name}`", f"{database}, {10 * few:,} runs", large[name])
        worst = max(large[name] / small[name] for name in small)
        figures.aim("Peak memory at ten times the size, the worst command", database, worst, "at most", 1.5)
    return figures


def _peaks(setting: Setting, database: str, runs: int) -> dict[str, float]:
    with setting.places.empty(database) as target, tempfile.TemporaryDirectory() as folder:
        histories = Path(folder, "histories.jsonl")
        with histories.open("w") as lines:
            for number in range(runs):
                steps = some_steps(RUN_STEPS, number * RUN_STEPS)
                messages = [message for step in steps for message in step.messages()]
                print(json.dumps({"messages": [{"role": "user", "content": TASK}, *messages]}), file=lines)
        # A store of no runs first, so that the peak of `import` is not that of the migration.
        _peak(["migrate", "--db", target])
        commands = (["import", str(histories)], ["export"], ["verify"], ["rebuild"], ["tail", "--no-follow"])
        return {command[0]: _peak([*command, "--db", target, "--json"]) for command in commands}


def _peak(arguments: list[str]) -> float:
    return int(subprocess.check_output([sys.executable, "-c", _PEAK, COMMAND, *arguments])) / 1e6
