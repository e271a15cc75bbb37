import sqlite3
import stat
import subprocess
import sys
from contextlib import closing

import pytest
from sqlalchemy import inspect, update

import firstcause
from firstcause.eventstore import tables
from tests.support.story import refusal, run_started, said


@pytest.mark.undistributed
def test_reading_a_missing_store_creates_nothing(db, tmp_path):
    for _ in range(2):
        assert refusal(firstcause.open, db, create=False).code == "not_found"
    assert list(tmp_path.iterdir()) == []


def test_the_migration_makes_the_columns_that_queries_use(db):
    with firstcause.open(db) as store, store.database.reading() as connection:
        schema = None if connection.dialect.name == "sqlite" else tables.SCHEMA
        for table in tables.metadata.tables.values():
            if table.name == "search_aliases" and schema is None:
                continue
            made = {column["name"] for column in inspect(connection).get_columns(table.name, schema)}
            for_shards = {"run_id"} if table is tables.bodies and schema is None else set()
            assert made == set(table.columns.keys()) - for_shards
        assert store.database.revision() == tables.REVISION


def test_a_store_of_a_newer_release_is_refused_by_name(db):
    with firstcause.open(db) as store, store.database.writing() as connection:
        prefix = "" if connection.dialect.name == "sqlite" else "firstcause."
        connection.exec_driver_sql(f"UPDATE {prefix}firstcause_version SET version_num = '0099'")
    refused = refusal(firstcause.open, db)
    assert (refused.code, "0099" in refused.detail) == ("incompatible_store", True)


def test_the_database_itself_refuses_to_change_an_event(db):
    with firstcause.open(db) as store:
        stored = store.append("run", [run_started(), said()])
        sqlite = store.database.engine.dialect.name == "sqlite"
        table = "events" if sqlite else "firstcause.events"
        wholesale = "REPLACE INTO events SELECT * FROM events" if sqlite else f"TRUNCATE {table}"
        for statement in (f"UPDATE {table} SET type = 'x.other'", f"DELETE FROM {table}", wholesale):
            with (
                pytest.raises(firstcause.Unavailable, match="append-only"),
                store.database.writing() as connection,
            ):
                connection.exec_driver_sql(statement)
        assert list(store.events("run")) == stored


def test_tenants_share_nothing(db):
    with firstcause.open(db, tenant="a") as first, firstcause.open(db, tenant="b") as second:
        first.append("run", [run_started(id="e", labels={"k": 1}), said()])
        assert list(second.runs()) == list(second.runs(labels={"k": 1})) == []
        assert list(second.events()) == list(second.events(type="run.started")) == []
        assert second.append("run", [run_started(id="e")])[0].hash != next(first.events()).hash


def test_a_snapshot_of_another_version_is_passed_over(db):
    with firstcause.open(db) as store:
        store.append("run", [run_started(), *(said() for _ in range(100))])
        before = store.state("run")
        with store.database.writing() as connection:
            changed = update(tables.metadata.tables["firstcause.snapshots"]).values(version=0, state=b"?")
            assert connection.execute(changed).rowcount == 1
        assert store.state("run") == before


def test_a_new_file_is_durable_and_its_owners_alone(tmp_path):
    path = tmp_path / "odd ?#%20 name.db"
    with firstcause.open(path) as store, store.database.reading() as connection:
        settings = [
            connection.exec_driver_sql(f"PRAGMA {name}").scalar() for name in ("journal_mode", "synchronous")
        ]
    assert settings == ["wal", 2]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_another_programs_file_is_left_alone(tmp_path):
    database, notes = tmp_path / "app.db", tmp_path / "notes.txt"
    with closing(sqlite3.connect(database)) as connection:
        connection.execute("CREATE TABLE events (name)")
    notes.write_text("not a database\n" * 100)
    for path in (database, notes):
        before = path.read_bytes()
        assert refusal(firstcause.open, path).code == "incompatible_store"
        assert path.read_bytes() == before


@pytest.mark.parametrize(
    "target",
    [
        "mysql://u:hunter2@h/db",
        "postgresql:/u:hunter2@h/db",
        "host=h password=hunter2",
        "postgresql://u:hunter2@x@127.0.0.1/db",
        "postgresql://u:hunter2/x@127.0.0.1/db",
        "postgresql://u:hunter2%zz@127.0.0.1/db",
        "u:hunter2@h/db",
        "C:/postgresql://u:hunter2@h/db",
        ":memory:",
    ],
)
def test_a_target_that_is_no_store_is_refused_without_its_password(target):
    refused = refusal(firstcause.open, target)
    assert (refused.code, "hunter2" in str(refused)) == ("invalid_request", False)


@pytest.mark.parametrize("path", [r"C:\Users\ana@corp\runs.db", "d:/ana@corp.db", r"\\?\C:\ana@corp.db"])
def test_a_windows_path_with_an_at_sign_is_a_path(path):
    refused = refusal(firstcause.open, path, create=False)
    assert (refused.code, refused.detail) == ("not_found", f"there is no store at {path}")


def test_too_old_a_sqlite_is_refused_by_name_before_a_file_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    refused = refusal(firstcause.open, tmp_path / "runs.db")
    assert "SQLite 3.34.1" in refused.detail and "3.35 or newer" in refused.detail
    assert list(tmp_path.iterdir()) == []


def test_an_unreachable_database_is_named_without_its_password(postgres_db):
    target = postgres_db.replace("@", ":hunter2@", 1).replace("firstcause_test_", "missing_")
    with pytest.raises(firstcause.Unavailable, match="missing_") as caught:
        firstcause.open(target)
    assert "hunter2" not in str(caught.value)


def test_opening_a_current_store_loads_no_web_stack_and_no_alembic(tmp_path):
    firstcause.open(tmp_path / "runs.db").close()
    code = "import sys, firstcause; firstcause.open(sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, tmp_path / "runs.db"], text=True).split()
    assert {"alembic", "fastapi", "starlette", "httpx", "rich", "jinja2", "psycopg"}.isdisjoint(loaded)
