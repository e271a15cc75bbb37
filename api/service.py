"""What `firstcause serve` serves: the HTTP API and the console."""

from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import FastAPI

from firstcause.api.http.app import create_api
from firstcause.api.http.limits import MAX_BODY_BYTES
from firstcause.api.local.store import LocalStore
from firstcause.api.web.app import mount_console
from firstcause.projections.policy import Policy


def create_app(store: LocalStore, *, max_body_bytes: int = MAX_BODY_BYTES) -> FastAPI:
    """The service for every tenant of the store's database. The caller closes the store."""
    app = create_api(store, max_body_bytes)
    mount_console(app, store)
    return app


@contextmanager
def open_app(target: str, tenant: str, policy: Policy, max_body_bytes: int) -> Iterator[FastAPI]:
    """`create_app` for one of several processes, on a store that their parent has made or migrated."""
    with LocalStore.open(target, tenant, policy, create=False) as store:
        yield create_app(store, max_body_bytes=max_body_bytes)
