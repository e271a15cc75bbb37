"""One request for a page: who asks, what they sent, and the way to answer."""

import hmac
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from firstcause.api import narration
from firstcause.api.access.caller import Caller
from firstcause.api.local.store import LocalStore
from firstcause.api.web import edits, history, links, text, waiting
from firstcause.api.web.sessions import Sessions, new_secret
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.records import MAX_SEQ
from firstcause.projections.run.views import HALTS

templates = Environment(
    loader=PackageLoader("firstcause.api.web"),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=text.harmless,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.globals.update(url=links.url, run_url=links.run_url, narration=narration, halts=HALTS)
templates.filters.update(
    ago=text.ago,
    clock=text.clock,
    duration=text.duration,
    exact=text.exact,
    in_words=history.in_words,
    mark=edits.mark_of,
    sentence=text.sentence,
    counted=narration.counted,
    brief=narration.brief,
    grouped="{:,}".format,
    spaced=lambda code: code.replace("_", " "),
)


@dataclass
class Visit:
    request: Request
    sessions: Sessions
    form: dict[str, str] = field(default_factory=dict)
    signed_in: Caller | None = None

    def __post_init__(self) -> None:
        self.query = self.request.query_params
        # Before sign-in the cookie stands for nobody, and only ties the form to this browser.
        self.secret = self.request.cookies.get(self.sessions.cookie) or new_secret()

    @property
    def caller(self) -> Caller:
        if self.signed_in is None:
            raise Refused("unauthorized", "sign in first")
        return self.signed_in

    @property
    def store(self) -> LocalStore:
        return self.caller.store

    @property
    def csrf(self) -> str:
        return hmac.new(self.secret.encode(), b"csrf", "sha256").hexdigest()

    def text(self, name: str) -> str:
        if not self.query.get(name):
            raise Refused("invalid_request", f"the address lacks its `{name}`")
        return self.query[name]

    def typed(self, name: str) -> str:
        # Browsers send every line break as CRLF.
        return self.form.get(name, "").replace("\r\n", "\n").strip()

    def has_edited(self) -> bool:
        """Whether the form's arguments are no longer those that it was drawn with."""
        is_as_drawn = edits.mark_of(self.typed("arguments")) == self.form.get("drawn_with")
        return "arguments" in self.form and not is_as_drawn

    def number(self, name: str) -> int | None:
        return self.required_number(name) if self.query.get(name) else None

    def required_number(self, name: str) -> int:
        given = self.text(name)
        if not (given.isascii() and given.isdigit() and len(given) < 11 and int(given) <= MAX_SEQ):
            raise Refused("invalid_request", f"`{name}` must be a whole number, up to {MAX_SEQ:,}")
        return int(given)

    def moment(self, name: str) -> datetime | None:
        try:
            given = datetime.fromisoformat(self.query[name]) if self.query.get(name) else None
        except ValueError:
            raise Refused("invalid_request", f"`{name}` must be a time, such as 2026-12-31T10:00") from None
        return given and given.replace(tzinfo=given.tzinfo or UTC)

    def here(self, **changes: object) -> str:
        """This page's address, with some of its query changed."""
        query = {**self.query, "wait": None, **changes}  # a wait for an index is over by the next page
        return links.url(self.request.url.path.removeprefix(f"{links.ROOT}/"), **query)

    def inbox_is_full(self) -> bool:
        return waiting.anything_waits(self.store)

    def render(self, template: str, status: int = 200, /, **values: Any) -> Response:
        return HTMLResponse(templates.get_template(f"{template}.html").render(visit=self, **values), status)

    def set_cookie(self, response: Response) -> Response:
        headers = self.request.headers
        # Believing these headers can only make the cookie stricter.
        claims = (self.request.url.scheme, headers.get("x-forwarded-proto", ""), headers.get("origin", ""))
        secure = any(claim.lower().startswith("https") for claim in claims)
        # Lax, so that a link from a chat or a ticket opens signed in. No GET changes a run.
        response.set_cookie(
            self.sessions.cookie, self.secret, path=links.ROOT, secure=secure, httponly=True, samesite="lax"
        )
        return response


def redirect(address: str) -> Response:
    return RedirectResponse(address, 303)
