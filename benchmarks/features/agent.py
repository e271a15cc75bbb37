"""An agent whose runs have real text, errors, approvals and child runs."""

from collections.abc import Iterator, Sequence
from typing import Any

import firstcause
from benchmarks import work
from firstcause import Budget, Reply, Tool

NAME = "airline"
_MODEL = {"provider": "openai", "model": "gpt-4o"}
_USAGE = {"input_tokens": 4000, "output_tokens": 150}
# By a step's number: what is left when it is divided by 25. The other steps call the tools of `work`.
_UNUSUAL = {3: "find_order", 13: "find_order", 6: "research", 19: "refund"}

_replies: Iterator[Reply] = iter(())
worker: firstcause.Worker | None = None
"""For `firstcause replay`, which finds a worker by its name."""


def _look_up(query: str, page: int) -> str:
    return work.some_steps(1, page)[0].result


def _find_order(query: str, page: int) -> str:
    raise LookupError(f"order W{page:07} was not found")


def _research(query: str, page: int) -> str:
    with firstcause.current_call().child(agent="researcher", message=query) as child:
        return child.loop(lambda messages, **_: Reply(_look_up(query, page), usage=_USAGE), **_MODEL)


TOOLS = [
    *(Tool(_look_up, name=name, effect=effect) for name, effect in work.TOOLS.items()),
    Tool(_find_order, name="find_order", effect="read", on_error="return-to-model"),
    Tool(_find_order, name="load_customer", effect="read"),
    Tool(_research, name="research", effect="idempotent_write"),
    Tool(_look_up, name="refund", effect="write", needs_approval=True),
]


def handle(run: firstcause.Run) -> Any:
    return run.loop(lambda messages, **_: next(_replies), **_MODEL)


def record(store: firstcause.Store, run_id: str, steps: Sequence[work.Step], last_tool: str | None) -> None:
    """The run ends with a call of `last_tool`, whose id is `last`. Without one, it completes."""
    global _replies
    replies = [
        _calling(_UNUSUAL.get(step.arguments["page"] % 25, step.tool), step.call_id, step)
        for step in steps[:-1]
    ]
    answer = Reply(steps[-1].reply, finish_reason="stop", usage=_USAGE)
    _replies = iter([*replies, _calling(last_tool, "last", steps[-1]) if last_tool else answer])
    options = {"agent": NAME, "message": work.TASK, "tools": TOOLS, "budget": Budget(steps=2 * len(steps))}
    while True:
        try:
            with store.start_or_resume(run_id, **options, labels={"customer": run_id}) as run:
                handle(run)
            return
        except firstcause.Failed:
            return
        except firstcause.Paused as paused:
            [call] = paused.calls
            if call.tool_call_id == "last":
                return
            store.decide(run_id, call.tool_call_id, "approve", actor="ops")


def _calling(tool: str, call_id: str, step: work.Step) -> Reply:
    call = {"id": call_id, "name": tool, "arguments": step.arguments}
    return Reply(step.reply, [call], "tool_calls", _USAGE)


def serve(store: firstcause.Store) -> firstcause.Worker:
    global worker
    worker = firstcause.Worker(store)
    worker.agent(NAME, tools=TOOLS)(handle)
    return worker
