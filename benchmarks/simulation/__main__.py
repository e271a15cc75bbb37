"""python -m benchmarks.simulation [--scenarios N] [--seed FIRST] [--way WAY] [--database sqlite|postgres]

Prints the stories of the first faults, and then one JSON line of counts. Exits with 1 if there was a fault.
PostgreSQL is a scratch database on the server in FIRSTCAUSE_TEST_DB, or on one that is started for the run.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

from benchmarks import report
from benchmarks.crashes.databases import DATABASES, empty_store
from benchmarks.frameworks import NO_TELEMETRY
from benchmarks.simulation.pool import results_of
from benchmarks.simulation.ways import MIX

_MEMORY = "/dev/shm"
_COMMAND = "python -m benchmarks.simulation"


def simulate(options, target):
    seeds = defaultdict(list)
    for seed in range(options.seed, options.seed + options.scenarios):
        seeds[options.way or MIX[seed % len(MIX)]].append(seed)
    began, moves, faults, ways = time.monotonic(), Counter(), Counter(), {}
    for way in sorted(seeds, key=MIX.index):
        way_began, found, failing = time.monotonic(), Counter(), []
        for result in results_of(way, seeds[way], target, options.processes):
            moves.update(result.moves)
            found.update(result.faults)
            failing += [result.seed] if result.faults else []
            if options.scenarios == 1 or any(found[kind] <= options.stories for kind in result.faults):
                replay = (
                    f"{_COMMAND} --way {way} --seed {result.seed} --scenarios 1 --database {options.database}"
                )
                print(f"\n{replay}\n{result.story}", file=sys.stderr)
        faults += found
        ways[way] = {"scenarios": len(seeds[way]), "failing": len(failing), "faults": found}
        ways[way] |= {"first failing seeds": failing[:20], "seconds": round(time.monotonic() - way_began, 1)}
        print(f"{way}: {len(failing)} of {len(seeds[way])} scenarios failed", file=sys.stderr)
    return {
        "database": options.database,
        "scenarios": options.scenarios,
        "failing": sum(way["failing"] for way in ways.values()),
        "faults": faults,
        "ways": ways,
        "moves": dict(sorted(moves.items())),
        "seconds": round(time.monotonic() - began),
    }


def main():
    parser = argparse.ArgumentParser(prog=_COMMAND, description=__doc__.partition("\n")[2])
    parser.add_argument("--scenarios", type=int, default=20_000, help="one alone always tells its story")
    parser.add_argument("--seed", type=int, default=0, help="of the first scenario; the next has one more")
    parser.add_argument("--way", choices=dict.fromkeys(MIX), help="play every scenario this way")
    parser.add_argument("--database", choices=DATABASES, default="sqlite")
    # Workers spend some of their time waiting, so one more process keeps the cores busy.
    parser.add_argument("--processes", type=int, default=(os.cpu_count() or 1) + 1)
    parser.add_argument("--stories", type=int, default=1, help="to tell for each way and kind of fault")
    parser.add_argument("--publish", action="store_true", help="write the counts into docs/performance.md")
    options = parser.parse_args()
    if options.scenarios < 1 or options.processes < 1:
        parser.error("--scenarios and --processes must be 1 or more")
    os.environ.update(NO_TELEMETRY, PYDANTIC_AI_NO_BANNER="1")
    with (
        tempfile.TemporaryDirectory(dir=_MEMORY if os.path.isdir(_MEMORY) else None) as folder,
        empty_store(options.database, Path(folder)) as target,
    ):
        counts = simulate(options, target)
    print(json.dumps(counts))
    if options.publish:
        shown = {"scenarios": counts["scenarios"], "with a fault": counts["failing"]}
        report.publish_trial("simulation", options.database, sys.argv[1:], shown)
    sys.exit(1 if counts["failing"] else 0)


if __name__ == "__main__":
    main()
