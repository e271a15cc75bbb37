"""`label`."""

from typing import Annotated

import typer

from firstcause.api.cli.context import Cli
from firstcause.api.cli.events import masked, print_event
from firstcause.api.cli.options import RunId, labels_of

_PAIRS = "KEY=VALUE..."


def label(
    cli: Cli, run: RunId, pairs: Annotated[list[str], typer.Argument(metavar=_PAIRS, help="The labels.")]
) -> None:
    """Add labels to a run, by which it can be found or erased."""
    labels = labels_of(pairs, _PAIRS)
    cli.print(masked(cli.open().label(run, labels)), lambda event: print_event(cli.out, event))
