"""`diff`."""

from itertools import groupby
from typing import Annotated

import typer

from firstcause.api import narration
from firstcause.api.cli.context import Cli
from firstcause.api.cli.options import RunId
from firstcause.api.cli.output import Span, Style
from firstcause.api.narration import diffs
from firstcause.projections.diff.views import ALIKE, CallPair, ComparedCall, Diff


def diff(
    cli: Cli,
    run: RunId,
    other: Annotated[str, typer.Argument(metavar="OTHER", help="The run to compare it with.")],
    every: Annotated[bool, typer.Option("--all", help="Also list the calls that are alike.")] = False,
) -> None:
    """Compare two runs by their calls, and name the first that differs."""
    cli.print(cli.open().diff(run, other), lambda found: _print_diff(cli, found, every=every))


def _print_diff(cli: Cli, found: Diff, *, every: bool) -> None:
    out = cli.out
    out.line(Span(f"- {found.run_id}", "bad"))
    out.line(Span(f"+ {found.other_id}", "good"))
    out.line()
    if found.divergence is None:
        out.wrapped([], diffs.NO_DIVERGENCE)
    else:
        write = diffs.pair_words(found, found.first_write) if found.first_write else diffs.NO_LONE_WRITE
        out.fields([("first call", diffs.pair_words(found, found.divergence)), ("first write", write)])
    if caveat := diffs.caveat_of(found):
        out.wrapped([], Span(caveat, "warn"))
    if found.divergence is None and not every:
        return
    out.line()
    for is_alike, group in groupby(found.pairs, lambda pair: pair.relation in ALIKE):
        pairs = list(group)
        if is_alike and not every:
            out.line(Span(f"  {narration.counted(len(pairs), 'call')} alike", "dim"))
            continue
        for pair in pairs:
            _print_pair(cli, pair)


def _print_pair(cli: Cli, pair: CallPair) -> None:
    if pair.relation in ALIKE:
        _print_call(cli, " ", "dim", pair.call, pair)
    else:
        _print_call(cli, "-", "bad", pair.call, pair)
        _print_call(cli, "+", "good", pair.other, pair)


def _print_call(cli: Cli, sign: str, style: Style, call: ComparedCall | None, pair: CallPair) -> None:
    if call is None:
        return
    # The arguments that differ are shown whole, since the difference may be at their end.
    if pair.fields:
        given = {name: value for name, value in call.arguments.items() if name in pair.fields}
        words = narration.call_words(call.tool, given, None)
    else:
        words = narration.call_words(call.tool, call.arguments)
    notes = ["moved"] * (pair.relation == "moved")
    notes += [diffs.outcome_words(call.outcome)] * (call.outcome != "succeeded")
    lead = [Span(f"{sign} step {call.step:<3} ", style)]
    cli.out.wrapped(lead, words + "".join(f"  [{note}]" for note in notes))
