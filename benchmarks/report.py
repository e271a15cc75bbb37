"""Keeps the last figures, and writes docs/performance.md from them."""

import os
import platform
import re
import sqlite3
import subprocess
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

from pydantic import TypeAdapter

from benchmarks import page, work
from benchmarks.figures import Target, Trial
from benchmarks.page import Parts, Trials
from benchmarks.places import POSTGRESQL, SQLITE
from docs import markers
from tests.support.postgres import find_binaries

_ROOT = Path(__file__).resolve().parents[1]
PAGE = _ROOT / "docs" / "performance.md"
CHART = _ROOT / "docs" / "images" / "performance.svg"
# Kept so that a part which runs alone can redraw the whole page.
LAST = _ROOT / "benchmarks" / "figures.json"
LAST_TRIALS = _ROOT / "benchmarks" / "trials.json"
_PARTS, _TRIALS = TypeAdapter(Parts), TypeAdapter(Trials)
_PEERS = ("eventsourcing", "langgraph", "openai-agents", "dbos")


def last_figures() -> Parts:
    return _PARTS.validate_json(LAST.read_bytes()) if LAST.exists() else {}


def last_trials() -> Trials:
    return _TRIALS.validate_json(LAST_TRIALS.read_bytes()) if LAST_TRIALS.exists() else {}


def current_page() -> str:
    return page.filled(PAGE.read_text(encoding="utf-8"), last_figures(), last_trials())


def publish(new: Parts, order: Sequence[str]) -> None:
    from benchmarks.chart import draw

    known = last_figures() | new
    parts = {name: known[name] for name in order if name in known}
    LAST.write_bytes(_PARTS.dump_json(parts, indent=1, exclude_none=True) + b"\n")
    PAGE.write_text(current_page(), encoding="utf-8")
    if parts.keys() >= page.CHARTED:
        draw(parts["writers"].table, parts["long_run"].table, CHART)


def publish_trial(name: str, database: str, options: Sequence[str], counts: dict[str, int]) -> None:
    trials = last_trials()
    given = " ".join(option for option in options if option != "--publish")
    on = SQLITE if database == "sqlite" else POSTGRESQL
    trials.setdefault(name, {})[on] = Trial(options=given or "the defaults", counts=counts)
    LAST_TRIALS.write_bytes(_TRIALS.dump_json(trials, indent=1) + b"\n")
    PAGE.write_text(current_page(), encoding="utf-8")


def targets(found: Iterable[Target]) -> str:
    """For whoever runs the benchmark. The page shows no targets."""
    rows = (
        [
            each.measure,
            each.database,
            f"{each.bound} {each.goal:g}×",
            f"{each.ratio:.2f}×",
            "yes" if each.reached else "**no**",
        ]
        for each in found
    )
    return markers.table(["Measure", "On", "Target", "Measured", "Reached"], rows)


def machine() -> str:
    described = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.+)", described.read_text()) if described.exists() else []
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    postgres = subprocess.check_output([find_binaries() / "postgres", "--version"], text=True).split()[2]
    return (
        f"Measured on {os.cpu_count()} cores ({models[0] if models else platform.machine()}) with "
        f"{memory:.0f} GiB and {platform.system()}, which clients and database share. "
        f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}, PostgreSQL {postgres}; "
        f"{', '.join(f'{peer} {version(peer)}' for peer in _PEERS)}. The text is cut from {work.source()}."
    )
