"""python -m benchmarks.crashes [--kills N] [--database sqlite|postgres]

PostgreSQL is a scratch database on the server in FIRSTCAUSE_TEST_DB, or on one that is started for the run.
Prints one JSON line for each database, and exits with 1 if anything went wrong.
"""

import argparse
import itertools
import json
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import firstcause
from benchmarks import report
from benchmarks.crashes.databases import DATABASES, empty_store
from benchmarks.crashes.harness import POLICY, Harness
from benchmarks.crashes.scripts import SCRIPTS
from firstcause.recorder import receipts


def strike(harness, kills, every, races):
    for script in SCRIPTS:
        points = harness.boundaries_of(script)
        for stretch, at in points[harness.random.randrange(every) :: every]:
            harness.kill_once(script, stretch, at)
        # In a parallel step, another thread may be inside a transaction when the worker freezes.
        for stretch, at in [] if script.parallel else points[harness.random.randrange(every) :: every]:
            harness.freeze(script, stretch, at)
        for stretch, at in points[harness.random.randrange(every) :: every] if script.by_worker else []:
            harness.redeploy(script, stretch, at)
        for _ in range(races):
            harness.race(script)
        show_progress(harness)
    for script in itertools.takewhile(lambda _: harness.kills < kills, itertools.cycle(SCRIPTS)):
        before = harness.kills // 500
        harness.kill_again_and_again(script)
        if harness.kills // 500 > before:
            show_progress(harness)


def show_progress(harness):
    print(f"{harness.kills} kills, {len(harness.faults)} faults: {dict(harness.counts)}", file=sys.stderr)


def assume_nothing_was_applied(*_):
    """What a recorder without the receipt check does."""
    yield from ()
    return {"outcome": "not_applied"}


def measure(database, options):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        target = stack.enter_context(empty_store(database, folder))
        store = stack.enter_context(firstcause.open(target, policy=POLICY))
        began = time.monotonic()
        harness = Harness(store, folder, options.seed)
        if options.without_receipt_check:
            receipts._look_up = assume_nothing_was_applied
        strike(harness, options.kills, options.every, options.races)
        for fault, where in harness.faults[:20]:
            print(f"{database}: {fault}: {where}", file=sys.stderr)
        return {
            "database": database,
            "kills": harness.kills,
            **harness.counts,
            "boundaries": sum(len(harness.boundaries_of(script)) for script in SCRIPTS),
            "faults": Counter(fault for fault, _ in harness.faults),
            "seconds": round(time.monotonic() - began),
        }


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.crashes", description=__doc__.partition("\n")[2]
    )
    parser.add_argument("--database", choices=DATABASES, help="only this one")
    parser.add_argument("--kills", type=int, default=10_000, help="at least so many on each database")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="strike only each Nth boundary")
    parser.add_argument("--races", type=int, default=10, help="runs of each script that are raced")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--without-receipt-check", action="store_true", help="show that the harness can fail")
    parser.add_argument("--publish", action="store_true", help="write the counts into docs/performance.md")
    options = parser.parse_args()
    faults = 0
    for database in [options.database] if options.database else DATABASES:
        result = measure(database, options)
        print(json.dumps(result), flush=True)
        faults += len(result["faults"])
        if options.publish:
            counts = {name: result.get(name, 0) for name in ("kills", "freezes", "races", "redeploys")}
            report.publish_trial(
                "crashes", database, sys.argv[1:], counts | {"faults": result["faults"].total()}
            )
    sys.exit(1 if faults else 0)


if __name__ == "__main__":
    main()
