"""The store for asyncio: a thin shell that runs any `Store`, local or remote, on threads."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from functools import partial, wraps
from itertools import islice
from types import TracebackType
from typing import Any, Concatenate, Self, Unpack

from firstcause.api import waiting
from firstcause.api.feed import FeedEvent, Tail
from firstcause.api.pages import PAGE
from firstcause.api.store import Store
from firstcause.eventstore.stored import Event
from firstcause.projections.drafts import Batch, each_of, plain
from firstcause.projections.run.views import Lease, State
from firstcause.recorder.awaiting import to_the_end
from firstcause.recorder.opening import Decisions, Opener, Options, StartOptions
from firstcause.recorder.run import AsyncRun, Given, Opening, opening_run
from firstcause.recorder.steps import Result
from firstcause.recorder.store import LeaseTerms


def _awaited(
    method: Callable[Concatenate[Store, Given], Result],
) -> Callable[Concatenate["AsyncStore", Given], Coroutine[Any, Any, Result]]:
    @wraps(method, updated=())
    async def on_a_thread(self: "AsyncStore", /, *args: Given.args, **keywords: Given.kwargs) -> Result:
        result: Result = await asyncio.to_thread(getattr(self.sync, method.__name__), *args, **keywords)
        return result

    return on_a_thread


def _iterated(
    method: Callable[Concatenate[Store, Given], Iterator[Result]], at_a_time: int = PAGE
) -> Callable[Concatenate["AsyncStore", Given], AsyncIterator[Result]]:
    @wraps(method, updated=())
    async def on_a_thread(
        self: "AsyncStore", /, *args: Given.args, **keywords: Given.kwargs
    ) -> AsyncIterator[Result]:
        items = await to_the_end(partial(getattr(self.sync, method.__name__), *args, **keywords))
        try:
            while batch := await to_the_end(lambda: list(islice(items, at_a_time))):
                for item in batch:
                    yield item
        finally:
            if hasattr(items, "close"):
                await to_the_end(items.close)

    return on_a_thread


class AsyncTail:
    """Takes its place in the feed at the first `await`, `async with` or step of `async for`."""

    def __init__(self, begin: Callable[[], Tail]) -> None:
        self._begin = begin
        self._tail: Tail | None = None
        self._closed = False

    def __await__(self) -> Any:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        self._tail = self._tail or await asyncio.to_thread(self._begin)
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> FeedEvent:
        await self
        if self._closed or self._tail is None:
            raise StopAsyncIteration
        return await anext(self._tail)

    def close(self) -> None:
        self._closed = True
        if self._tail:
            self._tail.close()

    async def aclose(self) -> None:
        self.close()


class AsyncStore:
    """Every method of `Store`, to await. What a `Store` gives as an iterator is an async iterator here."""

    def __init__(self, store: Store) -> None:
        self.sync = store
        self.policy = store.policy

    # An append that is cancelled may still be stored. Its events have their ids before they leave the caller.
    async def append(
        self, run_id: str, events: Batch, expected_seq: int | None = None, epoch: int | None = None
    ) -> list[Event]:
        return await asyncio.to_thread(self.sync.append, run_id, _with_ids(events), expected_seq, epoch)

    async def observe(self, run_id: str, events: Batch, expected_seq: int | None = None) -> list[Event]:
        return await asyncio.to_thread(self.sync.observe, run_id, _with_ids(events), expected_seq)

    async def begin(self, run_id: str, events: Batch, terms: LeaseTerms) -> Lease:
        return await asyncio.to_thread(self.sync.begin, run_id, _with_ids(events), terms)

    def start(self, run_id: str | None = None, **options: Unpack[StartOptions]) -> Opening[AsyncRun]:
        return opening_run(self.sync, lambda given: Opener(self.sync, run_id, given).start(), options)

    def resume(
        self, run_id: str, decisions: Decisions = (), take_over: bool = False, **options: Unpack[Options]
    ) -> Opening[AsyncRun]:
        return opening_run(
            self.sync,
            lambda given: Opener(self.sync, run_id, given, known=Options).resume(decisions, take_over),
            options,
        )

    def start_or_resume(
        self, run_id: str, decisions: Decisions = (), take_over: bool = False, **options: Unpack[StartOptions]
    ) -> Opening[AsyncRun]:
        return opening_run(
            self.sync,
            lambda given: Opener(self.sync, run_id, given).start_or_resume(decisions, take_over),
            options,
        )

    async def wait(self, run_id: str, timeout: float | None = None) -> State:
        looks = waiting.looks(self.sync, run_id, timeout)
        while not isinstance(seen := await asyncio.to_thread(next, looks), State):
            await asyncio.sleep(seen)
        return seen

    def tail(
        self, run_id: str | None = None, *, after: str | None = None, follow: bool = True, **filters: Any
    ) -> AsyncTail:
        return AsyncTail(partial(self.sync.tail, run_id, after=after, follow=follow, **filters))

    # mypy objects where `**more` could hold a keyword named "self".
    events = _iterated(Store.events)  # type: ignore[arg-type]
    runs = _iterated(Store.runs)  # type: ignore[arg-type]
    search = _iterated(Store.search)  # type: ignore[arg-type]
    export = _iterated(Store.export)  # type: ignore[arg-type]
    export_lines = _iterated(Store.export_lines)
    verify_steps = _iterated(Store.verify_steps, at_a_time=1)

    event_page = _awaited(Store.event_page)
    run_page = _awaited(Store.run_page)
    search_page = _awaited(Store.search_page)
    feed_page = _awaited(Store.feed_page)
    run = _awaited(Store.run)
    state = _awaited(Store.state)
    call = _awaited(Store.call)
    transcript = _awaited(Store.transcript)
    claim = _awaited(Store.claim)
    heartbeat = _awaited(Store.heartbeat)
    heartbeats = _awaited(Store.heartbeats)
    release = _awaited(Store.release)
    park = _awaited(Store.park)
    clock = _awaited(Store.clock)
    digest_key = _awaited(Store.digest_key)

    label = _awaited(Store.label)
    send = _awaited(Store.send)
    ready_runs = _awaited(Store.ready_runs)
    backlog = _awaited(Store.backlog)

    decide = _awaited(Store.decide)
    withdraw = _awaited(Store.withdraw)
    receipt = _awaited(Store.receipt)
    cancel = _awaited(Store.cancel)
    reopen = _awaited(Store.reopen)
    fork = _awaited(Store.fork)
    fork_run = _awaited(Store.fork_run)
    reclassify = _awaited(Store.reclassify)

    causes = _awaited(Store.causes)
    diff = _awaited(Store.diff)
    first_causes = _awaited(Store.first_causes)
    cause_runs = _awaited(Store.cause_runs)
    cause_chart = _awaited(Store.cause_chart)
    cause_groups = _awaited(Store.cause_groups)
    cause_run_page = _awaited(Store.cause_run_page)
    cause_buckets = _awaited(Store.cause_buckets)
    usage = _awaited(Store.usage)
    usage_rows = _awaited(Store.usage_rows)
    run_usage = _awaited(Store.run_usage)

    verify = _awaited(Store.verify)
    seal = _awaited(Store.seal)
    rebuild = _awaited(Store.rebuild)
    restore = _awaited(Store.restore)
    adopt = _awaited(Store.adopt)
    erase = _awaited(Store.erase)  # type: ignore[arg-type]
    erasure = _awaited(Store.erasure)
    hold = _awaited(Store.hold)
    place_hold = _awaited(Store.place_hold)
    lift_hold = _awaited(Store.lift_hold)

    async def close(self) -> None:
        await to_the_end(self.sync.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await self.close()


def _with_ids(events: Batch) -> list[dict[str, Any]]:
    return [plain(event) for event in each_of(events)]
