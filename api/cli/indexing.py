"""Bringing an index up to date in sight of the user."""

from firstcause.api.cli.context import Cli
from firstcause.api.cli.progress import progress


def catch_up(cli: Cli, index_name: str) -> None:
    """A query would do this itself, but in silence, and after a large import it takes a while."""
    if cli.on_server:
        return
    from firstcause.projections.indexes import consumer
    from firstcause.projections.indexes.registry import INDEXES

    store = cli.open_local()
    [index] = (each for each in INDEXES if each.name == index_name)
    with progress(cli.err, "Indexing") as report:
        consumer.catch_up(store.database, store.tenant, index, report)
