"""Works out from a run's log alone what its stored projections should hold, and compares or writes them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Connection, bindparam, exc, select

from firstcause.eventstore import bodies, log
from firstcause.eventstore.database import Commit, Database
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.records import Record, as_written, content_of
from firstcause.eventstore.scattered import of_runs
from firstcause.eventstore.tables import restores, runs
from firstcause.projections import run_index, snapshots
from firstcause.projections.proof.chain import MALFORMED, Chain, Damaged
from firstcause.projections.proof.views import Problem
from firstcause.projections.run.evolve import evolve
from firstcause.projections.run.state import RunState
from firstcause.projections.secrets.masked_copies import MaskedCopies
from firstcause.projections.tables import labels

_ROW, _RESTORE, _LABELS = (
    select(table).where(table.c.run_id == bindparam("run_id"), table.c.run_no == bindparam("run_no"))
    for table in (runs, restores, labels)
)


class Refold:
    """One run's state and projections, built up event by event."""

    def __init__(self, tenant: str, run: RunKey, *, restored_seq: int, restored_open: bool = False) -> None:
        self.run = run
        self.chain = Chain(tenant, run.run_id, exported_until=restored_seq)
        self.state = RunState(run.run_id)
        self.needs_adoption = restored_open
        self.masked_copies = MaskedCopies()
        self._restored_seq = restored_seq
        self._salt: bytes | None = None
        self._labels: list[tuple[Any, ...]] = []

    def add(self, record: Record) -> None:
        """For an event that has been through `chain`."""
        try:
            evolve(self.state, record)
            self.masked_copies.add(record)
            if record.seq == 1:
                self._salt = bodies.salt_of(record.content)
            if record.type in run_index.LABELLING:
                given = content_of(as_written(record))[0].get("labels", {})
                self._labels += run_index.label_rows(record.tenant, self.run, given)
        except (*MALFORMED, Refused):
            raise self.chain.damaged(record.seq, "the event is not one that a store writes") from None
        if record.type == "run.adopted" and record.seq > self._restored_seq:
            self.needs_adoption = False

    def columns(self) -> dict[str, Any]:
        own = {"hash": self.chain.hash, "salt": self._salt, "needs_adoption": self.needs_adoption}
        return {**run_index.run_columns(self.state), **own}

    def label_digests(self) -> set[bytes]:
        return {digest for *_, digest in self._labels}

    def save(self, database: Database, connection: Connection, follows: bytes) -> None:
        """Replaces the run's projections, under its lock. `follows` is the hash that its row has now."""
        snapshots.drop(connection, self.run)
        drop_labels(connection, [self.run])
        columns = {**self.columns(), "unfed": True}
        rows = snapshots.fresh_snapshot(self.run, self.state)
        if self._labels:
            rows[run_index.INSERT_LABELS] = self._labels
        database.apply(connection, Commit(*self.run, follows, self.state.seq, columns, rows))
        log.replace_contents(connection, self.run, self.masked_copies.corrections(connection, self.run))


def drop_labels(connection: Connection, keys: Sequence[RunKey]) -> None:
    connection.execute(labels.delete().where(*of_runs(labels, keys)))


