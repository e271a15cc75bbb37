"""The store in which a replay runs."""

from typing import Self

from firstcause import migrations
from firstcause.api.local.head import Author
from firstcause.api.local.store import LOCAL_AUTHOR, LocalStore
from firstcause.api.local.writer import Writer
from firstcause.eventstore.memory import InMemory
from firstcause.projections.policy import Policy
from firstcause.recorder.stand_in import StandIn


class ScratchStore(LocalStore):
    """A real store with all its rules, so that the code meets the refusals that it met when it ran."""

    stand_in: StandIn

    @classmethod
    def empty(cls, policy: Policy) -> Self:
        database = InMemory()
        try:
            migrations.prepare(database, create=True, migrate=True)
        except BaseException:
            database.close()
            raise
        return cls(database, Writer(database), Author("replay", LOCAL_AUTHOR, policy))
