"""What the local store's operations are given: a database, as one tenant and author see it."""

from typing import Any

from sqlalchemy import Connection, Row

from firstcause.api.local.head import Author
from firstcause.api.local.writer import Writer, no_such_run
from firstcause.api.store import Store
from firstcause.eventstore.database import Database
from firstcause.eventstore.log import RunKey
from firstcause.projections.drafts import check_name


class LocalBase(Store):
    """`LocalStore` without its operations, so that their modules need not import it."""

    def __init__(self, database: Database, writer: Writer, author: Author) -> None:
        check_name("tenant", author.tenant)
        self.database = database
        self.writer = writer
        self.author = author
        self.tenant = author.tenant
        self.policy = author.policy

    def run_row(self, connection: Connection, run_id: str) -> Row[Any]:
        check_name("run_id", run_id)
        row = connection.execute(self.writer.find_run, {"tenant": self.tenant, "run_id": run_id}).first()
        if row is None:
            raise no_such_run(run_id)
        return row

    def run_key(self, connection: Connection, run_id: str) -> RunKey:
        return RunKey(self.run_row(connection, run_id).run_no, run_id)
