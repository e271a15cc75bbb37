"""The inbox, and the answers that people give in it."""

from contextlib import suppress
from itertools import islice
from typing import Any

from starlette.responses import Response

from firstcause.api.web.asks import REQUIRED, Ask, ask_about, asks_of, event_at
from firstcause.api.web.links import url
from firstcause.api.web.visit import Visit, redirect
from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.queries import to_cursor
from firstcause.eventstore.stored import Event
from firstcause.projections.run.views import RunQuery

ASKS_A_PAGE = 20
_RUNS_LOOKED_AT = 100


def show_inbox(visit: Visit) -> Response:
    page = visit.store.run_page(
        RunQuery(needs_person=True), visit.query.get("after") or None, _RUNS_LOOKED_AT
    )
    asks: list[Ask] = []
    crowded, after = [], page.next
    for run in page.items:
        found = list(islice(asks_of(visit.caller, run, REQUIRED), ASKS_A_PAGE + 1))
        asks += found[:ASKS_A_PAGE]
        crowded += [run] if found[ASKS_A_PAGE:] else []
        if len(asks) >= ASKS_A_PAGE and run is not page.items[-1]:
            after = to_cursor(run.run_id)
            break
    return visit.render("inbox", asks=asks, crowded=crowded, after=after, told=told(visit, "run"))


def show_call(visit: Visit, status: int = 200, problem: str | None = None) -> Response:
    run = visit.store.run(visit.text("run"))
    call = visit.store.call(run.run_id, visit.text("call"), visit.required_number("step"))
    ask = ask_about(visit.caller, run, call)
    return visit.render("call", status, run=run, call=call, ask=ask, problem=problem)


def answer_call(visit: Visit) -> Response:
    run_id, answer = visit.text("run"), visit.form.get("answer")
    visit.caller.require("intervene" if answer in ("applied", "not_applied") else "decide")
    before = visit.store.run(run_id)
    # An observed run checks nothing, so it would store every click.
    if before.mode != "guarded" or before.erased:
        raise Refused("not_pending", "this run cannot be resumed, so it takes no decisions or receipts")
    try:
        event = _record(visit, run_id, answer)
    except Refused as refusal:
        mistyped = refusal.code in ("invalid_request", "invalid_event", "too_large")
        return show_call(visit, 422 if mistyped else 409, refusal.detail)
    outcome = {"told": event.seq, "again": 1 if event.seq <= before.seq else None}
    if visit.query.get("back") == "run":
        return redirect(url("run", id=run_id, **outcome))
    return redirect(url("inbox", run=run_id, **outcome))


def _record(visit: Visit, run_id: str, answer: str | None) -> Event:
    call_id = visit.text("call")
    given: dict[str, Any] = {
        "step": visit.required_number("step"),
        "actor": visit.caller.token.name,
        "reason": _typed(visit, "reason") or None,
    }
    result = _typed(visit, "result")
    if result and answer not in ("supply", "applied"):
        raise Refused(
            "invalid_request", "that button takes no result: clear the result, or use the other one"
        )
    if result or answer == "supply":
        given["result"] = _parsed(result)
    match answer:
        case "approve" | "reject" | "supply":
            seen_seq = visit.required_number("seen_seq")
            return visit.store.decide(run_id, call_id, answer, seen_seq=seen_seq, **given)
        case "applied" | "not_applied":
            attempt = visit.required_number("attempt")
            return visit.store.receipt(run_id, call_id, answer, attempt=attempt, **given)
    raise Refused("invalid_request", "choose one of the buttons")


def _typed(visit: Visit, name: str) -> str:
    # Browsers send every line break as CRLF.
    return visit.form.get(name, "").replace("\r\n", "\n").strip()


def _parsed(result: str) -> Any:
    try:
        return codec.parse(result)
    except ValueError as error:
        detail = f'the result must be JSON, such as {{"paid": true}}, or text in "double quotes" ({error})'
        raise Refused("invalid_request", detail) from None


def told(visit: Visit, run_parameter: str) -> Event | None:
    """The answer that was just given. It is read from the log, so no link can make the page claim one."""
    with suppress(Refused):
        event = event_at(visit.caller, visit.text(run_parameter), visit.required_number("told"))
        if event.type in ("decision.recorded", "receipt.checked"):
            return event
    return None
