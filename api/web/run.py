"""The pages of one run."""

from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Literal
from urllib.parse import unquote

from starlette.responses import PlainTextResponse, Response

from firstcause.api.web import control, history
from firstcause.api.web.asks import OPTIONAL, REQUIRED, Asks
from firstcause.api.web.history import event_at
from firstcause.api.web.inbox import ASKS_A_PAGE
from firstcause.api.web.links import run_url
from firstcause.api.web.outcomes import told
from firstcause.api.web.runs import task_of
from firstcause.api.web.text import passages, readable
from firstcause.api.web.timeline import EVENTS_A_PAGE, describe, has_clock, page_of, timeline
from firstcause.api.web.tree import causes_of, nodes
from firstcause.api.web.visit import Visit, redirect
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.queries import EventQuery, checked
from firstcause.eventstore.stored import Event
from firstcause.projections.run.views import RunQuery, RunSummary

NODES_BESIDE_THE_TIMELINE = 12
NODES_A_PAGE = 100
_CHILDREN = 20
_PASSAGES = 10
_PAGES_FOLLOWED = 3
_ANSWERS = 8
_A_WORKER_COMES_WITHIN = timedelta(seconds=30)


def show_run(visit: Visit) -> Response:
    store = visit.store
    run = store.run(visit.text("id"))
    wanted, pages = visit.number("event"), page_of(run.seq)
    page, last_page = _pages_shown(visit, run)
    seqs = range((page - 1) * EVENTS_A_PAGE + 1, min(last_page * EVENTS_A_PAGE, run.seq) + 1)
    steps = timeline(store, run, seqs, every=bool(visit.query.get("all")), wanted=wanted)
    causes = causes_of(store, run)
    tree = list(islice(nodes(store, causes), NODES_BESIDE_THE_TIMELINE + 1))
    asks = Asks(visit.caller, run)
    answers = history.newest(visit.caller, run.run_id, (*history.OF_A_CALL, *history.OF_A_RUN), _ANSWERS)
    durations = (entry.took for step in steps for entry in step.entries if entry.took)
    return visit.render(
        "run",
        run=run,
        state=asks.state,
        task=task_of(store, run.run_id),
        told=told(visit, "id"),
        asks=list(islice(asks.open((*REQUIRED, *OPTIONAL)), ASKS_A_PAGE)),
        answers=[event for event in answers if not event.facts.get("by_worker")],
        withdrawable=_withdrawable(visit, asks, answers),
        stops=history.newest(visit.caller, run.run_id, ["run.cancelled"], 1),
        offered=control.offered(asks) if visit.caller.may("intervene") else [],
        queued=asks.evidence.queued,
        readiness=_readiness(run),
        causes=causes,
        errors={error.event_id: error for error in causes.errors},
        tree=tree[:NODES_BESIDE_THE_TIMELINE],
        tree_goes_on=len(tree) > NODES_BESIDE_THE_TIMELINE,
        children=store.run_page(RunQuery(parent_id=run.run_id), limit=_CHILDREN),
        steps=steps,
        longest=max(durations, default=None),
        seqs=seqs,
        page=page,
        last_page=last_page,
        pages=pages,
        pulse=_pulse_of(run),
        **_times(visit, run),
    )


def _withdrawable(visit: Visit, asks: Asks, answers: list[Event]) -> set[int]:
    """The seqs of the answers that can still be taken back."""
    if not (asks.takes_answers and visit.caller.may("intervene")):
        return set()
    still_open = {(each.tool_call_id, each.step) for each in asks.state.next}
    latest = {(each.tool_call_id, each.step): each.seq for each in answers}
    return {
        seq
        for (call_id, step), seq in latest.items()
        if call_id
        and (call_id, step) in still_open
        and visit.store.call(asks.run.run_id, call_id, step).can_withdraw
    }


def _readiness(run: RunSummary) -> Literal["parked", "ready", "overdue"] | None:
    """Of a run that has work for a worker, now or later, and has no worker."""
    if run.ready_at is None or run.held or run.needs_adoption:
        return None
    waited = datetime.now(UTC) - run.ready_at
    if waited < timedelta():
        return None if run.undecided else "parked"  # there it is the time at which an approval expires
    return "ready" if waited < _A_WORKER_COMES_WITHIN else "overdue"


def _pages_shown(visit: Visit, run: RunSummary) -> tuple[int, int]:
    pages, wanted = page_of(run.seq), visit.number("event")
    asked = visit.number("page") or (wanted and page_of(wanted))
    if not asked and run.mode == "guarded" and run.status in ("running", "waiting"):
        return page_of(run.seq - EVENTS_A_PAGE // 4), pages
    page = min(asked or 1, pages)
    # A reader at the end of a live run sees it grow past the end of their page.
    return page, min(page + _PAGES_FOLLOWED - 1, pages) if visit.query.get("grow") else page


def _times(visit: Visit, run: RunSummary) -> dict[str, datetime | timedelta | None]:
    """By the writer's clock. A hold or an erasure, long after the end, does not lengthen the run."""
    first = event_at(visit.caller, run.run_id, 1)
    end = None if run.status in ("running", "waiting") else f"run.{run.status}"
    last = visit.store.event_page(EventQuery(run_id=run.run_id, type=end, last=1), limit=1).items
    began = first.at if has_clock(run, first) else None
    lasted = (event.at - began for event in last if began and has_clock(run, event) and began < event.at)
    return {"began": began, "lasted": next(lasted, None)}


def go_to_step(visit: Visit) -> Response:
    # A form would change the line breaks in an id, so it sends the id percent-encoded.
    run, step = visit.store.run(unquote(visit.text("run"))), visit.required_number("step")
    for event in visit.store.event_page(checked(EventQuery, run_id=run.run_id, step=step), limit=1).items:
        return redirect(run_url(run.run_id, event.seq))
    raise Refused("not_found", f"run {run.run_id} has no step {step}: its last is {run.step}")


def pulse(visit: Visit) -> Response:
    """Changes when the run's page would."""
    return PlainTextResponse(_pulse_of(visit.store.run(visit.text("id"))))


def _pulse_of(run: RunSummary) -> str:
    return f"{run.seq}-{run.held:d}{run.abandoned:d}-{_readiness(run)}"


def show_event(visit: Visit, *, restricted: bool = False) -> Response:
    run = visit.store.run(visit.text("run"))
    event = event_at(visit.caller, run.run_id, visit.required_number("seq"), restricted=restricted)
    return visit.render(
        "event",
        run=run,
        event=event,
        title=describe(event).title,
        content=None if event.data in (None, {}) else readable(event.data, one_line=0),
        passages=list(islice(passages(event.data), _PASSAGES)),
        state=visit.store.state(run.run_id, event.seq),
        restricted=restricted,
    )


def show_restricted(visit: Visit) -> Response:
    """A POST, since the read is recorded in the run."""
    return show_event(visit, restricted=True)


def show_tree(visit: Visit) -> Response:
    run, page = visit.store.run(visit.text("id")), visit.number("page") or 1
    start = (page - 1) * NODES_A_PAGE
    tree = list(islice(nodes(visit.store, causes_of(visit.store, run)), start, start + NODES_A_PAGE + 1))
    return visit.render("tree", run=run, tree=tree[:NODES_A_PAGE], page=page, more=len(tree) > NODES_A_PAGE)
