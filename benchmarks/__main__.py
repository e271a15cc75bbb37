"""Measures firstcause beside its peers, and writes the figures into docs/performance.md."""

import argparse
import importlib
import os
import sys
import time

from benchmarks import page, report
from benchmarks.figures import Setting
from benchmarks.places import POSTGRESQL, SQLITE, Places

PARTS = (
    "recorder",
    "long_loop",
    "waiting",
    "worker",
    "chats",
    "integrations",
    "proxy",
    "writers",
    "profile",
    "long_run",
    "disk",
    "growth",
    "features",
    "large",
    "usage",
    "search",
    "service",
    "imports",
    "memory",
    "start",
    "masking",
)
_DATABASES = {"sqlite": SQLITE, "postgres": POSTGRESQL}
# Set before any peer is imported: none may report to anyone, or be pointed anywhere by the caller's shell.
_NO_TELEMETRY = {
    "DBOS__CLOUD": "false",
    "DO_NOT_TRACK": "1",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}
_CALLERS_SETTINGS = ("FIRSTCAUSE_", "DBOS", "LANGCHAIN_", "LANGSMITH_", "OTEL_")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--scale", type=float, default=1, help="a share of the full sizes, such as 0.1")
    parser.add_argument("--db", choices=_DATABASES, help="one database alone")
    parser.add_argument("--peer", action="append", default=[], help="only the peers with this in their name")
    parser.add_argument("--render", action="store_true", help="write the page from the last figures")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"no part is named {', '.join(sorted(unknown))}: choose from {', '.join(PARTS)}")
    if not 0 < given.scale <= 1:
        parser.error("--scale is above 0 and at most 1")
    if given.render:
        report.publish({}, PARTS)
        return
    for name in [name for name in os.environ if name.startswith(_CALLERS_SETTINGS)]:
        del os.environ[name]
    os.environ.update(_NO_TELEMETRY)

    databases = [_DATABASES[given.db]] if given.db else list(_DATABASES.values())
    in_full = given.scale == 1 and not given.db and not given.peer
    for part in given.parts or PARTS:
        print(f"Measuring {part}", file=sys.stderr)
        start = time.monotonic()
        with Places() as places:
            measure = importlib.import_module(f"benchmarks.parts.{part}").measure
            figures = measure(Setting(places, databases, given.scale, given.peer))
        if figures.details:
            print(page.table(figures.details), end="\n\n")
        print(page.table(figures.table), report.targets(figures.targets), sep="\n\n", flush=True)
        print(f"Took {time.monotonic() - start:.0f} s\n", file=sys.stderr)
        if in_full:
            figures.machine = report.machine()
            report.publish({part: figures}, PARTS)
    if not in_full:
        print("A narrowed run leaves the docs as they are.", file=sys.stderr)


if __name__ == "__main__":
    main()
