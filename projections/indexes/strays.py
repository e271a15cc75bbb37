"""Finds the rows of an index whose run is gone, which no check of a run would come across."""

from collections.abc import Iterator

from sqlalchemy import Connection, Table, exists, select

from firstcause.eventstore.tables import runs
from firstcause.projections.proof.views import PROBLEMS_NAMED, Problem


def strays(connection: Connection, tenant: str, table: Table, index_in_words: str) -> Iterator[Problem]:
    has_run = exists().where(runs.c.run_id == table.c.run_id, runs.c.tenant == table.c.tenant)
    found = select(table.c.run_id).distinct().where(table.c.tenant == tenant, ~has_run)
    for run_id in connection.scalars(found.limit(PROBLEMS_NAMED)).all():
        detail = f"it is in {index_in_words}, and not in the store: run firstcause rebuild"
        yield Problem(kind="projection", run_id=str(run_id), detail=detail)
