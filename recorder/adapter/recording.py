"""Works on a run that an integration has taken, and ends it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from firstcause.eventstore.errors import Refused
from firstcause.eventstore.stored import Event
from firstcause.projections.providers.history import Answer, Message
from firstcause.projections.run.views import CallState, Next
from firstcause.recorder.adapter.adapter import Adapter
from firstcause.recorder.adapter.known import known_call
from firstcause.recorder.adapter.run_log import RunLog
from firstcause.recorder.adapter.sub_agents import ParentCall, inside_call
from firstcause.recorder.awaiting import to_the_end
from firstcause.recorder.context import CallContext
from firstcause.recorder.keeper import POLL_S, keeper_of
from firstcause.recorder.outcomes import Paused
from firstcause.recorder.run import AsyncRun
from firstcause.recorder.stand_in import stand_in_of


class Recording:
    """A run during one invocation. One that waits or has completed is only read, and not held."""

    def __init__(
        self,
        adapter: Adapter,
        run_id: str,
        run: AsyncRun | None,
        log: RunLog,
        waiting: Sequence[Next] = (),
        *,
        is_retry: bool = False,
    ) -> None:
        self.adapter, self.run_id, self.log, self.waiting = adapter, run_id, log, waiting
        self.is_retry = is_retry
        """This call's message was in the log already."""
        self._run = run
        self._store = run.store if run else adapter.store
        self._instructions = log.newest("system")

    @property
    def is_held(self) -> bool:
        return self._run is not None

    @property
    def was_complete(self) -> bool:
        return not (self.is_held or self.waiting)

    @property
    def output(self) -> Any:
        """Of a run that `was_complete`: its newest answer."""
        return self.log.of_type("run.completed")[-1].data.get("output")

    @property
    def run(self) -> AsyncRun:
        """For new work, which only a run that is held can have."""
        if self._run:
            return self._run
        if self.waiting:
            raise Paused(self.run_id, self.waiting)
        raise Refused(
            "run_stopped", f"run {self.run_id} is completed, and this agent would go on past its end"
        )

    async def call(self, tool_call_id: str, step: int | None) -> CallState:
        """Where a call stands now."""
        run = self._run
        read = partial(known_call, run.sync) if run else partial(self._store.call, self.run_id)
        return await to_the_end(partial(read, tool_call_id, step), threads=keeper_of(self._store).threads)

    async def told(self, tool_call_id: str, step: int | None) -> Answer:
        """What the model is told of a call that is not to run now."""
        if self.waiting and step == self.log.replies[-1].step:
            call = await self.call(tool_call_id, step)
            if call.answer_seq is None or call.outcome_unknown:
                raise Paused(self.run_id, self.waiting)
        return self.log.answers[step, tool_call_id]

    async def told_now(self, tool_call_id: str, step: int | None) -> Answer:
        """What settled a call. A person may have done so since the log was read."""
        return (await self.log_of_step(step)).answers[step, tool_call_id]

    async def log_of_step(self, step: int | None) -> RunLog:
        """As it is now."""
        return await to_the_end(lambda: RunLog(self._store.events(self.run_id, step, exact=True)))

    @property
    def is_answered_from_a_record(self) -> bool:
        """It is being replayed, and its model is not live."""
        stand_in = stand_in_of(self._store)
        return stand_in is not None and not stand_in.is_live

    def recorded_notes(self, tool_call_id: str, step: int | None, type: str) -> list[Event]:
        """In a replay: your own events of this type that the call left when its tool ran, once."""
        stand_in = stand_in_of(self._store)
        return stand_in.take_notes(step, tool_call_id, type) if stand_in else []

    async def decide(self, tool_call_id: str, step: int | None, **decision: Any) -> None:
        decided = {"tool_call_id": tool_call_id, "step": step, **decision}
        await to_the_end(partial(self.adapter.decide, self.run_id, [decided]))

    async def guard(self, tool_call_id: str, act: Callable[[], Awaitable[Any]], **more: Any) -> Any:
        """`AsyncRun.guard`. An agent that `act` runs becomes a child run."""

        async def inside(call: CallContext) -> Any:
            with inside_call(ParentCall(call, self.adapter)):
                return await act()

        return await self.run.guard(tool_call_id, inside, **more)

    @asynccontextmanager
    async def watched(self, interrupt: Callable[[], Any]) -> AsyncIterator[None]:
        """Interrupts the framework once the run is cancelled or lost, and raises that for its error."""
        run, interrupted = self._run, False

        async def watch() -> None:
            nonlocal interrupted
            while not (run and run.must_stop):
                await asyncio.sleep(POLL_S)
            interrupted = True
            interrupt()

        watcher = asyncio.create_task(watch())
        try:
            yield
        except Exception:
            if not interrupted:
                raise
        finally:
            watcher.cancel()
        if interrupted:
            await self.run.check()

    async def instruct(self, instructions: str | None) -> None:
        """Logs the instructions when they change, and not with every request."""
        if instructions and instructions != (self._instructions and self._instructions.content):
            self._instructions = Message("system", instructions)
            await self.run.say(instructions, role="system")

    async def pause(self) -> list[Next]:
        return await self._run.pause() if self._run else list(self.waiting)

    async def complete(self, output: Any) -> None:
        if self._run:
            await self._run.complete(output)

    async def leave(self, error: BaseException | None, stop_reason: str | None = None) -> None:
        if self._run:
            if stop_reason and not self._run.must_stop:
                await self._run.fail(error, stop_reason=stop_reason)
            await self._run.leave(error)

    def let_go(self) -> None:
        if self._run:
            self._run.sync.close()
