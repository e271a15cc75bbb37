"""Adds checkpoints and what workers and budgets need, and keeps erasable values out of planner statistics."""

from alembic import op
from sqlalchemy import Connection, text

from firstcause.eventstore.errors import Unavailable

revision = "0002"
down_revision = "0001"

SQLITE = {
    "s": "",
    "big": "INTEGER",
    "text": "TEXT",
    "bytes": "BLOB",
    "clustered": "WITHOUT ROWID",
    "true": "1",
    "facts": "CAST(event.facts AS TEXT)",
    "key": "",
    "no": "",
}
POSTGRESQL = {
    "s": "firstcause.",
    "big": "BIGINT",
    "text": 'TEXT COLLATE "C"',
    "bytes": "BYTEA",
    "clustered": "",
    "true": "TRUE",
    "facts": "event.facts",
    # SQLite ends every index with the table's integer key by itself.
    "key": ", event_key",
    "no": ", run_no",
}

# With no checkpoint yet, the index of causes reads the feed from its start and corrects the entries it has.
# The column `unexplained` stays, unused: dropping it would fail the appends of a worker that still runs.
CHECKPOINTS = (
    """CREATE TABLE {s}checkpoints (
        tenant {text} NOT NULL, name {text} NOT NULL, position {big} NOT NULL, PRIMARY KEY (tenant, name)
    ) {clustered}""",
    "DROP INDEX {s}runs_unexplained",
)

# A run's next append or a rebuild fills these in. Until then `spent_steps` is null, and `ready_at` is a guess
# that the first worker to look at the run corrects.
NUMBERS = (
    "ready_at",
    "spent_steps",
    "spent_tokens",
    "spent_usd",
    "budget_steps",
    "budget_tokens",
    "budget_usd",
)
WORK = (
    *(f"ALTER TABLE {{s}}runs ADD COLUMN {name} {{big}}" for name in NUMBERS),
    "ALTER TABLE {s}runs ADD COLUMN interrupted BOOLEAN",
    "CREATE INDEX runs_ready ON {s}runs (tenant, agent, ready_at) WHERE ready_at IS NOT NULL",
    "CREATE INDEX runs_interrupted ON {s}runs (tenant, started_at {no}) WHERE interrupted = {true}",
    """UPDATE {s}runs SET ready_at = updated_at
        WHERE status = 'running' AND mode = 'guarded' AND parent_call_id IS NULL AND NOT erased""",
)

# Lists go by when things happened. A run's first event has the key 2**24 * run_no + 1.
LISTS = {
    "runs_by_status": "(tenant, status, started_at {no})",
    "runs_by_agent": "(tenant, agent, started_at {no}) WHERE agent IS NOT NULL",
    "runs_by_parent": "(tenant, parent_id, started_at {no}) WHERE parent_id IS NOT NULL",
    "runs_leased": "(tenant, started_at {no}) WHERE lease_until IS NOT NULL",
    "runs_needing_person": "(tenant, started_at {no}) WHERE needs_person = {true}",
}
TIMES = (
    *(f"DROP INDEX {{s}}{name}" for name in (*LISTS, "events_by_recorded_at")),
    """UPDATE {s}runs AS run SET started_at = opening.at FROM {s}events AS opening
        WHERE opening.run_id = run.run_id AND opening.event_key = 16777216 * run.run_no + 1
        AND opening.at < run.started_at""",
    *(f"CREATE INDEX {name} ON {{s}}runs {columns}" for name, columns in LISTS.items()),
    "CREATE INDEX events_by_time ON {s}events (tenant, coalesce(at, recorded_at) {key})",
    "CREATE INDEX events_by_recorded_at ON {s}events (tenant, recorded_at {key}) WHERE at IS NOT NULL",
)

REQUESTED_CALLS = (
    """CREATE TABLE {s}requested_calls (
        event_key {big} NOT NULL, place INTEGER NOT NULL, run_no {big} NOT NULL, run_id {text} NOT NULL,
        tenant {text} NOT NULL, step INTEGER NOT NULL, tool_call_id {text} NOT NULL, tool {text} NOT NULL,
        PRIMARY KEY (run_id, event_key, place)
    ) {clustered}""",
    "CREATE INDEX requested_calls_by_id ON {s}requested_calls (tenant, tool_call_id, event_key)",
    "CREATE INDEX requested_calls_by_tool ON {s}requested_calls (tenant, tool, run_no)",
)

