"""`RecordedRunner`, which stands where the SDK's `Runner` stood."""

import asyncio
from typing import Any, Unpack
from uuid import uuid4

from agents import Agent, Runner, RunResult, RunResultStreaming, RunState
from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner

from firstcause import AsyncStore, Store
from firstcause.integrations._nesting import nest
from firstcause.integrations._setup import Setup
from firstcause.integrations.openai_agents.inputs import Input, context_in, wish_of
from firstcause.integrations.openai_agents.running import Running, config_in
from firstcause.recorder.opening import StartOptions


class RecordedRunner:
    """`tools` gives each tool's effect and receipt. The other options are those of `store.start`.

    `approver` is the same remote store, opened with a token that may record the SDK's own approvals.
    """

    def __init__(
        self,
        store: Store | AsyncStore,
        *,
        approver: Store | AsyncStore | None = None,
        **options: Unpack[StartOptions],
    ) -> None:
        self._setup = Setup(store, approver, **options)

    async def run(
        self,
        starting_agent: Agent[Any],
        input: Input = None,
        *,
        run_id: str,
        message_id: str | None = None,
        actor: str | None = None,
        new_turn: bool = False,
        **options: Any,
    ) -> RunResult:
        """`Runner.run`. It starts the run, goes on with it, or gives its result again.

        A `message_id` that the run knows makes this a retry. `new_turn` stands for an id that is new.
        `actor` is who made the decisions in a `RunState`.
        """
        running = await self._take(
            starting_agent, input, run_id, _id_of(message_id, new_turn), actor, options
        )
        return await running.whole(Runner)

    def run_sync(self, starting_agent: Agent[Any], input: Input = None, **options: Any) -> RunResult:
        return asyncio.run(self.run(starting_agent, input, **options))

    async def run_streamed(
        self,
        starting_agent: Agent[Any],
        input: Input = None,
        *,
        run_id: str,
        message_id: str | None = None,
        actor: str | None = None,
        new_turn: bool = False,
        **options: Any,
    ) -> RunResultStreaming:
        """`Runner.run_streamed`, but awaited: the run is taken, or refused, before the stream begins."""
        running = await self._take(
            starting_agent, input, run_id, _id_of(message_id, new_turn), actor, options
        )
        return running.streamed(Runner)

    async def _take(
        self,
        agent: Agent[Any],
        given: Input,
        run_id: str,
        message_id: str | None,
        actor: str | None,
        options: dict[str, Any],
    ) -> Running:
        config_in(options)
        if not isinstance(installed := get_default_agent_runner(), _Nesting):
            set_default_agent_runner(_Nesting(installed))
        wish = wish_of(self._setup, agent, given, actor)
        wish.message_id = None if wish.message is None else message_id
        if isinstance(given, RunState) and options.get("context") is None:
            options["context"] = context_in(given).context
        if (session := options.get("session")) is not None:
            wish.earlier = [*await session.get_items(), *wish.earlier]
        return Running(await self._setup.take_async(run_id, wish), agent, options, is_child=False)


def _id_of(message_id: str | None, new_turn: bool) -> str | None:
    return str(uuid4()) if new_turn and message_id is None else message_id


class _Nesting(AgentRunner):
    """Makes a child run of each agent that a guarded tool runs, and hands every other run on as it is.

    `Agent.as_tool` calls `Runner` itself, and the default runner is the only way in.
    """

    def __init__(self, usual: AgentRunner) -> None:
        self._usual = usual

    async def run(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        if (parent := nest.get()) is None:
            return await self._usual.run(starting_agent, input, **options)
        taken = await parent.setup.take_async(parent, wish_of(parent.setup, starting_agent, input))
        return await Running(taken, starting_agent, options, is_child=True).whole(self._usual)

    def run_sync(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        if nest.get() is None:
            return self._usual.run_sync(starting_agent, input, **options)
        return asyncio.run(self.run(starting_agent, input, **options))

    def run_streamed(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResultStreaming:
        if (parent := nest.get()) is None:
            return self._usual.run_streamed(starting_agent, input, **options)
        taken = parent.setup.take(parent, wish_of(parent.setup, starting_agent, input))
        return Running(taken, starting_agent, options, is_child=True).streamed(self._usual)
