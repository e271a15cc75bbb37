"""`import` and `append`."""

import glob
import os
import sys
from collections import Counter
from contextlib import nullcontext
from typing import Annotated, Any

import typer

from firstcause.api import narration
from firstcause.api.cli.context import Cli
from firstcause.api.cli.events import masked, print_event
from firstcause.api.cli.options import RunId
from firstcause.api.cli.output import Span
from firstcause.api.cli.progress import progress
from firstcause.api.importers.records import CountedBytes, NotJson, TooLarge, values_in
from firstcause.eventstore.errors import RefusalCode, Refused

STDIN = "-"
_FAULTS_SHOWN = 20
_FAULTS_SHOWN_OF_A_FILE = 5


def import_(
    cli: Cli,
    files: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="A file, a folder, or - for standard input.")
    ],
) -> None:
    """Import agent sessions, chat histories, traces or an export. Importing twice adds nothing."""
    from firstcause.api.importers.files import Broken, Skipped, import_files
    from firstcause.api.importers.formats import FORMAT_NAMES

    paths = [path for file in files for path in _expanded(file)]
    if not any(path == STDIN or os.path.exists(path) for path in paths):
        raise Refused("not_found", f"there is no file {paths[0]}")
    totals: Counter[str] = Counter()
    broken: Counter[str] = Counter()
    skipped: list[Skipped] = []
    example = None
    with progress(cli.err, "Importing", "bytes") as report:
        for result in import_files(cli.open(create=True), paths, report):
            if isinstance(result, Broken):
                totals["broken"] += 1
                broken[result.file] += 1
                if broken[result.file] <= _FAULTS_SHOWN_OF_A_FILE and totals["shown"] < _FAULTS_SHOWN:
                    totals["shown"] += 1
                    cli.err.clear_progress()
                    cli.err.line("firstcause: ", str(result))
                continue
            if isinstance(result, Skipped):
                skipped.append(result)
                continue
            totals["children" if result.parent else "runs"] += 1
            totals.update(calls=result.calls, errors=result.errors, known=not result.new)
            if example is None or result.errors > example.errors:
                example = result
            if cli.json:
                if cli.out.is_terminal:
                    cli.err.clear_progress()
                cli.out.json(result)
    if unshown := totals["broken"] - totals["shown"]:
        cli.err.line("firstcause: ", f"and {narration.counted(unshown, 'more broken record')}")
    is_all_skipped = skipped and not (example or broken)
    if is_all_skipped:
        cli.err.line("firstcause: ", f"{skipped[0].file}: {skipped[0].cause}. Import reads {FORMAT_NAMES}")
    elif skipped and cli.json:
        cli.err.line("firstcause: ", _passed_over(len(skipped)))
    if not cli.json:
        cli.out.line(_in_words(totals, len(skipped)))
        if example:
            cli.out.line()
            commands = [cli.command("runs"), cli.command("show", ids=[example.run_id])]
            if example.errors:
                commands += [cli.command("why", ids=[example.run_id]), cli.command("why")]
            for command in commands:
                cli.out.line("  ", Span(command, "name"))
    if broken or is_all_skipped:
        raise typer.Exit(1)


def _expanded(file: str) -> list[str]:
    """Windows shells leave wildcards to the program."""
    return [file] if os.name != "nt" or os.path.exists(file) else sorted(glob.glob(file)) or [file]


def _in_words(totals: Counter[str], skipped: int) -> str:
    runs, calls, errors = (narration.counted(totals[f"{noun}s"], noun) for noun in ("run", "call", "error"))
    if totals["children"]:
        runs += f" and {narration.counted(totals['children'], 'child run')},"
    is_any = totals["runs"] or totals["children"]
    words = f"Imported {runs} with {calls} and {errors}." if is_any else "Imported nothing."
    if totals["known"]:
        words += f" The store already held {totals['known']:,} of the runs."
    if totals["broken"]:
        words += f" Left out {narration.counted(totals['broken'], 'broken record')}."
    if skipped:
        words += f" {_passed_over(skipped)}"
    return words


def _passed_over(count: int) -> str:
    return f"Passed over {narration.counted(count, 'file')} with nothing that import reads."


def append(
    cli: Cli,
    run: RunId,
    file: Annotated[
        str, typer.Argument(metavar="[FILE]", help="An event, an array or JSON Lines. Else standard input.")
    ] = STDIN,
    expected_seq: Annotated[
        int | None, typer.Option(min=0, metavar="SEQ", help="Refuse unless this is the run's last event.")
    ] = None,
    epoch: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Of the worker that holds the run.")
    ] = None,
) -> None:
    """Append events to a run: all of them, or none."""
    if file == STDIN and sys.stdin.isatty():
        raise typer.BadParameter("name a file, or pipe the events in", param_hint="FILE")
    events = _events_in(file)
    begins = isinstance(events[0], dict) and events[0].get("type") == "run.started"
    for event in map(masked, cli.open(create=begins).append(run, events, expected_seq, epoch)):
        cli.print(event, lambda event: print_event(cli.out, event, with_run=False))


def _events_in(file: str) -> list[Any]:
    name = "standard input" if file == STDIN else file
    events = []
    with nullcontext(sys.stdin.buffer) if file == STDIN else open(file, "rb") as stream:
        for found in values_in(CountedBytes(stream), all_events=True):
            if isinstance(found, NotJson):
                code: RefusalCode = "too_large" if isinstance(found, TooLarge) else "invalid_event"
                raise Refused(code, f"{name}, {found.position}: {found.cause}")
            events += found.value if isinstance(found.value, list) else [found.value]
    if not events:
        raise Refused("invalid_event", f"{name} holds no event")
    return events
