"""The stored projections. An erasure takes content out of them, and `rebuild` makes them from the log."""

from sqlalchemy import BigInteger, Boolean, Column, Integer, LargeBinary, Table, Text

from firstcause.eventstore.tables import columns, metadata

snapshots = Table(
    "snapshots",
    metadata,
    Column("run_no", BigInteger),
    Column("run_id", Text),
    *columns(Integer, "seq", "version"),
    Column("state", LargeBinary),
)

calls = Table(
    "calls",
    metadata,
    Column("run_no", BigInteger),
    *columns(Text, "run_id", "tool_call_id", "fingerprint"),
    *columns(Integer, "step", "claimed_seq"),
    Column("state", LargeBinary),
)

labels = Table(
    "labels",
    metadata,
    Column("digest", LargeBinary),
    Column("run_no", BigInteger),
    Column("run_id", Text),
)

checkpoints = Table(
    "checkpoints",
    metadata,
    *columns(Text, "tenant", "name"),
    Column("position", BigInteger),
)

requested_calls = Table(
    "requested_calls",
    metadata,
    *columns(BigInteger, "run_no", "event_key"),
    *columns(Integer, "place", "step"),
    *columns(Text, "tenant", "run_id", "tool_call_id", "tool"),
)

search_terms = Table(
    "search_terms",
    metadata,
    Column("event_key", BigInteger),
    Column("part", Integer),
    *columns(Text, "tenant", "run_id"),
    Column("terms"),  # bytes on SQLite, and a tsvector on PostgreSQL
)

search_aliases = Table(  # on PostgreSQL alone
    "search_aliases",
    metadata,
    Column("tenant", Text),
    *columns(BigInteger, "digest", "alias", "uses"),
)

first_causes = Table(
    "first_causes",
    metadata,
    *columns(BigInteger, "run_no", "started_at", "seen_at"),
    *columns(Text, "tenant", "run_id", "agent", "fingerprint", "tool", "provider", "category", "action"),
    *columns(Integer, "error_seq", "named_seq"),
    Column("recovered", Boolean),
)

cause_counts = Table(
    "cause_counts",
    metadata,
    *columns(BigInteger, "span", "start"),
    *columns(Text, "tenant", "agent", "fingerprint", "tool", "provider", "category"),
    *columns(Integer, "runs", "recovered_runs"),
)

run_counts = Table(
    "run_counts",
    metadata,
    *columns(BigInteger, "span", "start"),
    *columns(Text, "tenant", "agent"),
    *columns(Integer, "runs", "with_first_cause"),
)

charges = Table(
    "charges",
    metadata,
    *columns(BigInteger, "run_no", "at"),
    *columns(Text, "tenant", "run_id", "agent", "provider", "model"),
    *columns(Integer, "seq", "failed"),
    *columns(
        BigInteger, "input", "output", "cache_read", "cache_write", "cache_write_1h", "reasoning", "cost"
    ),
)

usage_labels = Table(
    "usage_labels",
    metadata,
    Column("run_no", BigInteger),
    *columns(Text, "tenant", "run_id", "parent_id"),
    *columns(LargeBinary, "own", "counted"),
)

usage_counts = Table(
    "usage_counts",
    metadata,
    *columns(Text, "tenant", "agent", "provider", "model"),
    *columns(LargeBinary, "label_key", "label", "label_text", "kind"),
    *columns(BigInteger, "span", "start", "size", "requests", "failed"),
    *columns(
        BigInteger, "input", "output", "cache_read", "cache_write", "cache_write_1h", "reasoning", "cost"
    ),
)