# A run that only Ctrl-C has stopped goes on, and so its calls still wait. Any other cancelled run needs a
# person only for a write in doubt, which is one of its last step.
CONSOLE = (
    "ALTER TABLE {s}runs ADD COLUMN asked_at {big}",
    """UPDATE {s}runs AS run SET interrupted = {true}
        WHERE status = 'cancelled' AND mode = 'guarded' AND NOT EXISTS (
            SELECT 1 FROM {s}events AS event
            WHERE event.run_id = run.run_id
                AND event.event_key BETWEEN run.run_no * 16777216 AND run.run_no * 16777216 + 16777215
                AND event.type = 'run.cancelled'
                AND (event.actor IS NOT NULL OR {facts} NOT LIKE '%"interrupt"%')
                AND NOT EXISTS (
                    SELECT 1 FROM {s}events AS later
                    WHERE later.run_id = event.run_id AND later.type = 'run.resumed'
                        AND later.event_key BETWEEN event.event_key AND event.run_no * 16777216 + 16777215
                )
        )""",
    """UPDATE {s}runs AS run SET needs_person = FALSE
        WHERE needs_person = {true} AND status = 'cancelled' AND (interrupted IS NULL OR undecided = 0)
        AND NOT EXISTS (
            SELECT 1 FROM {s}events AS event
            WHERE event.run_id = run.run_id
                AND event.event_key BETWEEN run.run_no * 16777216 AND run.run_no * 16777216 + 16777215
                AND event.step = run.step AND event.type IN ('tool.started', 'tool.failed')
        )""",
    "CREATE INDEX runs_with_errors ON {s}runs (tenant, started_at {no}) WHERE errors > 0",
)

FORKS = tuple(
    f"ALTER TABLE {{s}}runs ADD COLUMN {name} {{text}}" for name in ("forked_from", "forked_to", "fork_id")
)

# The terms are digests in hex, so FTS5 needs no tokenizer, positions or ranks.
SQLITE_SEARCH = (
    """CREATE TABLE search_terms (
        event_key INTEGER PRIMARY KEY, part INTEGER NOT NULL, tenant TEXT NOT NULL, run_id TEXT NOT NULL,
        terms BLOB NOT NULL
    )""",
    """CREATE VIRTUAL TABLE search_words
        USING fts5(terms, content = '', tokenize = 'ascii', detail = 'none', columnsize = 0)""",
    "CREATE VIRTUAL TABLE search_vocabulary USING fts5vocab(search_words, 'row')",
    "CREATE TABLE search_refill (next_key INTEGER NOT NULL)",
)
# Terms are erasable, so they are never sampled. The planner then expects many rows of any term, and would
# start workers for a rare one. Every search reads the whole pending list, so that is kept short.
POSTGRESQL_SEARCH = (
    """CREATE TABLE firstcause.search_terms (
        event_key BIGINT NOT NULL, part INTEGER NOT NULL, tenant TEXT COLLATE "C" NOT NULL,
        run_id TEXT COLLATE "C" NOT NULL, terms TSVECTOR NOT NULL,
        PRIMARY KEY (run_id, event_key, part)
    ) WITH (parallel_workers = 0)""",
    "ALTER TABLE firstcause.search_terms ALTER terms SET STATISTICS 0",
    "CREATE INDEX search_terms_in_order ON firstcause.search_terms (event_key)",
    """CREATE INDEX search_words ON firstcause.search_terms USING gin (terms)
        WITH (gin_pending_list_limit = 1024)""",
    """CREATE TABLE firstcause.search_aliases (
        digest BIGINT NOT NULL, alias BIGINT GENERATED ALWAYS AS IDENTITY UNIQUE, uses BIGINT NOT NULL,
        tenant TEXT COLLATE "C" NOT NULL, PRIMARY KEY (digest, tenant)
    ) WITH (fillfactor = 90)""",
    "ALTER TABLE firstcause.search_aliases ALTER digest SET STATISTICS 0",
)

