"""`RecordedAgent`, which stands where a pydantic-ai agent stood."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, Unpack
from uuid import uuid4

import anyio
from pydantic_ai import AgentRun, AgentRunResult, DeferredToolRequests
from pydantic_ai.agent import AbstractAgent, AgentRunEvents, WrapperAgent
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import RunCancelled, RunTimedOut, UsageLimitExceeded, UserError
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.result import StreamedRunResult, StreamedRunResultSync

from firstcause import AsyncStore, Paused, Store
from firstcause.adapter import (
    Adapter,
    EachTurn,
    Invocation,
    Recording,
    RunLog,
    StartOptions,
    TakesTurns,
    Turn,
    digest,
    parent_call,
    take_run_async,
    taking_turns,
)
from firstcause.integrations.pydantic_ai.capability import RecordingCapability
from firstcause.integrations.pydantic_ai.decisions import decisions_in
from firstcause.integrations.pydantic_ai.messages import (
    as_recorded,
    content_of,
    dumped,
    history_in,
)

Deps = TypeVar("Deps")
Output = TypeVar("Output")


class RecordedAgent(WrapperAgent[Deps, Output]):
    """`tools` gives each tool's effect and receipt. The other options are those of `store.start`.

    `approver` is the same remote store, opened with a token that may record `deferred_tool_results`.
    """

    def __init__(
        self,
        wrapped: AbstractAgent[Deps, Output],
        store: Store | AsyncStore,
        *,
        approver: Store | AsyncStore | None = None,
        **options: Unpack[StartOptions],
    ) -> None:
        super().__init__(wrapped)
        self._adapter = Adapter(store, approver, **options)
        self._adapter.can_be_replayed = True

    async def take_turn(self, turn: Turn, **options: Any) -> None:
        """A `Worker` calls this."""
        await self.run(turn.message, run_id=turn.run_id, message_id=turn.message_id, **options)

    def for_worker(self, *, each_turn: EachTurn | None = None, **options: Any) -> TakesTurns:
        """For `worker.add`, with keywords of `run`. `each_turn(turn)` gives those of a single turn."""
        return taking_turns(self.take_turn, options, each_turn)

    async def run(self, user_prompt: Any = None, **options: Any) -> AgentRunResult[Any]:
        return await super().run(user_prompt, **_passed_on(options))

    def run_sync(self, user_prompt: Any = None, **options: Any) -> AgentRunResult[Any]:
        return super().run_sync(user_prompt, **_passed_on(options))

    @asynccontextmanager
    async def run_stream(
        self, user_prompt: Any = None, **options: Any
    ) -> AsyncIterator[StreamedRunResult[Deps, Any]]:
        caller = _Caller.of(options)
        async with super().run_stream(user_prompt, **options) as result:
            assert caller.capability
            caller.capability.follow(result)
            yield result

    def run_stream_sync(self, user_prompt: Any = None, **options: Any) -> StreamedRunResultSync[Deps, Any]:
        return super().run_stream_sync(user_prompt, **_passed_on(options))

    def run_stream_events(
        self, user_prompt: Any = None, **options: Any
    ) -> AbstractAsyncContextManager[AgentRunEvents[Any]]:
        return super().run_stream_events(user_prompt, **_passed_on(options))

    @asynccontextmanager
    async def iter(self, user_prompt: Any = None, **options: Any) -> AsyncIterator[AgentRun[Deps, Any]]:
        """Every way to run an agent comes through here.

        The run is the one that `run_id` names, or else the conversation's. Inside a tool it is a child run.
        A `message_id` that the run knows makes this a retry.
        """
        caller = _Caller.of(options)
        conversation = options.pop("conversation", None)
        given = options.pop("message_history", None) or (conversation.messages if conversation else [])
        named = options.pop("conversation_id", None) or (conversation and conversation.conversation_id)
        named = str(uuid4()) if named == "new" else named
        run_id = options.pop("run_id", None)
        parent = None if run_id else parent_call()

        invocation = Invocation(
            self.name, self._adapter.declare({}), message=content_of(user_prompt), earlier=dumped(given)
        )
        invocation.message_id = None if user_prompt is None else caller.message_id
        invocation.implied_id = partial(_id_after, given, invocation.message)
        if results := options.pop("deferred_tool_results", None):
            invocation.decisions = partial(decisions_in, results, given)
        run_id = run_id or named or (given and given[-1].conversation_id) or str(uuid4())
        recording = await take_run_async(self._adapter, parent or run_id, invocation)

        try:
            history, prompt = history_in(recording.log)
            capability = caller.capability = RecordingCapability(
                recording, None if prompt else _take_answer(history)
            )
            options |= {
                "message_history": history,
                "conversation_id": recording.run_id,
                "capabilities": [capability, *options["capabilities"][1:]],
                "infer_name": False,
            }
            begun: list[AgentRun[Deps, Any]] = []
            watched = recording.watched(lambda: begun[0].cancel() if begun else None)
            async with watched, self.wrapped.iter(prompt, **options) as run:
                begun.append(run)
                yield run
            await _end(recording, capability, run, is_child=parent is not None)
        except BaseException as error:
            with anyio.CancelScope(shield=True):
                await _stop(recording, error)
            raise
        finally:
            with anyio.CancelScope(shield=True):
                await recording.leave(None)


@dataclass
class _Caller(AbstractCapability[Any]):
    """What the method that was called shares with `iter`. Each method passes the capabilities on."""

    message_id: str | None = None
    capability: RecordingCapability | None = None

    @classmethod
    def of(cls, options: dict[str, Any]) -> "_Caller":
        """Moves `message_id` out of the options, and puts this first among their capabilities."""
        given = list(options.get("capabilities") or ())
        caller = next((each for each in given if isinstance(each, cls)), None)
        caller = caller or cls(message_id=options.pop("message_id", None))
        options["capabilities"] = [caller, *(each for each in given if each is not caller)]
        return caller


def _passed_on(options: dict[str, Any]) -> dict[str, Any]:
    _Caller.of(options)
    return options


def _take_answer(history: list[ModelMessage]) -> ModelResponse | None:
    """An agent would ask the model again after a history that ends in its answer, so that is given anew."""
    match history:
        case [*_, ModelResponse(tool_calls=[], state="complete") as answer]:
            history.pop()
            return answer
    return None


def _id_after(given: Sequence[ModelMessage], prompt: Any, log: RunLog) -> str | None:
    """Whoever sends the same words after the answer to them means them again, and means them once."""
    answer = next((each for each in reversed(given) if isinstance(each, ModelResponse)), None)
    if answer is None or prompt is None or not log.replies:
        return None
    made_at = dumped([answer])[0]["timestamp"]
    # An id outlasts erasure. The answer's text does not, and without it the id confirms no guess.
    implied = "after-" + digest(b"", [made_at, answer.text, prompt], 16)
    is_newest = log.turns[-1] is log.replies[-1] and made_at == log.replies[-1].raw["timestamp"]
    return implied if is_newest or log.may_hold(prompt, implied) else None


async def _end(
    recording: Recording, capability: RecordingCapability, run: AgentRun[Any, Any], *, is_child: bool
) -> None:
    if not recording.is_held:
        return
    if run.result is None or capability.was_cut_off:
        await recording.run.cancel()
        return
    await capability.close(run.result.all_messages(), run.result.output)
    if not isinstance(run.result.output, DeferredToolRequests):
        await recording.complete(as_recorded(run.result.output))
        return
    waiting = await recording.pause()
    if is_child:
        raise Paused(recording.run_id, waiting)


async def _stop(recording: Recording, error: BaseException) -> None:
    if isinstance(error, UserError):
        # It is what an agent raises when a call must wait, and its output type cannot say so.
        due = (await recording.run.state()).next if recording.is_held else recording.waiting
        if waiting := [each for each in due if each.action == "await_decision"]:
            raise Paused(recording.run_id, waiting) from None
    if isinstance(error, RunCancelled) and recording.is_held:
        await recording.run.cancel("deadline" if isinstance(error, RunTimedOut) else "user")
    error = asyncio.CancelledError() if isinstance(error, GeneratorExit) else error
    await recording.leave(error, "usage_limit" if isinstance(error, UsageLimitExceeded) else None)
