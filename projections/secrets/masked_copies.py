"""Works out from a run's log which masked copies its bodies should have: those of early and of old errors."""

from sqlalchemy import Connection

from firstcause.eventstore import bodies
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.records import COPIED, EARLY, Record, as_written, content_of
from firstcause.projections.secrets.early_errors import EarlyErrors, late_secrets_in
from firstcause.projections.secrets.old_errors import OldErrors


class MaskedCopies:
    """Give it each event in order. By the time that it is asked, the connection must see them all."""

    def __init__(self) -> None:
        self._early = EarlyErrors()
        self._old = OldErrors()
        self._without_their_copies: dict[int, bytes] = {}

    def add(self, record: Record) -> None:
        self._old.add(record)
        if EARLY in record.facts:
            self._early.add(record, bodies.as_written(record.content))
            return
        if bodies.has_masked_copy(record.content):
            record = as_written(record)
            self._without_their_copies[record.seq] = record.content
        # A fork copies the errors as they are shown, so its copies of the arguments have nothing to add.
        # A known write counts as copied too, but it may come from another run.
        if not self._early.errors or (COPIED in record.facts and record.type != "write.known"):
            return
        if late := late_secrets_in(record, content_of(record)[0]):
            self._early.mask(late)

    def corrections(self, connection: Connection, run: RunKey) -> dict[int, bytes]:
        """By seq, the right body of each event that was given with another."""
        return self._unless_old() | self._old.masked(connection, run).changed

    def wrong_seqs(self, connection: Connection, run: RunKey) -> set[int]:
        """Those of the events whose bodies no store would have left as they were given."""
        old = self._old.masked(connection, run)
        return self._unless_old().keys() | (old.changed.keys() - old.only_behind)

    def _unless_old(self) -> dict[int, bytes]:
        needless = {
            seq: body for seq, body in self._without_their_copies.items() if seq not in self._old.records
        }
        return needless | self._early.changed_bodies()
