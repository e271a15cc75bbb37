"""`work` and `send`."""

import importlib
import logging
import os
import sys
from typing import Annotated

import typer

from firstcause.api import narration
from firstcause.api.cli.context import Cli
from firstcause.api.cli.events import masked
from firstcause.api.cli.options import Labels, RunId, labels_of, text_option
from firstcause.api.cli.output import Span
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.stored import Event
from firstcause.recorder.worker.worker import Worker

WorkerPlace = Annotated[str, typer.Argument(metavar="MODULE:WORKER", help="As in shop.agents:worker.")]


def work(
    cli: Cli,
    worker: WorkerPlace,
    until_idle: Annotated[bool, typer.Option("--until-idle", help="Stop once no run has work.")] = False,
) -> None:
    """Run a Worker on its own store, until SIGTERM or Ctrl-C."""
    found = worker_at(worker)
    logging.basicConfig(level=logging.WARNING, format="firstcause: %(message)s")
    cli.err.line(f"Working for {', '.join(found.agents)}, on up to {found.concurrency} runs at a time.")
    found.run(until_idle=until_idle)


def worker_at(place: str) -> Worker:
    module_name, _, name = place.partition(":")
    if not all(part.isidentifier() for part in (*module_name.split("."), name)):
        raise Refused("invalid_request", f"expected MODULE:WORKER, as in shop.agents:worker, not {place}")
    sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise Refused("not_found", f"cannot import {module_name}: there is no module {error.name}") from None
    found = getattr(module, name, None)
    if not isinstance(found, Worker):
        raise Refused("not_found", f"{module_name} has no firstcause.Worker named {name}")
    return found


def send(
    cli: Cli,
    run: RunId,
    message: Annotated[str, typer.Argument(metavar="MESSAGE", help="What the user says.")],
    agent: Annotated[str | None, text_option("--agent", "Needed if the run is new.", "AGENT")] = None,
    message_id: Annotated[
        str | None, text_option("--message-id", "A known id stores nothing, so it can be sent again.", "ID")
    ] = None,
    label: Labels = None,
) -> None:
    """Give a run a user's message, for a worker to answer."""
    store = cli.open(create=agent is not None)
    sent = store.send(run, message, agent=agent, message_id=message_id, labels=labels_of(label) or None)

    def readable(event: Event) -> None:
        cli.out.wrapped([Span(f"Recorded as #{event.seq}: ", "good")], narration.summary(event))

    cli.print(masked(sent), readable)
