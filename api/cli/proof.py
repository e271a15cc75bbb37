"""`verify`, `seal`, `export`, `adopt` and `rebuild`."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Annotated, Unpack

import typer
from pydantic import ValidationError

from firstcause.api.cli.context import Cli
from firstcause.api.cli.filters import RunFilters
from firstcause.api.cli.options import Actor, Labels, RunId, labels_of, login_name, text_option
from firstcause.api.cli.output import Span
from firstcause.api.cli.progress import progress
from firstcause.api.importers.verify import verify_export
from firstcause.api.narration import counted
from firstcause.eventstore.errors import describe
from firstcause.projections.proof.views import ExportQuery, Rebuilt, Verification

RunIds = Annotated[list[str] | None, typer.Argument(metavar="[RUN]...", help="By default, every run.")]
NeededReason = Annotated[str, text_option("--reason", "Why. It stays in the log for good.", "TEXT")]


def verify(
    cli: Cli,
    export: Annotated[
        str | None,
        typer.Argument(metavar="[EXPORT]", help="Check this file, with no store. - is standard input."),
    ] = None,
    seal: Annotated[str | None, text_option("--seal", "Also check against this seal.", "FILE")] = None,
) -> None:
    """Check that no event, and nothing derived from one, was changed."""
    with progress(cli.err, "Verifying") as report:
        result = cli.open().verify(seal, report) if export is None else verify_export(export, seal, report)

    def readable(result: Verification) -> None:
        checked = f"{counted(result.runs, 'run')} with {counted(result.events, 'event')}"
        if result.ok:
            cli.out.line(
                Span("OK", "good"), f": {checked} verified{', and they match the seal' if seal else ''}."
            )
        else:
            cli.out.line(Span("FAILED", "bad"), f": {counted(result.problem_count, 'problem')}.")
            _print_problems(cli, result)
        remarks = {
            "Erased on record": result.erased_runs and counted(result.erased_runs, "run"),
            "Restricted parts left out": result.withheld and counted(result.withheld, "event"),
            "Content left out": result.withheld_content and counted(result.withheld_content, "event"),
        }
        cli.out.fields((name, count or None) for name, count in remarks.items())

    cli.print(result, readable)
    if not result.ok:
        raise typer.Exit(1)


def seal(cli: Cli, runs: RunIds = None) -> None:
    """Print a seal to keep elsewhere. With it, verify also catches deleted and rewritten history."""
    cli.out.json(cli.open().seal(*runs or ()))


def export(
    cli: Cli,
    runs: RunIds = None,
    label: Labels = None,
    format: Annotated[
        str, text_option("--format", "jsonl, or csv for a spreadsheet.", "jsonl|csv")
    ] = "jsonl",
    type: Annotated[str | None, text_option("--type", "In CSV: only events of this type.")] = None,
    restricted: Annotated[
        bool, typer.Option("--restricted", help="With errors' stack and body. The read is recorded.")
    ] = False,
    withhold_credentials: Annotated[
        bool, typer.Option("--withhold-credentials", help="Leave out content that holds a credential.")
    ] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Else standard output.")
    ] = None,
    **filters: Unpack[RunFilters],
) -> None:
    """Write runs as JSON Lines that verify checks and import restores, or as CSV."""
    with wrong_usage():
        query = ExportQuery.model_validate(
            {
                "run_ids": runs or [],
                "labels": labels_of(label),
                "format": format,
                "type": type,
                "restricted": restricted,
                "withhold_credentials": withhold_credentials,
                **filters,
            }
        )
    if output and output.exists() and (not output.is_file() or _same_file(output, cli.target)):
        raise typer.BadParameter("this is the store itself, or not a plain file", param_hint="--output")
    # UTF-8 whatever the terminal's encoding is: the hashes cover the characters.
    lines = (line.encode() for line in cli.open().export_lines(query))
    if output is None:
        sys.stdout.buffer.writelines(lines)
    else:
        _replace(output, lines)


def _same_file(path: Path, other: str) -> bool:
    store = Path(other).expanduser()
    return os.path.exists(store) and path.samefile(store)


def _replace(path: Path, lines: Iterable[bytes]) -> None:
    """An export that fails leaves an earlier one as it was. The new file is its owner's alone."""
    with NamedTemporaryFile(dir=path.absolute().parent, prefix=f".{path.name}.", delete=False) as partial:
        try:
            partial.writelines(lines)
            partial.flush()
            os.fsync(partial.fileno())
        except BaseException:
            partial.close()
            os.unlink(partial.name)
            raise
    os.replace(partial.name, path)


def adopt(cli: Cli, run: RunId, reason: NeededReason, actor: Actor = None) -> None:
    """Let a restored run be resumed here. Make sure first that the original has stopped."""
    store = cli.open()
    words = "is adopted, and can be resumed here." if store.run(run).needs_adoption else "needs no adoption."
    adopted = store.adopt(run, reason=reason, actor=actor or login_name())
    cli.print(adopted, lambda _: cli.out.line("Run ", Span(run, "name"), " ", words))


def rebuild(cli: Cli) -> None:
    """Make the tables that are derived from the log again."""
    with progress(cli.err, "Rebuilding") as report:
        result = cli.open().rebuild(report)

    def readable(result: Rebuilt) -> None:
        cli.out.line(f"Rebuilt {counted(result.runs, 'run')}, of which {result.mended:,} needed it.")
        if result.recounted:
            cli.out.line("Made an index across runs again.")
        if result.problem_count:
            cli.out.line(Span(f"Left {counted(result.problem_count, 'run')} with a damaged log:", "bad"))
            _print_problems(cli, result)

    cli.print(result, readable)
    if result.problem_count:
        raise typer.Exit(1)


def _print_problems(cli: Cli, result: Verification | Rebuilt) -> None:
    for problem in result.problems:
        cli.out.wrapped(["  "], str(problem))
    if more := result.problem_count - len(result.problems):
        cli.out.line(f"  and {more:,} more")


@contextmanager
def wrong_usage() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise typer.BadParameter(describe(error).removeprefix("value: ")) from None
