"""Works on a run that an integration has taken, and ends it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from firstcause import AsyncRun, CallContext, Paused, Refused
from firstcause.integrations._nesting import Nest, nested_in
from firstcause.integrations._past import Past
from firstcause.projections.providers.history import Answer
from firstcause.projections.run.views import CallState, Next
from firstcause.recorder.awaiting import to_the_end
from firstcause.recorder.keeper import POLL_S

if TYPE_CHECKING:
    from firstcause.integrations._setup import Setup


class Taken:
    """A run during one call of a framework. One that waits or has completed is only read, and not held."""

    def __init__(
        self,
        setup: "Setup",
        run_id: str,
        run: AsyncRun | None,
        past: Past,
        waiting: Sequence[Next] = (),
        *,
        is_retry: bool = False,
    ) -> None:
        self.setup, self.run_id, self.past, self.waiting = setup, run_id, past, waiting
        self.is_retry = is_retry
        """This call's message was in the log already."""
        self._run = run
        self._store = run.store if run else setup.store
        system = past.newest("system")
        self._instructions = system and system.content

    @property
    def is_held(self) -> bool:
        return self._run is not None

    @property
    def was_complete(self) -> bool:
        return not (self.is_held or self.waiting)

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
        return await to_the_end(partial(self._store.call, self.run_id, tool_call_id, step))

    async def told(self, tool_call_id: str, step: int | None) -> Answer:
        """What the model is told of a call that is not to run now."""
        if self.waiting and step == self.past.replies[-1].step:
            call = await self.call(tool_call_id, step)
            if call.answer_seq is None or call.outcome_unknown:
                raise Paused(self.run_id, self.waiting)
        return self.past.answers[step, tool_call_id]

    async def told_now(self, tool_call_id: str, step: int | None) -> Answer:
        """What settled a call. A person may have done so since the log was read."""
        query = partial(self._store.events, self.run_id, step, exact=True)
        return (await to_the_end(lambda: Past(query()))).answers[step, tool_call_id]

    async def decide(self, tool_call_id: str, step: int | None, **decision: Any) -> None:
        decided = {"tool_call_id": tool_call_id, "step": step, **decision}
        await to_the_end(partial(self.setup.decide, self.run_id, [decided]))

    async def guard(self, tool_call_id: str, act: Callable[[], Awaitable[Any]], **more: Any) -> Any:
        async def inside(call: CallContext) -> Any:
            with nested_in(Nest(call, self.setup)):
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
        if instructions and instructions != self._instructions:
            self._instructions = instructions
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
