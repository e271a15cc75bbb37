"""The HTTP API as an ASGI application."""

import threading
from importlib.metadata import version

from anyio import CapacityLimiter
from fastapi import FastAPI

from firstcause.api.access.tokens import Tokens
from firstcause.api.http import appending, problems
from firstcause.api.http.authentication import Authenticator
from firstcause.api.http.derived_routes import router_for
from firstcause.api.http.gate import Gate
from firstcause.api.http.metrics import Metrics
from firstcause.api.http.routes import classification, feed, imports, proof, runs, service, traces
from firstcause.api.local.store import LocalStore
from firstcause.api.operations import operations_of
from firstcause.api.store import Store

_WRITTEN_OUT = [
    each.router for each in (appending, runs, feed, traces, imports, proof, classification, service)
]
_SERVED = {getattr(route, "name", None) for router in _WRITTEN_OUT for route in router.routes}
_DERIVED = router_for(each for each in operations_of(Store) if each.route_name not in _SERVED)
# In the order in which they are tried: the busiest first.
ROUTERS = (_WRITTEN_OUT[0], _DERIVED, *_WRITTEN_OUT[1:])

# However many follow the feed, they leave the database's connections to the writers.
_FEED_THREADS = 4


def create_api(store: LocalStore, max_body_bytes: int) -> FastAPI:
    """The routes, behind the check of tokens."""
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
    tokens = Tokens(store.database)
    state.authenticator = Authenticator(tokens)
    state.metrics = Metrics()
    state.appender = appending.Appender(store, tokens, max_body_bytes)
    state.feed_threads = CapacityLimiter(_FEED_THREADS)
    state.stopping = threading.Event()
    for router in ROUTERS:
        app.router.routes += router.routes
    app.add_middleware(
        Gate, store=store, authenticator=state.authenticator, appender=state.appender, metrics=state.metrics
    )
    return app
