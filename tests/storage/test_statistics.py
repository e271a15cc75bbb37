"""PostgreSQL's planner statistics hold nothing that an erasure removes."""

import uuid
from urllib.parse import urlsplit

import pytest

import firstcause
from tests.support.citus import sql
from tests.support.cli import run
from tests.support.statistics import erasable_values, fill, first_format, sampled
from tests.support.story import refusal

pytestmark = pytest.mark.undistributed


def test_nothing_that_an_erasure_removes_is_sampled(postgres_db):
    with firstcause.open(postgres_db) as store:
        fill(store, with_usage=True)
        sql(postgres_db, "ANALYZE")
        removed = erasable_values(store)
    assert len(removed) > 100
    assert "customer-run-7" in sampled(postgres_db)
    assert [value for value in removed if value in sampled(postgres_db)] == []


@pytest.fixture
def owners_url(postgres_url, postgres_db):
    """As a role that owns the schema and nothing else."""
    role, url = f"owner_{uuid.uuid4().hex}", urlsplit(postgres_db)
    sql(postgres_db, f"CREATE ROLE {role} LOGIN PASSWORD 'x'; CREATE SCHEMA firstcause AUTHORIZATION {role}")
    yield url._replace(netloc=f"{role}:x@{url.netloc.rpartition('@')[2]}").geturl()
    sql(postgres_db, f"DROP OWNED BY {role} CASCADE; DROP ROLE {role}")


def test_a_role_that_may_not_migrate_is_told_who_may(postgres_db, owners_url):
    with first_format(postgres_db):
        pass
    refused = run("--db", owners_url, "migrate")
    assert refused.status == 1 and "Connect as the tables' owner" in refused.err


def test_the_owners_migration_drops_what_was_sampled_and_rewrites_no_table(postgres_db, owners_url):
    with first_format(owners_url) as store:
        fill(store)
        sql(owners_url, "ANALYZE")
        removed = erasable_values(store, keep="customer-run-0")
        seal = store.seal()
    files = "SELECT relname, relfilenode FROM pg_class WHERE relkind = 'r' ORDER BY oid"
    before, samples = sql(postgres_db, files), sampled(postgres_db)
    assert {column for value, column in removed.items() if value in samples} >= {
        "runs.salt",
        "bodies.content",
        "bodies.restricted",
        "labels.digest",
        "cause_counts.fingerprint",
    }
    assert "run firstcause migrate" in refusal(firstcause.open, owners_url).detail

    assert run("migrate", "--db", owners_url).status == 0
    samples = sampled(postgres_db)
    assert [value for value in removed if value in samples] == []
    assert "customer-run-7" in samples
    assert set(sql(postgres_db, files)) >= set(before)
    with firstcause.open(owners_url) as store:
        assert store.verify(seal).ok
        assert [each.run_id for each in store.runs(labels={"customer": "c-0"})] == ["customer-run-0"]
