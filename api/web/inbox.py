"""The inbox: all that waits for a person, the longest wait first."""

from itertools import islice

from starlette.responses import Response

from firstcause.api.web import waiting
from firstcause.api.web.asks import REQUIRED, Ask, Asks, Halt
from firstcause.api.web.visit import Visit
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.queries import checked
from firstcause.projections.run.views import RunQuery

ASKS_A_PAGE = 20
_RUNS_LOOKED_AT = 200
_NEEDS = {"decision": "a decision", "receipt": "a write looked up", "halt": "reopening"}
_ACTIONS = {None: REQUIRED, "decision": ("await_decision",), "receipt": ("query_receipt",), "halt": ()}
_NEED_OF = {"question": "decision", "repeat": "receipt"}


def show_inbox(visit: Visit) -> Response:
    agent, tool, need = (visit.query.get(name) or None for name in ("agent", "tool", "needs"))
    checked(RunQuery, agent=agent, tool=tool)
    if need not in _ACTIONS:
        raise Refused("invalid_request", f"`needs` must be one of {', '.join(_NEEDS)}")
    line = waiting.longest_waiting(visit.store, agent, visit.query.get("after"), _RUNS_LOOKED_AT + 1)
    asks: list[Ask | Halt] = []
    crowded, after = [], None
    for place, (run, cursor) in enumerate(line, 1):
        of_run = Asks(visit.caller, run).open(_ACTIONS[need], tool)
        wanted = (ask for ask in of_run if need in (None, _NEED_OF.get(ask.kind, ask.kind)))
        found = list(islice(wanted, ASKS_A_PAGE + 1))
        asks += found[:ASKS_A_PAGE]
        crowded += [run] if found[ASKS_A_PAGE:] else []
        if (len(asks) >= ASKS_A_PAGE or place == _RUNS_LOOKED_AT) and place < len(line):
            after = cursor
            break
    return visit.render(
        "inbox",
        asks=asks,
        crowded=crowded,
        after=after,
        counts=waiting.count(visit.store, agent),
        chosen=bool(agent or tool or need),
        choices={"needs": _NEEDS},
    )
