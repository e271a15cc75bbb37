"""Brings a database to this release's stored format."""

import threading
from collections.abc import Callable
from pathlib import Path

from sqlalchemy import Connection

from firstcause.eventstore.database import Database
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.tables import REVISION

# Alembic keeps the running migration in module globals.
_alembic = threading.Lock()


Sequel = Callable[[Connection], None]


def prepare(database: Database, *, create: bool, migrate: bool, sequel: Sequel | None = None) -> str | None:
    """Checks the store's format on opening, and upgrades it where that is allowed.

    Returns the format that it had, or None if it is new. `sequel` ends the transaction that upgrades an older
    store, with what takes more than SQL.
    """
    found = database.revision()
    if found is None and not create:
        raise Refused("not_found", f"there is no store at {database}")
    if found is not None and found > REVISION:
        raise Refused(
            "incompatible_store",
            f"the store at {database} has format {found}, and this release reads up to {REVISION}: "
            "upgrade firstcause",
        )
    if found is not None and found < REVISION and not (migrate or database.migrates_on_open):
        raise Refused(
            "incompatible_store",
            f"the store at {database} has the older format {found}: run firstcause migrate",
        )
    return found if found == REVISION else _upgrade(database, sequel)


def _upgrade(database: Database, sequel: Sequel | None) -> str | None:
    from alembic import command
    from alembic.config import Config

    with _alembic, database.migrating() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
        command.upgrade(config, "head")
        # As it was under the lock, since another process may have come first.
        found: str | None = config.attributes["found"]
        if sequel and found not in (None, REVISION):
            sequel(connection)
    return found
