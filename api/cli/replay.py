"""`replay`."""

import os
from typing import Annotated

import typer

from firstcause.api import narration, replays
from firstcause.api.cli.context import Cli
from firstcause.api.cli.options import RunId, text_option
from firstcause.api.cli.output import Span
from firstcause.api.cli.work import WorkerPlace, worker_at
from firstcause.projections.policy import Policy
from firstcause.recorder.replay.views import Replay


def replay(
    cli: Cli,
    run: RunId,
    worker: WorkerPlace,
    file: Annotated[str | None, text_option("--file", "Read the run from this export.", "EXPORT")] = None,
    live: Annotated[bool, typer.Option("--live", help="Really ask the model. No tool runs.")] = False,
) -> None:
    """Run a Worker's current code on a recorded run. Exits 1 if it diverges."""
    found = worker_at(worker)
    names_a_store = cli.db is not None or os.environ.get("FIRSTCAUSE_DB")
    source = file or (cli.open() if names_a_store else found.store)
    policy = Policy.load(cli.policy) if cli.policy else found.store.policy
    result = replays.replay(source, run, found, live=live, policy=policy)
    cli.print(result, lambda _: _print_replay(cli, result, live=live))
    if not result.matches:
        raise typer.Exit(1)


def _print_replay(cli: Cli, result: Replay, *, live: bool) -> None:
    out, divergence = cli.out, result.divergence
    if divergence is None:
        played = (
            narration.counted(result.requests, "request"),
            narration.counted(result.attempts, "tool attempt"),
        )
        out.wrapped([Span("Matches: ", "good")], " and ".join(played))
    else:
        out.wrapped([Span(f"Diverges at step {divergence.step}: ", "bad")], divergence.detail)
        out.fields(zip(("recorded", "replayed"), divergence.excerpts(), strict=True), indent="  ")
    if live:
        answers = (narration.brief(each, 1000) for each in (result.recorded_output, result.output))
        out.fields(zip(("answer then", "answer now"), answers, strict=True))