# ANALYZE copies sample values into pg_statistic, where no erasure reaches them.
ERASABLE = {
    "runs": {"salt": "BYTEA"},
    "bodies": {"content": "BYTEA", "restricted": "BYTEA"},
    "labels": {"digest": "BYTEA"},
    "first_causes": {"fingerprint": 'TEXT COLLATE "C"'},
    "cause_counts": {"fingerprint": 'TEXT COLLATE "C"'},
}


def upgrade() -> None:
    connection = op.get_bind()
    sqlite = connection.dialect.name == "sqlite"
    if not sqlite:
        _stop_sampling(connection)
    for statement in (*CHECKPOINTS, *WORK, *TIMES, *CONSOLE, *REQUESTED_CALLS, *FORKS):
        op.execute(statement.format(**(SQLITE if sqlite else POSTGRESQL)))
    for statement in SQLITE_SEARCH if sqlite else POSTGRESQL_SEARCH:
        op.execute(statement)
    if not sqlite:
        _shard_like_runs(connection, "requested_calls")
        _shard_like_runs(connection, "search_terms")
    _add_usage(connection, sqlite)
    _add_what_proxies_need(sqlite)
    _add_what_restored_families_need(sqlite)
    _add_waiting_roots(sqlite)


def _add_waiting_roots(sqlite: bool) -> None:
    """On Citus it stays on the coordinator, since one statement writes the roots of many traces."""
    words = SQLITE if sqlite else POSTGRESQL
    for statement in (
        """CREATE TABLE {s}waiting_roots (
            tenant {text} NOT NULL, trace_id {text} NOT NULL, priority {big} NOT NULL,
            arrived_at {big} NOT NULL, span {bytes} NOT NULL, PRIMARY KEY (trace_id, tenant)
        ) {clustered}""",
        "CREATE INDEX waiting_roots_by_age ON {s}waiting_roots (arrived_at)",
    ):
        op.execute(statement.format(**words))
    if not sqlite:
        op.execute("ALTER TABLE firstcause.waiting_roots ALTER span SET STATISTICS 0")


def _add_what_restored_families_need(sqlite: bool) -> None:
    words = SQLITE if sqlite else POSTGRESQL
    for statement in (
        "ALTER TABLE {s}runs ADD COLUMN family_id {text}",
        "ALTER TABLE {s}runs ADD COLUMN generation INTEGER",
        """CREATE INDEX runs_of_a_family ON {s}runs (tenant, family_id, generation)
            WHERE family_id IS NOT NULL""",
        "ALTER TABLE {s}restores ADD COLUMN children {bytes}",
    ):
        op.execute(statement.format(**words))


def _add_what_proxies_need(sqlite: bool) -> None:
    words = SQLITE if sqlite else POSTGRESQL
    for statement in (
        """CREATE TABLE {s}digest_keys (
            tenant {text} NOT NULL, secret {bytes} NOT NULL, is_own BOOLEAN NOT NULL,
            PRIMARY KEY (tenant, secret))""",
        "CREATE UNIQUE INDEX digest_keys_own ON {s}digest_keys (tenant) WHERE is_own = {true}",
        """CREATE INDEX runs_unsettled ON {s}runs (tenant, started_at {no})
            WHERE needs_person = {true} AND undecided = 0""",
    ):
        op.execute(statement.format(**words))


def _shard_like_runs(connection: Connection, table: str) -> None:
    """For a new table with rows for each run, if the store is already distributed."""
    is_distributed = "SELECT count(*) FROM pg_dist_partition WHERE logicalrelid = 'firstcause.runs'::regclass"
    if _has_citus(connection) and connection.scalar(text(is_distributed)):
        options = "'run_id', colocate_with => 'firstcause.runs'"
        op.execute(f"SELECT create_distributed_table('firstcause.{table}', {options})")


def _has_citus(connection: Connection) -> bool:
    return bool(connection.scalar(text("SELECT count(*) FROM pg_extension WHERE extname = 'citus'")))


