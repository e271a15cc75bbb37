"""The columns of the log's tables, for queries. Keys, indexes and triggers are in the migrations."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    and_,
    func,
    literal,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

SCHEMA = "firstcause"
REVISION = "0002"
VERSION_TABLE = "firstcause_version"

metadata = MetaData(schema=SCHEMA)


def columns(kind: type, *names: str) -> list[Column]:  # type: ignore[type-arg]
    return [Column(name, kind) for name in names]


runs = Table(
    "runs",
    metadata,
    Column("run_no", BigInteger, primary_key=True),
    *columns(Text, "tenant", "run_id", "status", "agent", "mode", "worker", "parent_id", "parent_call_id"),
    *columns(Integer, "seq", "step", "epoch", "errors", "undecided", "parent_step"),
    *columns(BigInteger, "started_at", "updated_at", "lease_until", "ready_at", "asked_at"),
    *columns(
        BigInteger, "spent_steps", "spent_tokens", "spent_usd", "budget_steps", "budget_tokens", "budget_usd"
    ),
    *columns(Text, "forked_from", "forked_to", "fork_id", "family_id"),
    Column("generation", Integer),
    *columns(LargeBinary, "hash", "salt"),
    *columns(Boolean, "needs_person", "erased", "legal_hold", "needs_adoption", "unfed", "interrupted"),
    Column("unexplained", Boolean),  # unused since format 0002
)

events = Table(
    "events",
    metadata,
    *columns(BigInteger, "event_key", "run_no", "at", "recorded_at"),
    *columns(Integer, "seq", "version", "step", "firsts"),
    *columns(Text, "tenant", "run_id", "id", "type", "tool_call_id", "request_id", "caused_by"),
    *columns(Text, "recorded_by", "tool", "provider", "model", "category", "actor"),
    *columns(Boolean, "late"),
    *columns(LargeBinary, "facts", "hash"),
)

HAPPENED_AT = func.coalesce(events.c.at, events.c.recorded_at)
"""An event's `at`, spelt as in its index. That of a run is `runs.started_at`."""

_OF_A_COPY = b'{"copied":'
IS_ORIGINAL = func.substr(events.c.facts, 1, len(_OF_A_COPY)).is_distinct_from(
    literal(_OF_A_COPY, LargeBinary)
)
"""It is no fork's copy of another run's event. A column for this would cost every append."""

bodies = Table(
    "bodies",
    metadata,
    Column("event_key", BigInteger),
    Column("run_id", Text),  # on PostgreSQL alone
    *columns(LargeBinary, "content", "restricted"),
)


class BodyOfRun(FunctionElement[bool]):
    """Names a body's shard. SQLite has no shards, and spares each body the run's id."""

    inherit_cache = True


@compiles(BodyOfRun)
def _compile_body_of_run(element: BodyOfRun, compiler: SQLCompiler, **options: Any) -> str:
    (run_id,) = element.clauses
    return (
        "1" if compiler.dialect.name == "sqlite" else compiler.process(bodies.c.run_id == run_id, **options)
    )


BODY_OF_EVENT = and_(BodyOfRun(events.c.run_id), bodies.c.event_key == events.c.event_key)

# Not a projection: a restore keeps every hash, so the log itself cannot tell of it.
restores = Table(
    "restores",
    metadata,
    Column("run_no", BigInteger),
    Column("run_id", Text),
    Column("seq", Integer),
    Column("was_open", Boolean),
    Column("children", LargeBinary),  # their ids, as JSON
)

feed = Table(
    "feed",
    metadata,
    *columns(Text, "tenant", "run_id"),
    *columns(BigInteger, "position", "run_no"),
    *columns(Integer, "first_seq", "last_seq"),
)

tokens = Table(
    "tokens",
    metadata,
    Column("digest", LargeBinary),
    *columns(Text, "id", "tenant", "role", "name"),
    *columns(BigInteger, "created_at", "expires_at", "revoked_at"),
)

digest_keys = Table(
    "digest_keys", metadata, Column("tenant", Text), Column("secret", LargeBinary), Column("is_own", Boolean)
)

waiting_roots = Table(
    "waiting_roots",
    metadata,
    *columns(Text, "tenant", "trace_id"),
    *columns(BigInteger, "priority", "arrived_at"),
    Column("span", LargeBinary),
)

sessions = Table(
    "sessions",
    metadata,
    *columns(LargeBinary, "digest", "token_digest"),
    Column("expires_at", BigInteger),
)
