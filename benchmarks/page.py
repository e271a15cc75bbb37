"""What docs/performance.md shows of the figures. The rest of them stay in figures.json."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks.contenders import OURS
from benchmarks.figures import Figures, Table, Trial
from benchmarks.places import POSTGRESQL, SQLITE
from docs import markers

Parts = dict[str, Figures]
Trials = dict[str, dict[str, Trial]]

CHARTED = {"writers", "long_run"}
NOT_MEASURED = "Not measured."
_CHART = "![Steps a second, disk and time to load, for firstcause and its peers](images/performance.svg)"
_DATABASES = (SQLITE, POSTGRESQL)
_PEERS = ("eventsourcing", "LangGraph", "SQLiteSession", "DBOS")


class Comparison(NamedTuple):
    part: str
    our_row: str
    label: str
    less_is_better: bool = False


class Summary(NamedTuple):
    """The least and the greatest figure of a part, in the rows and columns that match these patterns."""

    part: str
    label: str
    rows: str = ""
    columns: str = ""


COMPARISONS = (
    Comparison("recorder", "`run.loop`", "`run.loop`"),
    Comparison("recorder", "`run_tools` and `ask`", "`run_tools` and `ask`"),
    Comparison("worker", "Milliseconds from a message to the model", "Reacting to a message", True),
    Comparison("worker", "Milliseconds from a decision to the tool", "Reacting to a decision", True),
    Comparison("writers", OURS, "Appending"),
    Comparison("long_run", OURS, "A long run", True),
)
SUMMARIES = (
    Summary("integrations", "Milliseconds added to a framework's step", ", step"),
    Summary("integrations", "Milliseconds added to a LangGraph chat's turn", ", turn"),
    Summary("proxy", "Milliseconds for an MCP call, direct", "^a .*direct"),
    Summary("proxy", "The same through the proxy", "^a .*proxy"),
    Summary("waiting", "Threads for 5,000 async runs that wait", "threads"),
    Summary("waiting", "Percent of a core for those runs", "Percent"),
    Summary("large", "Milliseconds for a query among 5,000,000 events", "^Events|^Runs", "5,000,000"),
    Summary("large", "Milliseconds for a console page there", "^Page", "5,000,000"),
    Summary("search", "Milliseconds for a search there", ", ms$", "5,000,000"),
    Summary("search", "Events that the first search indexes a second", "indexed"),
    Summary("search", "Bytes an event, for the search index", "^The index"),
    Summary("search", "Bytes an event, for all else", "^The rest"),
    Summary("usage", "Milliseconds to total 192,000 requests", "^(?!The first)", "192,000"),
    Summary("memory", "Peak megabytes of import, export or verify", "import|export|verify"),
    Summary("start", "Milliseconds for a short command", "firstcause"),
)
# The ratios of these parts compare a late step or a large store with an early or a small one.
_OF_GROWTH = ("long_loop", "growth", "large", "search", "usage", "memory")


def filled(page: str, parts: Parts, trials: Trials) -> str:
    sections: dict[str, Callable[[], str]] = {
        "machine": lambda: "\n\n".join(dict.fromkeys(figures.machine for figures in parts.values())),
        "ahead": lambda: ahead(parts),
        "chart": lambda: _CHART if parts.keys() >= CHARTED else "",
        "summaries": lambda: _summaries(parts),
        "scaling": lambda: _scaling(parts),
    }

    def text_of(name: str) -> str:
        if name in sections:
            return sections[name]()
        if name in trials:
            return markers.bullets(_trial(database, trial) for database, trial in trials[name].items())
        return table(parts[name].table) if name in parts else ""

    return markers.filled(page, lambda name: text_of(name) or NOT_MEASURED)


def number(value: float) -> str:
    if value >= 99.95:
        return f"{float(f'{value:.3g}'):,.0f}"
    return f"{value:.3g}"


def table(figures: Table) -> str:
    rows = (
        [name, *(number(row[column]) if column in row else "" for column in figures.columns)]
        for name, row in figures.rows.items()
    )
    return markers.table([figures.subject, *figures.columns], rows, "---:")


def ahead(parts: Parts) -> str:
    lines = [
        f"{each.label}, {column}: {peers}."
        for each in COMPARISONS
        if each.part in parts
        for column, peers in _peers_ahead(parts[each.part].table, each)
    ]
    return markers.bullets(lines) or "No peer is ahead."


def _peers_ahead(figures: Table, comparison: Comparison) -> Iterator[tuple[str, str]]:
    for column, ours in figures.rows[comparison.our_row].items():
        leads = {
            name.partition(":")[0]: ours / row[column] if comparison.less_is_better else row[column] / ours
            for name, row in figures.rows.items()
            if name.startswith(_PEERS) and column in row
        }
        best_first = sorted(leads.items(), key=lambda lead: -lead[1])
        if peers := "; ".join(f"{name} {lead:.2f}×" for name, lead in best_first if lead > 1):
            yield column, peers


def figures_of(summary: Summary, figures: Table, database: str) -> list[float]:
    return [
        value
        for name, row in figures.rows.items()
        for column, value in row.items()
        if re.search(summary.rows, name) and re.search(summary.columns, column) and database in column
    ]


def _summaries(parts: Parts) -> str:
    def span(values: list[float]) -> str:
        return "–".join(dict.fromkeys(map(number, [min(values), max(values)]))) if values else ""

    rows = (
        [each.label, *(span(figures_of(each, parts[each.part].table, name)) for name in _DATABASES)]
        + [f"`{each.part}`"]
        for each in SUMMARIES
        if each.part in parts
    )
    return markers.table(["Measure", *_DATABASES, "Part"], rows, "---:")


def _scaling(parts: Parts) -> str:
    ratios: dict[str, dict[str, str]] = {}
    for each in (ratio for name in _OF_GROWTH if name in parts for ratio in parts[name].targets):
        ratios.setdefault(each.measure, {})[each.database] = f"{each.ratio:.2f}×"
    rows = ([measure, *(row.get(name, "") for name in _DATABASES)] for measure, row in ratios.items())
    return markers.table(["Ratio", *_DATABASES], rows, "---:")


def _trial(database: str, trial: Trial) -> str:
    counts = ", ".join(f"{count:,} {name}" for name, count in trial.counts.items())
    return f"{database}: {counts} (`{trial.options}`)."
