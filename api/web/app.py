"""Routes a request to its page, past the checks that every page shares."""

import hmac
from collections.abc import Callable
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import parse_qsl

from fastapi import FastAPI
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from firstcause.api.access.caller import Caller
from firstcause.api.http import problems
from firstcause.api.http.bodies import read_body
from firstcause.api.local.store import LocalStore
from firstcause.api.web import (
    calls,
    causes,
    control,
    diff,
    forks,
    inbox,
    outcomes,
    run,
    runs,
    search,
    signin,
    usage,
)
from firstcause.api.web.links import ROOT, url
from firstcause.api.web.sessions import Sessions, TokenSessions
from firstcause.api.web.visit import Visit, redirect
from firstcause.eventstore.errors import Refused, Unavailable

MAX_FORM_BYTES = 2**20
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}
_STATUS = {"unauthorized": 401, "forbidden": 403, "not_found": 404, "too_large": 413, "invalid_request": 400}


class Page(NamedTuple):
    method: str
    path: str
    answer: Callable[[Visit], Response]
    public: bool = False
    if_outdated: Callable[[Visit], Response] | None = None
    """Answers a form that this console drew for an earlier session, as in a tab that was left open."""


def _ask_again(show: Callable[[Visit, int, str], Response]) -> Callable[[Visit], Response]:
    def answer(visit: Visit) -> Response:
        name = visit.caller.token.name
        return show(visit, 409, f"you have signed in as {name} since this page was loaded: answer again")

    return answer


PAGES = (
    Page("GET", "/", runs.list_runs),
    Page("GET", "/search", search.search),
    Page("GET", "/run", run.show_run),
    Page("GET", "/step", run.go_to_step),
    Page("GET", "/pulse", run.pulse),
    Page("GET", "/event", run.show_event),
    Page("POST", "/event", run.show_restricted, if_outdated=run.show_event),
    Page("GET", "/tree", run.show_tree),
    Page("GET", "/diff", diff.show_diff),
    Page("GET", "/inbox", inbox.show_inbox),
    Page("GET", "/call", calls.show_call),
    Page("POST", "/call", calls.answer_call, if_outdated=_ask_again(calls.show_call)),
    Page("GET", "/control", control.show_control),
    Page("POST", "/control", control.control_run, if_outdated=_ask_again(control.show_control)),
    Page("GET", "/fork", forks.show_fork),
    Page("POST", "/fork", forks.fork_run, if_outdated=_ask_again(forks.show_fork)),
    Page("GET", "/answered", outcomes.show_outcome),
    Page("GET", "/causes", causes.list_causes),
    Page("GET", "/cause", causes.show_cause),
    Page("GET", "/usage", usage.show_usage),
    Page("GET", "/signin", signin.show_form, public=True),
    Page("POST", "/signin", signin.submit_form, public=True, if_outdated=signin.show_form),
    Page("GET", "/enter", signin.enter_by_link, public=True),
    Page("POST", "/signout", signin.sign_out, public=True, if_outdated=signin.sign_out),
)


def mount_console(app: FastAPI, store: LocalStore, sessions: Sessions | None = None) -> None:
    """Serves the console under /ui. People sign in with their tokens, unless `sessions` has another way."""
    signed = sessions or TokenSessions(store.database)

    def route(page: Page) -> Route:
        async def endpoint(request: Request) -> Response:
            visit = Visit(request, signed)
            try:
                if page.method == "POST":
                    body = await read_body(request)
                    visit.form = dict(parse_qsl(body.decode(errors="replace"), keep_blank_values=True))
                return await run_in_threadpool(_answer, page, visit, store)
            except Exception as error:
                return await run_in_threadpool(_error_page, visit, error)

        return Route(page.path, endpoint, methods=[page.method])

    def no_route(request: Request, error: Exception) -> Response:
        return _error_page(Visit(request, signed), error)

    console = Starlette(
        routes=[
            *map(route, PAGES),
            Mount("/static", StaticFiles(packages=[("firstcause.api.web", "static")])),
        ],
        middleware=[Middleware(_SafeHeaders)],
        exception_handlers={HTTPException: no_route},
    )
    console.router.redirect_slashes = False
    console.state.max_body_bytes = MAX_FORM_BYTES
    app.router.routes += [Route(ROOT, to_console), Mount(ROOT, console)]


async def to_console(request: Request) -> Response:
    return redirect(url())


def _answer(page: Page, visit: Visit, store: LocalStore) -> Response:
    if token := visit.sessions.find(visit.secret):
        visit.signed_in = Caller(store, token)
    if not page.public:
        if visit.signed_in is None:
            return signin.ask_to_sign_in(visit)
        visit.caller.require("read")
    if page.method != "POST" or _is_of_this_session(visit):
        return page.answer(visit)
    if page.if_outdated and _is_from_own_page(visit):
        return page.if_outdated(visit)
    raise Refused(
        "forbidden",
        "this form is from another site or an earlier session, so nothing was changed. "
        "Reload its page and try again",
    )


def _is_of_this_session(visit: Visit) -> bool:
    # A sibling site can plant a cookie whose form token it knows, but it cannot write this header.
    from_here = visit.request.headers.get("sec-fetch-site", "none") in ("same-origin", "none")
    return from_here and hmac.compare_digest(visit.form.get("csrf", "").encode(), visit.csrf.encode())


def _is_from_own_page(visit: Visit) -> bool:
    """By the browser's own word. Over plain HTTP it sends only the origin."""
    headers = visit.request.headers
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] == "same-origin"
    return headers.get("origin") == f"http://{headers.get('host')}"


def _error_page(visit: Visit, error: Exception) -> Response:
    match error:
        case Refused():
            status, detail = _STATUS.get(error.code, 409), error.detail
        case HTTPException(status_code=404):
            status, detail = 404, "there is no page at this address"
        case HTTPException():
            status, detail = error.status_code, error.detail
        case ClientDisconnect():
            status, detail = 400, "the form was cut short"
        case Unavailable():
            problems.log_failure(error)
            status, detail = 503, "the store cannot be reached just now. It is safe to try again"
        case _:
            problems.log_failure(error)
            status, detail = 500, "the server failed, and its log says where"
    return visit.render("error", status, status=HTTPStatus(status), detail=detail)


class _SafeHeaders:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        caching = "no-cache" if scope["path"].startswith(url("static/")) else "no-store"

        async def reply(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update({**HEADERS, "Cache-Control": caching})
            await send(message)

        await self._app(scope, receive, reply)
