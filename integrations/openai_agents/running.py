"""Has the SDK run one turn, and records how it ended."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any, cast

import agents
from agents import Agent, AgentsException, RunConfig, RunContextWrapper, RunResult, RunResultStreaming

from firstcause import Paused, Refused
from firstcause.adapter import Recording, RunLog, in_a_thread, inside_call
from firstcause.integrations.openai_agents.context import KeptContext
from firstcause.integrations.openai_agents.copies import AgentCopies, reachable_from
from firstcause.integrations.openai_agents.turn import DISCARDED, STOPPED, Turn

_STOP_REASONS = {
    agents.MaxTurnsExceeded: "max_turns",
    agents.InputGuardrailTripwireTriggered: "guardrail",
    agents.OutputGuardrailTripwireTriggered: "guardrail",
    agents.ToolInputGuardrailTripwireTriggered: "guardrail",
    agents.ToolOutputGuardrailTripwireTriggered: "guardrail",
}
_ABOUT_THE_RESPONSE = (
    agents.ModelBehaviorError,
    agents.ModelRefusalError,
    agents.OutputGuardrailTripwireTriggered,
)
_SERVER_KEEPS_HISTORY = ("previous_response_id", "conversation_id")

_endings: set[asyncio.Task[Any]] = set()


def config_in(options: dict[str, Any]) -> RunConfig:
    given = options.get("run_config") or {}
    config = given if isinstance(given, RunConfig) else RunConfig(**given)
    for name in ("sandbox", "input_queue"):
        if getattr(config, name) is not None:
            raise Refused("invalid_request", f"run_config.{name} would act outside the log, so it is refused")
    return config


class Running:
    def __init__(
        self, recording: Recording, agent: Agent[Any], options: dict[str, Any], *, is_child: bool
    ) -> None:
        self._recording, self._is_child = recording, is_child
        try:
            config, context = config_in(options), options.get("context")
            self._given: tuple[Agent[Any], dict[str, Any]] = (
                agent,
                options | {"run_config": config, "session": None},
            )
            self._begin(
                KeptContext(recording, context.context if isinstance(context, RunContextWrapper) else context)
            )
        except BaseException:
            recording.let_go()
            raise
        # The SDK closes a provider only if it made that itself, and here it is given one.
        self._own_provider = None if options.get("run_config") else config.model_provider
        self._session = options.get("session")

    def _begin(self, context: KeptContext) -> None:
        agent, options = self._given
        turn = self._turn = Turn(self._recording, context)
        copies = AgentCopies(turn)
        first = next((each for each in reachable_from(agent) if each.name == turn.first_agent), agent)
        self._agent = copies.agent(first)
        self._options = options | {"run_config": copies.config(options["run_config"])}
        self._input = turn.input[-1:] if any(map(options.get, _SERVER_KEEPS_HISTORY)) else turn.input

    def _must_replay(self, error: BaseException | None) -> bool:
        """Only on a replay of the turn does the SDK show what was found to wait as a call was to start."""
        is_ours = error is None or (isinstance(error, AgentsException) and str(error) == STOPPED)
        return self._turn.asks_about_more and is_ours and not self._turn.stop

    async def _begin_again(self) -> None:
        recording = self._recording
        recording.waiting = [
            each for each in (await recording.run.state()).next if each.action == "await_decision"
        ]
        recording.log = await in_a_thread(lambda: RunLog.read(recording.run.store, recording.run_id))
        self._begin(self._turn.context)

    async def _run(self, runner: Any) -> RunResult:
        while True:
            try:
                result: RunResult = await runner.run(self._agent, self._input, **self._options)
            except AgentsException as error:
                if not self._must_replay(error):
                    raise
            else:
                if not self._must_replay(None):
                    return result
            await self._begin_again()

    async def whole(self, runner: Any) -> RunResult:
        try:
            limit = asyncio.timeout(None)
            async with self._recording.watched(lambda: limit.reschedule(0)), limit:
                with inside_call(None):
                    result = await self._run(runner)
        except BaseException as error:
            failure = await self._failed(error)
        else:
            await self._ended(result)
            return result
        raise failure

    def streamed(self, runner: Any) -> RunResultStreaming:
        try:
            with inside_call(None):
                result: RunResultStreaming = runner.run_streamed(self._agent, self._input, **self._options)
        except BaseException:
            self._recording.let_go()
            raise
        # A task of its own, for the run goes on whether or not anyone reads its events.
        ending = asyncio.create_task(self._stream_ended(runner, result))
        _endings.add(ending)
        ending.add_done_callback(_forget)
        events, turn = result.stream_events, self._turn

        async def stream_events() -> AsyncIterator[Any]:
            failure = None
            try:
                async with aclosing(cast(Any, events())) as stream:
                    async for event in stream:
                        yield event
            except Exception as error:
                failure = error
            finally:
                await asyncio.wait([ending])
            if failure and self._turn is turn:
                raise turn.stop or failure
            if (replayed := ending.result()) is not result:
                await self._read_quietly(replayed)
                vars(result).update(vars(replayed))

        vars(result)["stream_events"] = stream_events
        return result

    async def _read_quietly(self, replayed: RunResultStreaming) -> None:
        """The caller has had these events."""
        try:
            async for _ in replayed.stream_events():
                pass
        except Exception as error:
            raise self._turn.stop or error from None

    async def _streamed_to_its_end(self, result: RunResultStreaming) -> BaseException | None:
        loop = cast(asyncio.Task[Any], result.run_loop_task)
        async with self._recording.watched(result.cancel):
            await asyncio.wait([loop])
        return asyncio.CancelledError() if loop.cancelled() else loop.exception()

    async def _stream_ended(self, runner: Any, result: RunResultStreaming) -> RunResultStreaming:
        """Returns the result of the replay, if there was one."""
        try:
            while self._must_replay(error := await self._streamed_to_its_end(result)):
                await self._begin_again()
                with inside_call(None):
                    result = runner.run_streamed(self._agent, self._input, **self._options)
        except BaseException as stop:
            raise await self._failed(stop) from None
        if tripped := next((r for r in result.input_guardrail_results if r.output.tripwire_triggered), None):
            error = agents.InputGuardrailTripwireTriggered(tripped)
        elif not error and result.final_output is None and not _is_paused(result):
            has_run_out = result.max_turns is not None and result.current_turn >= result.max_turns
            error = agents.MaxTurnsExceeded("Max turns exceeded") if has_run_out else asyncio.CancelledError()
        if error is None:
            await self._ended(result)
            return result
        if isinstance(error, asyncio.CancelledError) and self._recording.is_held and not self._turn.stop:
            await self._recording.run.cancel()
        await self._failed(error)
        return result

    async def _ended(self, result: RunResult | RunResultStreaming) -> None:
        recording = self._recording
        try:
            if _is_paused(result):
                waiting = await recording.pause()
                if self._is_child:
                    raise Paused(recording.run_id, waiting)
            elif recording.is_held:
                await recording.complete(result.final_output)
                if self._session is not None:
                    await self._session.add_items(result.to_input_list()[len(self._input) - 1 :])
        finally:
            await self._leave(None)

    async def _failed(self, error: BaseException) -> BaseException:
        """The error to raise."""
        turn, recording = self._turn, self._recording
        error = turn.stop if turn.stop and isinstance(error, Exception) else error
        try:
            if isinstance(error, _ABOUT_THE_RESPONSE) and not (turn.has_acted or turn.is_past):
                await recording.run.append({"type": DISCARDED, "step": turn.step})
        finally:
            await self._leave(error)
        return error

    async def _leave(self, error: BaseException | None) -> None:
        stop_reason = next((word for kind, word in _STOP_REASONS.items() if isinstance(error, kind)), None)
        await self._recording.leave(error, stop_reason)
        if self._own_provider:
            await self._own_provider.aclose()


def _is_paused(result: RunResult | RunResultStreaming) -> bool:
    return bool(result.interruptions or result.checkpoint_reason)


def _forget(ending: asyncio.Task[Any]) -> None:
    _endings.discard(ending)
    if not ending.cancelled():
        ending.exception()  # whoever reads the events gets it
