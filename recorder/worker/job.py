"""One turn of one worker at one run."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol, runtime_checkable

from firstcause.eventstore.errors import Refused, Unavailable
from firstcause.recorder import assignment
from firstcause.recorder.assignment import Assignment
from firstcause.recorder.awaiting import to_the_end
from firstcause.recorder.journal import logger
from firstcause.recorder.keeper import keeper_of
from firstcause.recorder.opening import Opener
from firstcause.recorder.outcomes import Stopped, Suspended
from firstcause.recorder.run import Run, opening_run
from firstcause.recorder.store import RunStore


@dataclass(frozen=True)
class Turn:
    """What a framework's agent is called with. Without a message, the run goes on where it stands."""

    run_id: str
    message: Any = None
    message_id: str | None = None


@runtime_checkable
class TakesTurns(Protocol):
    """A recorded agent of a framework, which takes its run by itself. The method may be async."""

    def take_turn(self, turn: Turn) -> Any: ...


Handler = Callable[..., Any] | TakesTurns


@dataclass(frozen=True)
class Agent:
    handler: Handler
    options: Mapping[str, Any]

    @cached_property
    def takes_its_run(self) -> bool:
        return isinstance(self.handler, TakesTurns)

    @cached_property
    def function(self) -> Callable[..., Any]:
        """It is called with a `Turn` if the agent takes its run by itself, and else with the run."""
        return self.handler.take_turn if isinstance(self.handler, TakesTurns) else self.handler

    @cached_property
    def is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))


class Job:
    """`work` and `work_async` raise nothing. They return whether the run should be left alone for a while."""

    def __init__(self, store: RunStore, agent: Agent, assigned: Assignment) -> None:
        self._store, self._agent, self.assignment = store, agent, assigned
        self._run_id = assigned.run_id
        self._seen_seq: int | None = None

    def work(self) -> bool:
        assignment.current.set(self.assignment)
        try:
            if self._agent.takes_its_run:
                self._agent.function(self._turn())
            else:
                with Run(self._take({})) as run:
                    output = not_a_coroutine(self._agent.function(run))
                    if not run.closed:
                        run.complete(*given_output(output))
        except BaseException as error:
            return self._ended(error)
        return self._ended(None)

    async def work_async(self) -> bool:
        assignment.current.set(self.assignment)
        off_the_loop = partial(to_the_end, threads=keeper_of(self._store).threads)
        error = None
        try:
            if self._agent.takes_its_run:
                await self._agent.function(await off_the_loop(self._turn))
            else:
                async with opening_run(self._store, self._take, self.assignment.options) as run:
                    output = await self._agent.function(run)
                    if not run.closed:
                        await run.complete(*given_output(output))
        except BaseException as raised:
            error = raised
        return bool(await off_the_loop(partial(self._ended, error)))

    def _take(self, options: Mapping[str, Any]) -> Any:
        held = Opener(self._store, self._run_id, options).start_or_resume((), take_over=False)
        held.journal.fold_when_asked()
        return held

    def _turn(self) -> Turn:
        state = self._store.state(self._run_id)
        self._seen_seq = state.seq
        if state.next_message is None:
            return Turn(self._run_id)
        after_seq = state.next_message.seq - 1
        queued = next(
            self._store.events(self._run_id, type="message.queued", after_seq=after_seq, exact=True)
        )
        return Turn(self._run_id, queued.data["content"], state.next_message.message_id)

    def _ended(self, error: BaseException | None) -> bool:
        runs = self.assignment.runs
        self.assignment.suspend()  # whatever its handler has left open
        if error is None or isinstance(error, Stopped | Suspended):
            return not runs
        if isinstance(error, Refused) and error.code in ("run_held", "stale_epoch"):
            return False
        if isinstance(error, Refused) and (error.data.get("not_ready") or error.code == "not_resumable"):
            self.assignment.must_be_alone = bool(error.data.get("must_be_alone"))
            return not self.assignment.must_be_alone
        # Its text may hold a secret. The run's log has it, without.
        kind = error.code if isinstance(error, Refused) else type(error).__name__
        logger.error("run %r: its job ended with %s", self._run_id, kind)
        if not (runs or isinstance(error, Unavailable)):
            self._fail_untaken(error)
        return not runs or isinstance(error, Unavailable)

    def _fail_untaken(self, error: BaseException) -> None:
        """The same would happen to every worker, so a person must hear of it."""
        failed = {"type": "run.failed", "data": {"error": error, "stop_reason": "error"}}
        with suppress(Refused, Unavailable):
            run = self._store.run(self._run_id)
            if run.ready_at and not run.held and self._seen_seq in (None, run.seq):
                self._store.append(self._run_id, [failed], run.seq)


def given_output(output: Any) -> list[Any]:
    """Without an output of its own, a run ends with the model's last answer."""
    return [] if output is None else [output]


def not_a_coroutine(output: Any) -> Any:
    if inspect.iscoroutine(output):
        output.close()
        raise TypeError("the agent's function returned a coroutine: declare it with `async def`")
    return output
