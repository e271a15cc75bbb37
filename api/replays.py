"""`replay`: runs an agent's current code on a recorded run, in a store of its own that is in memory."""

import asyncio
import os
from collections.abc import Coroutine, Iterable
from contextvars import copy_context
from functools import partial
from typing import Any, TypedDict, Unpack

from firstcause.api.asynchronous import AsyncStore
from firstcause.api.importers.verify import events_in_export
from firstcause.api.store import Store
from firstcause.eventstore.confinement import confined_to
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.queries import EventQuery
from firstcause.eventstore.stored import Event
from firstcause.projections.drafts import check_name, present
from firstcause.projections.policy import Policy, RecordedPolicy
from firstcause.recorder import stand_in
from firstcause.recorder.awaiting import to_the_end
from firstcause.recorder.replay.live import LivePlayer
from firstcause.recorder.replay.network import watch_the_network
from firstcause.recorder.replay.player import Await
from firstcause.recorder.replay.recorded import RecordedPlayer
from firstcause.recorder.replay.script import Script
from firstcause.recorder.replay.views import Replay
from firstcause.recorder.steps import on_a_thread
from firstcause.recorder.store import RunStore, blocking_store
from firstcause.recorder.tools import ToolLike, tools_by_name
from firstcause.recorder.worker.job import Agent, Handler, TakesTurns
from firstcause.recorder.worker.worker import Worker

Source = Store | AsyncStore | RunStore | str | os.PathLike[str]


class ReplayOptions(TypedDict, total=False):
    tools: Iterable[ToolLike]
    system: Any
    """Today's system prompt. By default it is the recorded one."""
    live: bool
    """Really ask the model. Tools are still answered from the record."""
    policy: Policy
    """By default the store's, or for a file the worker's."""


def replay(store: Source, run_id: str, handler: Handler | Worker, **options: Unpack[ReplayOptions]) -> Replay:
    """Runs `handler(run)` on the recorded responses and results, and names the first thing that differs.

    `store` may be the path of an export. A `Worker` stands for the run's agent, with its tools and prompt.
    No tool, receipt function or hook is called, and nothing is stored.
    """

    def played() -> Replay:
        runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        try:
            return _replay(
                store, run_id, handler, options, lambda work: runner.run(work, context=copy_context())
            )
        finally:
            runner.close()

    if asyncio._get_running_loop() is None:
        return copy_context().run(played)
    result: Replay = on_a_thread(played).result().result()
    return result


async def replay_async(
    store: Source, run_id: str, handler: Handler | Worker, **options: Unpack[ReplayOptions]
) -> Replay:
    """`replay` for asyncio. An async handler runs on this event loop."""
    loop = asyncio.get_running_loop()

    def wait_for(work: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(work, loop).result()

    return await to_the_end(partial(_replay, store, run_id, handler, options, wait_for))


def _replay(
    source: Source, run_id: str, handler: Handler | Worker, options: ReplayOptions, wait_for: Await
) -> Replay:
    """In a context of its own, which it confines."""
    from firstcause.api.local.scratch_store import ScratchStore

    if unknown := options.keys() - ReplayOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    script = Script(_events_of(source, run_id))
    agent = _agent_of(handler, script, options)
    owner = handler.store if isinstance(handler, Worker) else None
    policy = options.get("policy") or getattr(source, "policy", None) or (owner.policy if owner else Policy())
    # A server's policy is not at hand, but the log has what it said of each tool.
    effects = {
        name: script.state.effect_of(name) for name in script.state.tools if not policy.effect_of(name)
    }
    writes = {
        name: guards["writes"]
        for name, guards in script.state.tools.items()
        if "writes" in guards and "writes" not in policy.undoing_of(name)
    }
    entries: dict[str, Any] = dict(policy) | {
        "tools": policy.tools | effects,
        "writes": policy.writes | writes,
    }
    with ScratchStore.empty(RecordedPolicy(**entries)) as scratch:
        player = (LivePlayer if options.get("live") else RecordedPlayer)(script, scratch, agent, wait_for)
        scratch.stand_in = player
        if not player.is_live:
            watch_the_network()
        stand_in.current.set(player)
        confined_to.set(scratch.database)
        return player.play()


def _events_of(source: Source, run_id: str) -> list[Event]:
    from firstcause.api.local.store import LocalStore

    check_name("run_id", run_id)
    if isinstance(source, str | os.PathLike):
        return events_in_export(source, run_id)
    store = blocking_store(source)
    store.run(run_id)  # a query of events takes a missing run for an empty one
    # An approver who asks for one run's exact events is given masked ones. Asked of all runs, it is refused.
    if isinstance(store, Store) and not isinstance(store, LocalStore):
        store.event_page(EventQuery(exact=True), limit=1)
    return list(store.events(run_id, exact=True))


def _agent_of(handler: Handler | Worker, script: Script, options: ReplayOptions) -> Agent:
    registered: dict[str, Any] = {}
    if isinstance(handler, Worker):
        name = script.state.agent
        if name is None or name not in handler.agents:
            has = ", ".join(handler.agents) or "none"
            detail = (
                f"run {script.run_id} belongs to {name or 'no agent'}, and this worker's agents are {has}"
            )
            raise Refused("not_found", detail)
        agent = handler.agents[name]
        handler, registered = agent.handler, dict(agent.options)
        if script.has_a_forks_system:  # it stood in for the agent's
            registered.pop("system", None)
        elif script.has_an_agents_system:  # which the agent may have dropped
            registered.setdefault("system", None)
    if not (callable(handler) or isinstance(handler, TakesTurns)):
        raise TypeError(f"expected a function, a recorded agent or a Worker, not {type(handler).__name__}")
    given = registered | present(tools=options.get("tools"), system=options.get("system"))
    if isinstance(handler, TakesTurns):
        if ignored := present(tools=given.get("tools"), system=given.get("system")):
            raise Refused("invalid_request", f"{min(ignored)}: give it to the recorded agent, not to replay")
        return Agent(handler, {})
    return Agent(handler, given | {"tools": list(tools_by_name(given.get("tools", ())).values())})
