"""The inbox: all that waits for a person, the longest wait first."""

from collections.abc import Iterator
from itertools import islice

from sqlalchemy import Connection
from starlette.responses import Response

from firstcause.api.local.store import LocalStore
from firstcause.api.web import filters, waiting
from firstcause.api.web.asks import REQUIRED, Asks, Question, cards
from firstcause.api.web.reading import ReadRun, read_runs
from firstcause.api.web.visit import Visit
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.queries import checked
from firstcause.projections.run.views import RunQuery

ASKS_A_PAGE = 20
_RUNS_LOOKED_AT = 200
_NEEDS = {"decision": "a decision", "receipt": "a write looked up", "halt": "reopening"}
_ACTIONS = {None: REQUIRED, "decision": ("await_decision",), "receipt": ("query_receipt",), "halt": ()}
_NEED_OF = {"repeat": "receipt"}


def show_inbox(visit: Visit) -> Response:
    agent, tool, need = (filters.typed(visit, name) for name in ("agent", "tool", "needs"))
    checked(RunQuery, agent=agent, tool=tool)
    if need not in _ACTIONS:
        raise Refused("invalid_request", f"`needs` must be one of {', '.join(_NEEDS)}")
    line = waiting.longest_waiting(visit.store, agent, visit.query.get("after"), _RUNS_LOOKED_AT + 1)
    questions: list[Question] = []
    crowded, after = [], None
    with visit.store.database.snapshot() as connection:
        for place, run in enumerate(_in_line(connection, visit.store, line[:_RUNS_LOOKED_AT]), 1):
            of_run = Asks(visit.caller, run).open(_ACTIONS[need], tool)
            wanted = (each for each in of_run if need in (None, _NEED_OF.get(each.kind, each.kind)))
            found = list(islice(wanted, ASKS_A_PAGE + 1))
            questions += found[:ASKS_A_PAGE]
            crowded += [run.summary] if found[ASKS_A_PAGE:] else []
            if len(questions) >= ASKS_A_PAGE or place == _RUNS_LOOKED_AT:
                after = line[place - 1].cursor if place < len(line) else None
                break
        asks = cards(connection, visit.store.tenant, questions)
    return visit.render(
        "inbox",
        asks=asks,
        crowded=crowded,
        after=after,
        counts=waiting.count(visit.store, agent),
        chosen=bool(agent or tool or need),
        choices={"needs": _NEEDS},
    )


def _in_line(connection: Connection, store: LocalStore, line: list[waiting.Waiting]) -> Iterator[ReadRun]:
    """Most often the first few fill the page, and the others are never read."""
    for some in (line[:ASKS_A_PAGE], line[ASKS_A_PAGE:]):
        yield from read_runs(connection, store, [each.run_id for each in some]) if some else ()
