"""The log in PostgreSQL. It needs no session state, so it works behind a transaction pooler."""

import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus
from sqlalchemy import BigInteger, Connection, create_engine, event, exc, literal_column
from sqlalchemy.dialects import postgresql

from firstcause.eventstore import postgres_writes
from firstcause.eventstore.database import Commit, Database, Insert, Question, Row
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.postgres_session import PLAN_AS_USUAL, Session, statements
from firstcause.eventstore.tables import SCHEMA, VERSION_TABLE

# The server ends the transaction of a writer that froze, well before those who wait for its lock give up.
_BEGIN = statements(
    "BEGIN ISOLATION LEVEL READ COMMITTED",
    "SET LOCAL synchronous_commit = on",
    "SET LOCAL idle_in_transaction_session_timeout = '10s'",
    "SET LOCAL lock_timeout = '20s'",
)
_BETWEEN_STATEMENTS = (TransactionStatus.IDLE, TransactionStatus.INTRANS, TransactionStatus.INERROR)
_MIGRATION_LOCK = int.from_bytes(b"firstcau")
_LISTEN_S, _RECONNECT_S = 0.5, 2
_DEFAULTS = {
    "connect_timeout": 10,
    "tcp_user_timeout": 30_000,
    "keepalives_idle": 15,
    "keepalives_interval": 5,
    "fallback_application_name": "firstcause",
}


def _check_open(session: Session, *_: object) -> None:
    """Has the pool replace a connection that the server has closed. A ping would cost a round trip."""
    try:
        # Neither waits. The first may get the server's last message, and only the second the stream's end.
        session.pgconn.consume_input()
        session.pgconn.consume_input()
    except psycopg.OperationalError:
        raise exc.InvalidatePoolError from None


@contextmanager
def _session_of(connection: Connection) -> Iterator[Session]:
    """SQLAlchemy does not see what is sent this way, so it is told if the session has become unusable."""
    session: Any = connection.connection.driver_connection
    try:
        yield session
    except BaseException as error:
        # After Ctrl-C the replies are lost, and with them the knowledge of which statements are prepared.
        was_interrupted = not isinstance(error, Exception)
        if was_interrupted or session.pgconn.transaction_status not in _BETWEEN_STATEMENTS:
            connection.invalidate()
        raise


