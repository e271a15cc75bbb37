"""Signing in and out."""

import re

from starlette.responses import Response

from firstcause.api.web.links import ROOT, url
from firstcause.api.web.sessions import LinkSessions
from firstcause.api.web.visit import Visit, redirect
from firstcause.eventstore.errors import Refused

# No dot or slash follows the root, so the address cannot lead out of the console.
_OWN_PAGE = re.compile(rf"{ROOT}/[a-z]*(\?[!-~]*)?")


def ask_to_sign_in(visit: Visit) -> Response:
    posted = "1" if visit.request.method == "POST" else None
    return redirect(url("signin", next=visit.here(), posted=posted))


def show_form(visit: Visit) -> Response:
    return redirect(_next(visit)) if visit.signed_in else _form(visit)


def submit_form(visit: Visit) -> Response:
    if isinstance(visit.sessions, LinkSessions):
        visit.sessions.announce_code()
        return redirect(url("signin", printed=1, next=_next(visit)))
    return _begin(visit, visit.form.get("token", "").strip())


def enter_by_link(visit: Visit) -> Response:
    # A token lasts, so it must never travel in an address.
    if not isinstance(visit.sessions, LinkSessions):
        return redirect(url("signin"))
    return _begin(visit, visit.query.get("code", ""), fallback=redirect(url()) if visit.signed_in else None)


def sign_out(visit: Visit) -> Response:
    if visit.signed_in:
        visit.sessions.end(visit.secret)
    response = redirect(url("signin"))
    response.delete_cookie(visit.sessions.cookie, path=ROOT)
    return response


def _begin(visit: Visit, credential: str, fallback: Response | None = None) -> Response:
    try:
        secret = visit.sessions.begin(credential)
    except Refused as refusal:
        return fallback or _form(visit, refusal.detail)
    if visit.signed_in:
        visit.sessions.end(visit.secret)
    visit.secret = secret
    return visit.set_cookie(redirect(_next(visit)))


def _form(visit: Visit, problem: str | None = None) -> Response:
    by_link = isinstance(visit.sessions, LinkSessions)
    action = url("signin", next=_next(visit))
    page = visit.render("signin", 401 if problem else 200, problem=problem, by_link=by_link, action=action)
    return page if visit.sessions.cookie in visit.request.cookies else visit.set_cookie(page)


def _next(visit: Visit) -> str:
    wanted = visit.query.get("next", "")
    return wanted if _OWN_PAGE.fullmatch(wanted) else url()
