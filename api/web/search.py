"""The one search box: it takes words, an id of any kind, the start of a run's id, or a label."""

from contextlib import suppress
from typing import NamedTuple

from starlette.responses import Response

from firstcause.api import narration
from firstcause.api.local.store import LocalStore
from firstcause.api.web.indexing import progress_page
from firstcause.api.web.links import run_url, url
from firstcause.api.web.runs import RUNS_A_PAGE, listed
from firstcause.api.web.visit import Visit, redirect
from firstcause.eventstore.audit import unindexed
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.queries import EventQuery, Page, checked
from firstcause.eventstore.stored import Event
from firstcause.eventstore.tables import runs
from firstcause.projections import run_index
from firstcause.projections.drafts import check_name
from firstcause.projections.indexes import requested_calls
from firstcause.projections.indexes.search import INDEX as WORDS
from firstcause.projections.run.views import RunQuery, RunSummary
from firstcause.projections.search import Hit, SearchQuery
from firstcause.projections.secrets.redaction import mask

HITS_A_PAGE = 25
_EVENTS_FOUND = 100
_RUNS_BY_ID = 10
_LAST_CHARACTER = "\U0010ffff"


class Place(NamedTuple):
    """An event with the id that was typed."""

    event: Event | Hit
    words: str


def search(visit: Visit) -> Response:
    typed = visit.query.get("q", "")
    if not typed:
        return redirect(url())
    store, after = visit.store, visit.query.get("after") or None
    query = checked(SearchQuery, text=typed, phrase=bool(visit.query.get("phrase")), newest_first=True)
    if progress := progress_page(visit, requested_calls.INDEX, WORDS):
        return progress
    words = store.search_page(query, after, HITS_A_PAGE)
    # An id may begin or end with a space, but mostly that was copied with it.
    spellings = [] if after else [each for each in dict.fromkeys((typed, typed.strip())) if _is_name(each)]
    by_id = {run.run_id: run for each in spellings for run in _runs_beginning_with(store, each)}
    places, more = _places(store, spellings)
    labelled = _labelled(store, "" if after else typed, visit.query.get("labelled_after") or None)

    exact = [each for each in spellings if each in by_id]
    named: list[tuple[str, int | None]] = [(exact[0], None)] if exact else []
    if not (named or more):
        named = [(place.event.run_id, place.event.seq) for place in places]
    # Going straight to the one thing that has the id must hide no other run.
    in_runs = {each.run_id for each in words.items} | {each.run_id for each in labelled.items}
    if len(named) == 1 and not (words.next or labelled.next) and in_runs <= {named[0][0]}:
        return redirect(run_url(*named[0]))

    is_found = bool(by_id or places or labelled.items or words.items or words.next or after)
    return visit.render(
        "search",
        200 if is_found else 404,
        typed=typed,
        is_found=is_found,
        by_id=listed(store, list(by_id.values())[:_RUNS_BY_ID]) if by_id else [],
        more_by_id=len(by_id) > _RUNS_BY_ID,
        places=places,
        more=more,
        labelled=listed(store, labelled.items) if labelled.items else [],
        labelled_after=labelled.next,
        words=words,
        is_phrase=query.phrase,
    )


def _is_name(text: str) -> bool:
    try:
        check_name("id", text)
    except Refused:
        return False
    return True


def _runs_beginning_with(store: LocalStore, start: str) -> list[RunSummary]:
    found = run_index.summaries(store.database.now).where(
        runs.c.run_id.between(start, start + _LAST_CHARACTER), unindexed(runs.c.tenant) == store.tenant
    )
    with store.database.reading() as connection:
        rows = connection.execute(found.order_by(runs.c.run_id).limit(_RUNS_BY_ID + 1))
        return list(map(run_index.to_summary, rows))


def _places(store: LocalStore, ids: list[str]) -> tuple[list[Place], bool]:
    """One for each step that has such a request, call, event or operation, and whether there are more."""
    found: dict[tuple[str, int | None], Place] = {}
    more = False
    for each in ids:
        for query in (EventQuery(request_id=each), EventQuery(tool_call_id=each)):
            events = store.event_page(query, limit=_EVENTS_FOUND)
            more |= events.next is not None
            for event in events.items:
                found.setdefault((event.run_id, event.step), Place(event, narration.summary(event)))
        hits = store.search_page(SearchQuery(text=each, is_id=True), limit=_EVENTS_FOUND)
        more |= hits.next is not None
        for hit in hits.items:
            found.setdefault((hit.run_id, hit.step), Place(hit, hit.snippet))
    return list(found.values()), more


def _labelled(store: LocalStore, typed: str, after: str | None) -> Page[RunSummary]:
    key, equals, value = (part.strip() for part in typed.partition("="))
    label = {key: value}
    # What a page would mask, a search does not confirm.
    if equals and mask(label) == label:
        with suppress(Refused):  # what cannot be a label finds nothing
            return store.run_page(checked(RunQuery, labels=label, newest_first=True), after, RUNS_A_PAGE)
    return Page(items=[])