class PostgreSQL(Database):
    now = literal_column("CAST(extract(epoch FROM clock_timestamp()) * 1000000 AS BIGINT)", BigInteger)
    migrates_on_open = False
    insert = staticmethod(postgresql.insert)

    def __init__(self, url: str) -> None:
        address = url.partition("://")[2]
        if address.partition("?")[0].count("@") > 1:
            raise Refused("invalid_request", "write an @ in the PostgreSQL password as %40")
        try:
            given = conninfo_to_dict(f"postgresql://{address}")
        except psycopg.Error:
            given = None
        # A slash in a password makes libpq read the password as a port and a database name.
        if given is None or "@" in str(given.get("dbname")):
            raise Refused(
                "invalid_request",
                "the PostgreSQL URL is not valid: expected postgresql://user:password@host:port/database, "
                "with special characters percent-encoded",
            )
        self._options: dict[str, Any] = {**_DEFAULTS, **given, "client_encoding": "utf8"}
        hosts = given.get("hostaddr") or given.get("host") or os.environ.get("PGHOST", "")
        # Else libpq takes the first host that answers, even a standby. One that is named alone may be read.
        if "," in str(hosts) and "PGTARGETSESSIONATTRS" not in os.environ:
            self._options.setdefault("target_session_attrs", "read-write")
        self._held: Session | None = None
        engine = create_engine(
            "postgresql+psycopg://",
            creator=self._connect,
            pool_size=8,
            max_overflow=8,
            pool_use_lifo=True,  # the session that was used last has the warmest caches
            isolation_level="AUTOCOMMIT",
            hide_parameters=True,
            use_native_hstore=False,
        )
        event.listen(engine, "checkout", _check_open)
        super().__init__(engine, psycopg.Error)

    def __str__(self) -> str:
        hosts, ports = (str(self._options.get(part, "")).split(",") for part in ("host", "port"))
        places = (f"{host}:{port}" if port else host for host, port in zip(hosts, itertools.cycle(ports)))
        return f"postgresql://{','.join(places)}/{self._options.get('dbname', '')}"

    def _connect(self) -> Session:
        return Session.connect(autocommit=True, prepare_threshold=None, **self._options)

    def _commit(self, connection: Connection) -> None:
        session: Any = connection.connection.driver_connection
        if session.pgconn.transaction_status != TransactionStatus.IDLE:  # `apply_last` commits by itself
            super()._commit(connection)
        session.check_replicated()

    def revision(self) -> str | None:
        table = f"{SCHEMA}.{VERSION_TABLE}"
        with self.reading() as connection:
            if connection.exec_driver_sql(f"SELECT to_regclass('{table}')").scalar() is None:
                return None
            return connection.exec_driver_sql(f"SELECT version_num FROM {table}").scalar()

    @contextmanager
    def migrating(self) -> Iterator[Connection]:
        with self.transaction("BEGIN ISOLATION LEVEL READ COMMITTED") as connection:
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
            # IF NOT EXISTS would need the right to create schemas even where an admin has made this one.
            if not connection.exec_driver_sql(
                f"SELECT 1 FROM pg_namespace WHERE nspname = '{SCHEMA}'"
            ).first():
                connection.exec_driver_sql(f"CREATE SCHEMA {SCHEMA}")
            yield connection

    def snapshot(self) -> AbstractContextManager[Connection]:
        return self.transaction("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")

    def writing(self) -> AbstractContextManager[Connection]:
        return self.transaction("; ".join(statement.text for statement in _BEGIN))

    @contextmanager
    def writing_after(self, *questions: Question) -> Iterator[tuple[Connection, list[Sequence[Any]]]]:
        with self.reading() as connection:
            with _session_of(connection) as session:
                answers = session.ask(_BEGIN, questions, PLAN_AS_USUAL)
            yield connection, answers
            self._commit(connection)

    def ask(self, *questions: Question) -> list[Sequence[Any]]:
        with self.reading() as connection, _session_of(connection) as session:
            return session.ask((), questions)

    def is_sharded(self, connection: Connection) -> bool:
        citus = "SELECT 1 FROM pg_extension WHERE extname = 'citus'"
        return connection.exec_driver_sql(citus).first() is not None

    def apply(self, connection: Connection, commit: Commit) -> None:
        with _session_of(connection) as session:
            postgres_writes.apply(session, commit, ends_transaction=False)

    def apply_last(self, connection: Connection, commit: Commit) -> None:
        with _session_of(connection) as session:
            postgres_writes.apply(session, commit, ends_transaction=True)

    def insert_new(self, connection: Connection, rows: dict[Insert, list[Row]]) -> None:
        with _session_of(connection) as session, session.cursor() as cursor:
            for insert, its_rows in rows.items():
                columns = ", ".join(insert.columns)
                with cursor.copy(f"COPY {SCHEMA}.{insert.table} ({columns}) FROM STDIN") as copy:
                    for row in its_rows:
                        copy.write_row(row)

    def tell_of_ready_runs(self, connection: Connection) -> None:
        connection.exec_driver_sql(f"NOTIFY {postgres_writes.READY_CHANNEL}")

    def try_commit(self, commits: Sequence[Commit]) -> bool:
        if self.closed:
            return False
        # Taken while in use, so that an interrupted transaction is never continued.
        held, self._held = self._held, None
        try:
            held = held or self._connect()
            try:
                postgres_writes.commit_group(held, commits)
            except (psycopg.IntegrityError, psycopg.errors.LockNotAvailable):
                held.rollback()
                self._held = held
                return False
            self._held = held
            return True
        except psycopg.Error:
            return False
        finally:
            if held is not None and self._held is None:
                held.close()

    def watch(self, tell: Callable[[], None], stopped: threading.Event) -> None:
        while not (stopped.is_set() or self.closed):
            with suppress(psycopg.Error), self._connect() as session:
                if not session.is_direct:  # it would leave the pooler's session listening for others
                    return
                session.execute(f"LISTEN {postgres_writes.READY_CHANNEL}")
                tell()
                while not (stopped.is_set() or self.closed):
                    for _ in session.notifies(timeout=_LISTEN_S):
                        tell()
            stopped.wait(_RECONNECT_S)

    def before_fork(self) -> None:
        """The parent keeps its connections."""

    def after_fork(self, *, child: bool) -> None:
        if child:
            self.engine.dispose(close=False)
            self._held = None

    def close(self) -> None:
        super().close()
        if self._held is not None:
            self._held.close()
