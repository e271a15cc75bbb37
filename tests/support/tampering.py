"""Edits a store's database directly, as someone with every right on it could."""

from sqlalchemy import text

from firstcause.eventstore import bodies, codec, log
from firstcause.eventstore.audit import find_run
from firstcause.eventstore.records import NO_HASH, chain_hash

PER_RUN_TABLES = (
    "events",
    "bodies",
    "runs",
    "snapshots",
    "calls",
    "labels",
    "first_causes",
    "requested_calls",
    "search_terms",
    "restores",
    "feed",
)
_ORPHANED_BODIES = "DELETE FROM bodies WHERE event_key NOT IN (SELECT event_key FROM events)"


def sql(store, *statements, **values):
    """Runs statements past the triggers, and returns the rows of the last."""
    with store.database.writing() as connection:
        if connection.dialect.name == "sqlite":
            for trigger in ("update", "delete", "replace"):
                connection.exec_driver_sql(f"DROP TRIGGER IF EXISTS events_refuse_{trigger}")
        else:
            connection.exec_driver_sql("SET LOCAL search_path = firstcause")
            for trigger in ("change", "row_change"):
                connection.exec_driver_sql(f"DROP TRIGGER IF EXISTS events_refuse_{trigger} ON events")
        for statement in statements:
            result = connection.execute(text(statement), values)
        return result.all() if result.returns_rows else None


def body_of(run_id, seq):
    """A condition on `bodies`."""
    return f"event_key IN (SELECT event_key FROM events WHERE run_id = '{run_id}' AND seq = {seq})"


def records(store, run_id):
    with store.database.reading() as connection:
        return list(log.read_run(connection, find_run(connection, store.tenant, run_id)))


def set_content(store, run_id, seq, content):
    sql(store, f"UPDATE bodies SET content = :content WHERE {body_of(run_id, seq)}", content=content)


def delete_run(store, run_id):
    deletions = (f"DELETE FROM {table} WHERE run_id = :run" for table in PER_RUN_TABLES if table != "bodies")
    sql(store, *deletions, _ORPHANED_BODIES, run=run_id)


def cut_tail(store, run_id, keep):
    """Leaves a store that is in agreement with itself."""
    sql(
        store,
        "DELETE FROM events WHERE run_id = :run AND seq > :keep",
        _ORPHANED_BODIES,
        run=run_id,
        keep=keep,
    )
    _cover_tracks(store, run_id)


def rewrite(store, run_id, seq, data):
    """Changes one event's content, and gives it and all later events fresh hashes."""
    set_content(store, run_id, seq, bodies.new_body(codec.dumps(data)).stored)
    previous = NO_HASH
    for record in records(store, run_id):
        restricted = record.restricted and bodies.digest_of(record.restricted)
        previous = chain_hash(previous, record, bodies.digest_of(record.content), restricted)
        change = "UPDATE events SET hash = :hash WHERE run_id = :run AND seq = :seq"
        sql(store, change, hash=previous, run=run_id, seq=record.seq)
    _cover_tracks(store, run_id)


def _cover_tracks(store, run_id):
    last = records(store, run_id)[-1]
    change = "UPDATE runs SET seq = :seq, hash = :hash WHERE run_id = :run"
    sql(store, change, seq=last.seq, hash=last.hash, run=run_id)
    store.rebuild()


def named(result):
    """Where each problem of a check lies."""
    return [(problem.kind, problem.run_id, problem.seq) for problem in result.problems]