class Inspection:
    """Refolds a stored run. The connection must see one moment, or hold the run's lock."""

    def __init__(self, connection: Connection, tenant: str, run: RunKey) -> None:
        self._connection = connection
        self._run = run
        self.disagreement: Problem | None = None
        """The first way in which a projection differs from the log."""
        self._lacks_snapshot = self._lacks_columns = False
        restore = connection.execute(_RESTORE, run._asdict()).first()
        seq, was_open = (
            (restore.seq, restore.was_open) if restore and type(restore.seq) is int else (0, False)
        )
        self.refold = Refold(tenant, run, restored_seq=seq, restored_open=was_open)

    def check(self, see: Callable[[Record], None] | None = None) -> None:
        """Raises `Damaged` for the log. For a projection it sets `disagreement`."""
        connection, run, chain = self._connection, self._run, self.refold.chain
        row, saved_seq = None, None
        with self._comparing("the run's row"):
            row = connection.execute(_ROW, run._asdict()).one()
        with self._comparing("the snapshot"):
            saved_seq = snapshots.saved_at(connection, run)
        if saved_seq == 0:
            self._compare_snapshot()
        has_head = row is None
        with _unreadable(lambda: chain.damaged(chain.seq + 1, "the event's row cannot be read")):
            for record, in_place in log.inspect_run(connection, run):
                chain.add(record)
                self.refold.add(record)
                if not in_place:
                    raise chain.damaged(
                        record.seq, "the event's key, run number or place in an index was changed"
                    )
                if see:
                    see(record)
                has_head = has_head or (row is not None and record.hash == row.hash)
                if record.seq == saved_seq:
                    self._compare_snapshot()
        # The row's hash is the only sign, short of a seal, that events are gone. So it is never rebuilt away.
        if not chain.seq or (row is not None and not has_head and row.seq != chain.seq):
            raise chain.damaged(chain.seq + 1, "the event is missing: the run's row says that it goes on")
        if not has_head:
            raise chain.damaged(chain.seq, "the run's last hash is not the one in its row")
        chain.finish()
        if saved_seq and saved_seq not in range(chain.seq + 1):
            self._disagree("the snapshot")
        self._lacks_snapshot = saved_seq is None or (not saved_seq and chain.seq >= snapshots.EVENTS_BETWEEN)
        if self.refold.masked_copies.wrong_seqs(connection, run):
            self._disagree("the masked copy of an error")
        if row is not None:
            self._compare_row(row._asdict())

    def needs_saving(self) -> bool:
        """After `check`. What is not wrong may still lack a snapshot, newer columns or a fuller mask."""
        if self.disagreement or self._lacks_snapshot or self._lacks_columns:
            return True
        return bool(self.refold.masked_copies.corrections(self._connection, self._run))

    def _compare_snapshot(self) -> None:
        with self._comparing("the snapshot"):
            if not snapshots.agrees(self._connection, self._run, self.refold.state):
                self._disagree("the snapshot, or a call archived with it,")

    def _compare_row(self, row: dict[str, Any]) -> None:
        expected = {"seq": self.refold.state.seq, **self.refold.columns()}
        # An older release never wrote these columns, and a newer one knows more than this refold does.
        is_foreign = row["spent_steps"] is None or self.refold.state.newer_event
        self._lacks_columns = bool(is_foreign)
        compared = expected.keys() - (run_index.SINCE_FORMAT_0002 if is_foreign else set())
        if is_foreign and row["status"] == "cancelled":
            compared.discard("needs_person")  # the migration's guess
        if wrong := [name for name, value in expected.items() if name in compared and row[name] != value]:
            self._disagree(f"the run's row ({', '.join(wrong)})")
        with self._comparing("the index of labels"):
            stored = {label.digest for label in self._connection.execute(_LABELS, self._run._asdict())}
            if stored != self.refold.label_digests():
                self._disagree("the index of labels")

    @contextmanager
    def _comparing(self, what: str) -> Iterator[None]:
        try:
            with _unreadable(lambda: Damaged(self._run.run_id, None, what)):
                yield
        except Damaged:
            self._disagree(what)

    def _disagree(self, what: str) -> None:
        self.disagreement = self.disagreement or Problem(
            kind="projection",
            run_id=self._run.run_id,
            seq=self.refold.state.seq or None,
            detail=f"{what} does not agree with the log: run firstcause rebuild",
        )


@contextmanager
def _unreadable(damaged: Callable[[], Damaged]) -> Iterator[None]:
    """SQLite lets any column hold any value. A database that is merely down is not damage."""
    try:
        yield
    except (*MALFORMED, exc.NoResultFound):
        raise damaged() from None
    except exc.DBAPIError as error:
        if str(error.orig).startswith("database disk image is malformed"):
            raise damaged() from None
        raise
