"""The pages of one run."""

from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Literal
from urllib.parse import unquote

from sqlalchemy import Connection
from starlette.responses import PlainTextResponse, Response

from firstcause.api import narration
from firstcause.api.local.usage import usage_in
from firstcause.api.web import control, forks, history
from firstcause.api.web.asks import OPTIONAL, REQUIRED, Asks, asks_of, cards
from firstcause.api.web.evidence import queued_messages
from firstcause.api.web.history import event_at
from firstcause.api.web.inbox import ASKS_A_PAGE
from firstcause.api.web.links import run_url
from firstcause.api.web.outcomes import told
from firstcause.api.web.reading import masked, tasks_of
from firstcause.api.web.text import passages, readable
from firstcause.api.web.timeline import EVENTS_A_PAGE, Timeline, describe, has_clock, page_of
from firstcause.api.web.tree import causes_of, nodes
from firstcause.api.web.visit import Visit, redirect
from firstcause.eventstore import scattered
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
_MOST_ADDED_UP = 2000
"""The cost of a run with more events is added up only when asked for, since that reads the whole run."""
_QUIET_AFTER = timedelta(minutes=5)
_A_WORKER_COMES_WITHIN = timedelta(seconds=30)


def show_run(visit: Visit) -> Response:
    store = visit.store
    with asks_of(visit.caller, visit.text("id")) as (connection, asks):
        run, read = asks.run, asks.read
        page, last_page = _pages_shown(visit, run)
        seqs = range((page - 1) * EVENTS_A_PAGE + 1, min(last_page * EVENTS_A_PAGE, run.seq) + 1)
        every, wanted = bool(visit.query.get("all")), visit.number("event")
        timeline = Timeline(connection, store.tenant, read, seqs, every=every, wanted=wanted)
        actions = (*REQUIRED, *OPTIONAL) if visit.caller.may("decide") else REQUIRED
        shown = cards(connection, store.tenant, list(islice(asks.open(actions), ASKS_A_PAGE)))
        answers = history.latest_answers(connection, store.tenant, read.key, _ANSWERS)
        withdrawable = _withdrawable(visit, asks, answers)
        queued = queued_messages(connection, {read.key: [each.seq for each in asks.state.queued]})[run.run_id]
        cut_off = _cut_off_writes(connection, store.tenant, asks)
        stop = scattered.at_seqs(connection, {read.key: [read.state.stop_seq] if _has_stopped(run) else []})
        tasks = tasks_of(connection, store.tenant, [read.key])
        is_long = run.seq > _MOST_ADDED_UP and not visit.query.get("total")
        within = scattered.SeqRange(read.key, seqs.start, seqs.stop - 1)
        usage = usage_in(store, connection, read.key, [within]) if is_long else None
    causes = causes_of(store, run)
    tree = list(islice(nodes(store, causes), NODES_BESIDE_THE_TIMELINE + 1))
    durations = (entry.took for step in timeline.steps for entry in step.entries if entry.took)
    pages = page_of(run.seq)
    usage = usage or store.run_usage(run.run_id)
    return visit.render(
        "run",
        run=run,
        state=asks.state,
        task=tasks.get(run.run_id, ""),
        told=told(visit, "id"),
        asks=shown,
        answers=[event for event in answers if not event.facts.get("by_worker")],
        withdrawable=withdrawable,
        stop=next(map(masked, stop[run.run_id]), None),
        offered=control.offered(asks) if visit.caller.may("intervene") else [],
        may_retry=forks.can_be_forked(run) and visit.caller.may("intervene") and not run.held,
        queued=queued,
        readiness=_readiness(run),
        doubts=[] if run.held and not shown else narration.writes_in_doubt(asks.state, causes),
        cut_off=cut_off,
        causes=causes,
        errors={error.event_id: error for error in causes.errors},
        tree=tree[:NODES_BESIDE_THE_TIMELINE],
        tree_goes_on=len(tree) > NODES_BESIDE_THE_TIMELINE,
        children=store.run_page(RunQuery(parent_id=run.run_id), limit=_CHILDREN),
        steps=timeline.steps,
        usage=None if is_long else usage,
        has_right_tokens=not read.state.undercounted,
        spent={each.step: each for each in usage.steps},
        lacks_events=timeline.lacks_events,
        longest=max(durations, default=None),
        seqs=seqs,
        page=page,
        last_page=last_page,
        pages=pages,
        pulse=_pulse_of(run),
        opens_at_end=_is_at_work(run) and not (shown or set(visit.query) - {"id", "all"}),
        **_times(visit, run),
    )


def _has_stopped(run: RunSummary) -> bool:
    return run.status not in ("running", "waiting")


def _is_at_work(run: RunSummary) -> bool:
    """An import that records no end stays "running" for ever, so a run with no worker needs fresh news."""
    is_fresh = datetime.now(UTC) - run.updated_at < _QUIET_AFTER
    return run.status == "running" and (run.held or (is_fresh and not (run.abandoned or run.needs_person)))


def _cut_off_writes(connection: Connection, tenant: str, asks: Asks) -> list[tuple[int, str, str]]:
    """Of each: the seq of its call's newest event, what happened, and how it was settled."""
    writes = {(each.step, each.tool_call_id): each for each in asks.state.cut_off_writes}
    records = scattered.of_calls(connection, tenant, {scattered.SeqRange(asks.read.key): writes})
    told = []
    for key, write in writes.items():
        events = [masked(each) for each in records[asks.run.run_id] if (each.step, each.tool_call_id) == key]
        told.append((events[-1].seq, *narration.cut_off_words(write, events)))
    return told


def _withdrawable(visit: Visit, asks: Asks, answers: list[Event]) -> set[int]:
    """The seqs of the answers that can still be taken back."""
    if not (asks.takes_answers and visit.caller.may("intervene")):
        return set()
    calls = {call.key for call in asks.read.state.calls.open() if call.can_withdraw}
    latest = {(each.step, each.tool_call_id): each.seq for each in answers}
    return {seq for key, seq in latest.items() if key in calls}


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
    if not asked and not _has_stopped(run) and (run.mode == "guarded" or _is_at_work(run)):
        return page_of(run.seq - EVENTS_A_PAGE // 4), pages
    page = min(asked or 1, pages)
    if not visit.query.get("grow"):
        return page, page
    # A follower's pages move on with the run, but never past the event that they are reading.
    reading = page_of(visit.number("reading") or run.seq)
    page = max(page, min(pages - _PAGES_FOLLOWED + 1, reading))
    return page, min(page + _PAGES_FOLLOWED - 1, pages)


def _times(visit: Visit, run: RunSummary) -> dict[str, datetime | timedelta | None]:
    """By the writer's clock. A hold or an erasure, long after the end, does not lengthen the run."""
    first = event_at(visit.caller, run.run_id, 1)
    end = f"run.{run.status}" if _has_stopped(run) else None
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
