"""`RecordedRunner`, which stands where the SDK's `Runner` stood."""

import asyncio
from typing import Any, Unpack
from uuid import uuid4

from agents import Agent, Runner, RunResult, RunResultStreaming, RunState
from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner

from firstcause import AsyncStore, Store
from firstcause.adapter import (
    Adapter,
    EachTurn,
    StartOptions,
    TakesTurns,
    Turn,
    parent_call,
    take_run,
    take_run_async,
    taking_turns,
)
from firstcause.integrations.openai_agents.inputs import Input, context_in, invocation_of
from firstcause.integrations.openai_agents.running import Running, config_in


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
        self._adapter = Adapter(store, approver, **options)
        self._adapter.can_be_replayed = True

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

    def for_worker(
        self, starting_agent: Agent[Any], *, each_turn: EachTurn | None = None, **options: Any
    ) -> TakesTurns:
        """For `worker.add`, with keywords of `run`. `each_turn(turn)` gives those of a single turn."""

        async def take_turn(turn: Turn, **given: Any) -> None:
            said = None if turn.message is None else [{"role": "user", "content": turn.message}]
            await self.run(starting_agent, said, run_id=turn.run_id, message_id=turn.message_id, **given)

        return taking_turns(take_turn, options, each_turn)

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
        invocation = invocation_of(self._adapter, agent, given, actor)
        invocation.message_id = None if invocation.message is None else message_id
        if isinstance(given, RunState) and options.get("context") is None:
            options["context"] = context_in(given).context
        if (session := options.get("session")) is not None:
            self._adapter.refuse_a_replay("its answer would be added to a real session")
            invocation.earlier = [*await session.get_items(), *invocation.earlier]
        recording = await take_run_async(self._adapter, run_id, invocation)
        if options.get("conversation_id") and not recording.is_answered_from_a_record:
            self._adapter.refuse_a_replay("the provider would add to a real conversation")
        return Running(recording, agent, options, is_child=False)


def _id_of(message_id: str | None, new_turn: bool) -> str | None:
    return str(uuid4()) if new_turn and message_id is None else message_id


class _Nesting(AgentRunner):
    """Makes a child run of each agent that a guarded tool runs, and hands every other run on as it is.

    `Agent.as_tool` calls `Runner` itself, and the default runner is the only way in.
    """

    def __init__(self, usual: AgentRunner) -> None:
        self._usual = usual

    async def run(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        if (parent := parent_call()) is None:
            return await self._usual.run(starting_agent, input, **options)
        recording = await take_run_async(
            parent.adapter, parent, invocation_of(parent.adapter, starting_agent, input)
        )
        return await Running(recording, starting_agent, options, is_child=True).whole(self._usual)

    def run_sync(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        if parent_call() is None:
            return self._usual.run_sync(starting_agent, input, **options)
        return asyncio.run(self.run(starting_agent, input, **options))

    def run_streamed(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResultStreaming:
        if (parent := parent_call()) is None:
            return self._usual.run_streamed(starting_agent, input, **options)
        recording = take_run(parent.adapter, parent, invocation_of(parent.adapter, starting_agent, input))
        return Running(recording, starting_agent, options, is_child=True).streamed(self._usual)
