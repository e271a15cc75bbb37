"""The store on SQLite or PostgreSQL."""

import re
from typing import Self

from firstcause import migrations
from firstcause.api.local import (
    appends,
    claims,
    diffs,
    digest_keys,
    erasures,
    exports,
    feed,
    first_causes,
    forks,
    leases,
    new_runs,
    rebuilds,
    restores,
    runs,
    search,
    sending,
    usage,
    verification,
    waiting_roots,
    work,
)
from firstcause.api.local.base import LocalBase
from firstcause.api.local.head import Author
from firstcause.api.local.writer import Writer
from firstcause.eventstore.database import Database
from firstcause.eventstore.errors import Refused
from firstcause.projections.policy import Policy
from firstcause.projections.secrets import old_errors

LOCAL_AUTHOR = "local"
_SCHEME = re.compile(r"([a-zA-Z][\w+]+)://")
# A mistyped URL may hold a password, which must not become a file's name. A drive's colon is no sign of one.
_WINDOWS_DRIVE = re.compile(r"^([\\/]{2}[?.][\\/])?[a-zA-Z]:(?=[\\/])")
_CREDENTIALS = re.compile(r"\b(password|dbname)=|:.*@")


class LocalStore(LocalBase):
    """Each operation is a function in the module of its subject. mypy checks it against its declaration."""

    format_found: str | None
    """What `open` found, before any migration. None if it made the store."""

    append = appends.append
    try_appends = appends.try_appends
    observe = appends.observe
    new_runs = new_runs.new_runs
    waiting_roots = waiting_roots.waiting_roots
    observe_in_batches = appends.observe_in_batches

    begin = claims.begin
    claim = claims.claim
    heartbeat = leases.heartbeat
    heartbeats = leases.heartbeats
    release = leases.release
    park = leases.park
    clock = leases.read_clock
    digest_key = digest_keys.digest_key

    send = sending.send
    ready_runs = work.ready_runs
    backlog = work.backlog

    event_page = runs.event_page
    run_page = runs.run_page
    run = runs.run
    state = runs.state
    call = runs.call
    transcript = runs.transcript

    fork_run = forks.fork_run

    causes = first_causes.causes
    cause_groups = first_causes.cause_groups
    cause_run_page = first_causes.cause_run_page
    cause_buckets = first_causes.cause_buckets

    diff = diffs.diff

    search_page = search.search_page

    usage_rows = usage.usage_rows
    run_usage = usage.run_usage

    feed_page = feed.feed_page

    verify_steps = verification.verify_steps
    seal = verification.seal

    rebuild = rebuilds.rebuild

    export_lines = exports.export_lines

    restore = restores.restore
    adopt = restores.adopt

    erasure = erasures.erasure
    place_hold = erasures.place_hold
    lift_hold = erasures.lift_hold

    @classmethod
    def open(
        cls, target: str, tenant: str, policy: Policy, *, create: bool = True, migrate: bool = False
    ) -> Self:
        database = _database_at(target)
        try:
            store = cls(database, Writer(database), Author(tenant, LOCAL_AUTHOR, policy))
            store.format_found = migrations.prepare(
                database, create=create, migrate=migrate, sequel=old_errors.mask_all_stored
            )
        except BaseException:
            database.close()
            raise
        return store

    def acting_as(self, tenant: str, name: str) -> Self:
        """The same database and connections, seen as another tenant and writing under another name."""
        return type(self)(self.database, self.writer, Author(tenant, name, self.policy))

    def _disconnect(self) -> None:
        self.database.close()


def _database_at(target: str) -> Database:
    scheme = match[1].lower() if (match := _SCHEME.match(target)) else None
    if scheme in ("postgresql", "postgres", "postgresql+psycopg"):
        try:
            from firstcause.eventstore.postgres import PostgreSQL
        except ModuleNotFoundError:
            raise Refused(
                "invalid_request", "PostgreSQL needs an extra: pip install 'firstcause[postgres]'"
            ) from None
        return PostgreSQL(target)
    # A store in memory would lose what it had acknowledged.
    if scheme or target in ("", ":memory:") or _CREDENTIALS.search(_WINDOWS_DRIVE.sub("", target)):
        raise Refused("invalid_request", "a store is a file's path, a postgresql:// URL or an http(s):// URL")
    from firstcause.eventstore.sqlite import SQLite

    return SQLite(target)