def _add_usage(connection: Connection, sqlite: bool) -> None:
    """The index of usage. It fills itself from the feed."""
    sums = ", ".join(
        f"{name} {{big}} NOT NULL"
        for name in ("input", "output", "cache_read", "cache_write", "cache_write_1h", "reasoning", "cost")
    )
    names = "agent {text} NOT NULL, provider {text} NOT NULL, model {text} NOT NULL"
    words = SQLITE | {"shard": ""} if sqlite else POSTGRESQL | {"shard": "run_id,"}
    for statement in (
        f"""CREATE TABLE {{s}}charges (
            run_no {{big}} NOT NULL, seq INTEGER NOT NULL, tenant {{text}} NOT NULL, run_id {{text}} NOT NULL,
            at {{big}} NOT NULL, {names}, failed INTEGER NOT NULL, {sums},
            PRIMARY KEY ({{shard}} run_no, seq)
        ) {{clustered}}""",
        "CREATE INDEX charges_by_time ON {s}charges (tenant, at)",
        """CREATE TABLE {s}usage_labels (
            run_id {text} NOT NULL, tenant {text} NOT NULL, run_no {big} NOT NULL, parent_id {text},
            own {bytes} NOT NULL, counted {bytes} NOT NULL, PRIMARY KEY (run_id, tenant)
        ) {clustered}""",
        """CREATE INDEX usage_labels_by_parent ON {s}usage_labels (tenant, parent_id)
            WHERE parent_id IS NOT NULL""",
        f"""CREATE TABLE {{s}}usage_counts (
            tenant {{text}} NOT NULL, label_key {{bytes}} NOT NULL, span {{big}} NOT NULL,
            start {{big}} NOT NULL, label {{bytes}} NOT NULL, kind {{bytes}} NOT NULL,
            label_text {{bytes}} NOT NULL, {names},
            size {{big}} NOT NULL, requests {{big}} NOT NULL, failed {{big}} NOT NULL, {sums},
            PRIMARY KEY (tenant, label_key, span, start, label, kind)
        ) {{clustered}}""",
        "CREATE INDEX usage_counts_by_label ON {s}usage_counts (label, span, start)",
    ):
        op.execute(statement.format(**words))
    if not sqlite:
        erasable = {"usage_labels": ("own", "counted"), "usage_counts": ("label_key", "label", "label_text")}
        # The tables have no shards yet, and Citus refuses SET STATISTICS only on one that has.
        for table, columns in erasable.items():
            unsampled = ", ".join(f"ALTER {column} SET STATISTICS 0" for column in columns)
            op.execute(f"ALTER TABLE firstcause.{table} {unsampled}")
        for table in ("charges", "usage_labels"):
            _shard_like_runs(connection, table)


def _stop_sampling(connection: Connection) -> None:
    """Citus refuses to pass SET STATISTICS on, so each shard is told. Later shards copy the table."""
    citus = _has_citus(connection)
    if citus:
        # Over connections of their own, so it must come before this transaction locks any shard.
        for table in ERASABLE:
            _alter_shards(connection, table)
        op.execute("SET LOCAL citus.enable_ddl_propagation = off")
    for table in ERASABLE:
        op.execute(f"ALTER TABLE firstcause.{table} {_changes(table)}")
    if citus:
        op.execute("SET LOCAL citus.enable_ddl_propagation TO DEFAULT")


def _changes(table: str) -> str:
    # A target of 0 only stops the sampling. Giving a column the type that it has drops what was sampled,
    # rewrites no row, and needs no superuser, as deleting from pg_statistic would.
    return ", ".join(
        f"ALTER {column} TYPE {kind}, ALTER {column} SET STATISTICS 0"
        for column, kind in ERASABLE[table].items()
    )


def _alter_shards(connection: Connection, table: str) -> None:
    """Commits shard by shard. Doing it again after a failure does no harm."""
    allow = "SET LOCAL citus.enable_manual_changes_to_shards = on"
    failure = connection.execute(
        text(
            "SELECT nodename, result "
            "FROM pg_dist_partition, run_command_on_placements(logicalrelid, :command) "
            "WHERE logicalrelid = to_regclass(:table) AND NOT success"
        ),
        {
            "table": f"firstcause.{table}",
            "command": f"DO $$ BEGIN {allow}; ALTER TABLE %s {_changes(table)}; END $$",
        },
    ).first()
    if failure:
        raise Unavailable(f"a shard of {table} on {failure.nodename} was not migrated: {failure.result}")
