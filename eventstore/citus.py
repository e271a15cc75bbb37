"""Spreads a PostgreSQL store over the workers of a Citus cluster."""

from sqlalchemy import Connection

from firstcause.eventstore.database import Database
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.stored import View
from firstcause.eventstore.tables import SCHEMA

# All of one run lies in one shard. The feed is joined with events, so every worker has a copy of it.
# The other tables are small, or hold a day's rows, and stay on the coordinator.
_BY_RUN = (
    "runs",
    "events",
    "bodies",
    "snapshots",
    "calls",
    "labels",
    "first_causes",
    "requested_calls",
    "search_terms",
    "restores",
    "charges",
    "usage_labels",
)
_ON_EVERY_WORKER = ("feed",)


class Distribution(View):
    shards: int
    workers: int
    changed: bool


def distribute(database: Database, shards: int) -> Distribution:
    """In one transaction, during which appends wait. Does nothing to a store that is distributed."""
    if database.engine.dialect.name != "postgresql":
        raise Refused("invalid_request", "only a PostgreSQL store can be distributed")
    with database.migrating() as connection:
        if not _count(connection, "pg_extension WHERE extname = 'citus'"):
            raise Refused(
                "invalid_request", f"{database} lacks Citus: run CREATE EXTENSION citus on every node"
            )
        workers = _count(connection, "citus_get_active_worker_nodes()")
        if not workers:
            raise Refused("invalid_request", f"{database} has no workers: add them with citus_add_node")
        existing = _count(connection, f"pg_dist_shard WHERE logicalrelid = '{SCHEMA}.events'::regclass")
        if not existing:
            _distribute(connection, shards)
    return Distribution(shards=existing or shards, workers=workers, changed=not existing)


def _count(connection: Connection, source: str) -> int:
    return int(connection.exec_driver_sql(f"SELECT count(*) FROM {source}").scalar_one())


def _distribute(connection: Connection, shards: int) -> None:
    run = connection.exec_driver_sql
    tables = [f"{SCHEMA}.{name}" for name in (*_BY_RUN, *_ON_EVERY_WORKER)]
    run("SET LOCAL citus.multi_shard_modify_mode = 'sequential'; SET LOCAL citus.enable_unsafe_triggers = on")
    run(f"LOCK TABLE {', '.join(tables)}")
    # The trigger would refuse to let the coordinator's copy of the events be removed.
    trigger = run(
        "SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE tgname = 'events_refuse_change'"
    ).scalar_one()
    run(f"DROP TRIGGER events_refuse_change ON {SCHEMA}.events")
    first, *others = tables[: len(_BY_RUN)]
    options = f"shard_count => {shards}, colocate_with => 'none'"
    run(f"SELECT create_distributed_table('{first}', 'run_id', {options})")
    for table in others:
        run(f"SELECT create_distributed_table('{table}', 'run_id', colocate_with => '{first}')")
    for table in tables[len(_BY_RUN) :]:
        run(f"SELECT create_reference_table('{table}')")
    # What stayed behind on the coordinator would be out of erasure's reach.
    for table in tables:
        run(f"SELECT truncate_local_data_after_distributing_table('{table}')")
    run(trigger)
    # On a distributed table, UPDATE and DELETE fire only the triggers of rows.
    run(
        f"CREATE TRIGGER events_refuse_row_change BEFORE UPDATE OR DELETE ON {SCHEMA}.events "
        f"FOR EACH ROW EXECUTE FUNCTION {SCHEMA}.refuse_change()"
    )
