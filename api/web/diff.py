"""Two runs' calls, side by side."""

from itertools import groupby
from math import ceil

from starlette.responses import Response

from firstcause.api.narration import diffs
from firstcause.api.web import text
from firstcause.api.web.visit import Visit
from firstcause.eventstore.errors import Refused
from firstcause.projections.diff.views import ALIKE, CallPair, Diff
from firstcause.projections.run.views import RunQuery

_ROWS_A_PAGE = 100
_SUGGESTED = 10
_LONGEST_ALIKE = 4
"""More calls alike than this, one after another, are shown as their number."""

Row = tuple[int, CallPair | int]
"""A pair with its place, or how many pairs are left out there."""


def show_diff(visit: Visit) -> Response:
    run = visit.store.run(visit.text("run"))
    found, problem = None, None
    if other_id := visit.query.get("other"):
        try:
            found = visit.store.diff(run.run_id, other_id)
        except Refused as refusal:
            if refusal.code != "not_found":
                raise
            problem = refusal.detail
    if found is None:
        query = RunQuery(agent=run.agent, newest_first=True)
        recent = visit.store.run_page(query, limit=_SUGGESTED + 1).items
        suggested = [each for each in recent if each.run_id != run.run_id and not each.erased]
        status = 404 if problem else 200
        return visit.render("diff", status, run=run, diff=None, problem=problem, suggested=suggested)
    rows = _rows(found, every=bool(visit.query.get("all")))
    pages = max(ceil(len(rows) / _ROWS_A_PAGE), 1)
    page = min(visit.number("page") or 1, pages)

    def link_to(pair: CallPair) -> str:
        at = next(at for at, (_, row) in enumerate(rows) if row is pair)
        return f"{visit.here(page=at // _ROWS_A_PAGE + 1)}#p{rows[at][0]}"

    return visit.render(
        "diff",
        run=run,
        other=visit.store.run(found.other_id),
        diff=found,
        problem=None,
        rows=rows[(page - 1) * _ROWS_A_PAGE : page * _ROWS_A_PAGE],
        page=page,
        pages=pages,
        link_to=link_to,
        alike=ALIKE,
        words=diffs,
        excerpt=text.excerpt,
    )


def _rows(found: Diff, *, every: bool) -> list[Row]:
    def is_plain(row: tuple[int, CallPair]) -> bool:
        return row[1].relation in ALIKE and row[1] is not found.first_write

    rows: list[Row] = []
    for is_alike, group in groupby(enumerate(found.pairs), is_plain):
        pairs = list(group)
        if is_alike and not every and len(pairs) > _LONGEST_ALIKE:
            rows += [pairs[0], (pairs[1][0], len(pairs) - 2), pairs[-1]]
        else:
            rows += pairs
    return rows
