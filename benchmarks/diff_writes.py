"""How often the first write that `diff` names departs from the task's expected actions, on tau-bench airline.

    python -m benchmarks.diff_writes [FILE] [--tasks even|odd]

Each failed run is compared with the first passing run of its task. The expected actions are tau-bench's own,
and `diff` never sees them.
"""

import argparse
import json
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import firstcause
from benchmarks.work import DATA
from firstcause.api.importers.files import import_files
from firstcause.projections.diff.views import CallPair, ComparedCall, Diff

WRITES = ("book_*", "cancel_*", "send_*", "update_*")
POLICY = firstcause.Policy(tools=dict.fromkeys(WRITES, "write") | {"*": "read"})

Trial = dict[str, Any]


def action_of(name: str, arguments: Any) -> str:
    """A model may repeat a flight's price or route, which the airline's tools do not read."""
    if "flights" in arguments:
        flights = [[each.get("flight_number"), each.get("date")] for each in arguments["flights"]]
        arguments = arguments | {"flights": flights}
    return json.dumps([name, arguments], sort_keys=True)


def took_effect(call: ComparedCall | None) -> bool:
    return call is not None and call.effect != "read" and call.outcome == "succeeded"


def verdict_on(pair: CallPair | None, diff: Diff, trial: Trial) -> str:
    if pair is None:
        return "names no write"
    expected = Counter(action_of(each["name"], each["kwargs"]) for each in trial["info"]["task"]["actions"])
    made = Counter(
        action_of(each.call.tool, each.call.arguments)
        for each in diff.pairs
        if each.call and took_effect(each.call)
    )
    if (
        pair.call
        and took_effect(pair.call)
        and action_of(pair.call.tool, pair.call.arguments) in made - expected
    ):
        return "departs: made, and not expected"
    other = pair.other
    if other and took_effect(other) and action_of(other.tool, other.arguments) in expected - made:
        return "departs: expected, and not made"
    return "does not depart"


def stored(store: firstcause.Store, trial: Trial, folder: Path) -> str:
    file = folder / f"task-{trial['task_id']}-trial-{trial['trial']}.json"
    file.write_text(json.dumps(trial["traj"]))
    [imported] = import_files(store, [file])
    return str(vars(imported)["run_id"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=DATA / "tau-airline/gpt-4o-airline.json")
    parser.add_argument("--tasks", choices=["even", "odd"], help="Only half of the tasks, by their number.")
    options = parser.parse_args()
    trials = json.loads(options.file.read_text())
    if options.tasks:
        trials = [each for each in trials if each["task_id"] % 2 == (options.tasks == "odd")]
    passing = {each["task_id"]: each for each in reversed(trials) if each["reward"] == 1}
    failed = [each for each in trials if each["reward"] != 1 and each["task_id"] in passing]
    verdicts: Counter[str] = Counter()
    first_calls = 0
    with (
        tempfile.TemporaryDirectory() as name,
        firstcause.open(Path(name, "runs.db"), policy=POLICY) as store,
    ):
        for trial in failed:
            diff = store.diff(
                *(stored(store, each, Path(name)) for each in (trial, passing[trial["task_id"]]))
            )
            verdicts[verdict_on(diff.first_write, diff, trial)] += 1
            first_calls += verdict_on(diff.divergence, diff, trial).startswith("departs")
    print(f"{len(failed)} failed runs have a passing run of their task. The first write that differs:")
    for verdict, count in sorted(verdicts.items()):
        print(f"{count:4}  {verdict}")
    print(f"The first call that differs is a write that departs in {first_calls}.")


if __name__ == "__main__":
    main()
