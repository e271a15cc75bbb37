"""`migrate` and `distribute`."""

from typing import Annotated

import typer

from firstcause.api.cli.context import Cli
from firstcause.eventstore import citus
from firstcause.eventstore.tables import REVISION


def migrate(cli: Cli) -> None:
    """Create the store, or bring it to this release's format."""
    store = cli.open_local(create=True, migrate=True)
    where, found = str(store.database), store.format_found
    if found is None:
        done = f"was created (format {REVISION})"
    elif found == REVISION:
        done = f"is up to date (format {REVISION})"
    else:
        done = f"was migrated from format {found} to {REVISION}"
    cli.print(
        {"store": where, "format": REVISION, "previous_format": found},
        lambda _: cli.out.line(f"The store at {where} {done}."),
    )


def distribute(
    cli: Cli,
    shards: Annotated[int, typer.Option(min=1, max=4096, help="How many parts to cut it into.")] = 32,
) -> None:
    """Spread a PostgreSQL store over the workers of a Citus cluster, by run."""
    done = citus.distribute(cli.open_local(create=False).database, shards)
    when = "now" if done.changed else "already"
    cli.print(
        done,
        lambda _: cli.out.line(f"The store is {when} in {done.shards} shards on {done.workers} workers."),
    )
