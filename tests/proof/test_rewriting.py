import sqlite3

import pytest
from sqlalchemy import event as engine_events

import firstcause
from firstcause.eventstore import sqlite
from tests.support.story import run_started


def test_a_writer_outwaits_the_rewriting_of_the_file_and_no_other_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "BUSY_TIMEOUT_S", 0.01)
    path, tries = tmp_path / "store.db", []
    with firstcause.open(path) as eraser, firstcause.open(path) as writer:
        holder = sqlite3.connect(path, isolation_level=None)

        @engine_events.listens_for(writer.database.engine, "before_cursor_execute")
        def let_go_at_the_third_try(connection, cursor, statement, *_):
            tries.extend([statement] if statement == "BEGIN IMMEDIATE" else [])
            if len(tries) == 3:
                holder.rollback()

        with eraser.database.rewriting():
            holder.execute("BEGIN IMMEDIATE")
            writer.append("patient", run_started())
        holder.execute("BEGIN IMMEDIATE")
        tries.append("never again")
        with pytest.raises(firstcause.Unavailable):
            writer.append("late", run_started())
        holder.close()
        assert [run.run_id for run in eraser.runs()] == ["patient"]
