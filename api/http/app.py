"""The ASGI application."""

import threading
from collections import defaultdict
from importlib.metadata import version

from anyio import CapacityLimiter
from fastapi import FastAPI

from firstcause.api.access.tokens import Tokens
from firstcause.api.http import problems
from firstcause.api.http.authentication import Authenticator
from firstcause.api.http.gate import Gate
from firstcause.api.http.limits import MAX_BODY_BYTES
from firstcause.api.http.metrics import Metrics
from firstcause.api.http.routes import (
    appending,
    causes,
    feed,
    importing,
    leases,
    people,
    proof,
    reading,
    service,
    traces,
)
from firstcause.api.local.store import LocalStore
from firstcause.api.web.app import mount_console

# In the order in which they are tried: the busiest first.
ROUTERS = (
    appending.router,
    leases.router,
    reading.router,
    people.router,
    causes.router,
    feed.router,
    traces.router,
    importing.router,
    proof.router,
    service.router,
)

# However many follow the feed, they leave the database's connections to the writers.
_FEED_THREADS = 4


def create_app(store: LocalStore, *, max_body_bytes: int = MAX_BODY_BYTES) -> FastAPI:
    """The service for every tenant of the store's database. The caller closes the store."""
    app = FastAPI(
        title="firstcause",
        summary="An event-sourced log for AI agent runs.",
        version=version("firstcause"),
        openapi_url=None,
        redirect_slashes=False,
        separate_input_output_schemas=False,
        exception_handlers=dict.fromkeys(problems.EXPECTED, problems.answer),
        # FastAPI's own would hand stacks and rejected values to any exporter that the environment names.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    state = app.state
    state.max_body_bytes = max_body_bytes
    state.authenticator = Authenticator(Tokens(store.database))
    state.metrics = defaultdict(Metrics)
    state.appender = appending.Appender(store.writer)
    state.feed_threads = CapacityLimiter(_FEED_THREADS)
    state.stopping = threading.Event()
    for router in ROUTERS:
        app.router.routes += router.routes
    mount_console(app, store)
    app.add_middleware(Gate, store=store, authenticator=state.authenticator, metrics=state.metrics)
    return app
