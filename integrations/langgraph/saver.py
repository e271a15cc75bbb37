"""A checkpoint saver whose threads are runs, and whose checkpoints are events."""

import builtins
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import islice
from threading import Lock
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    get_checkpoint_id,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.types import ERROR

from firstcause import AsyncStore, Run, Store
from firstcause.adapter import RunLog, in_a_thread, redact
from firstcause.integrations.langgraph.thread import CHECKPOINT, DELETED, WRITES, Place, Thread
from firstcause.integrations.langgraph.values import Values

RECORDING = "__firstcause"
"""In an invocation's `configurable`: what holds the run. LangGraph stores no key that begins so."""
_SEEN = "__firstcause_seen"
"""In the config of an older checkpoint: which was the newest when it was read. A fork may follow that."""
_ONLY_LOOKS = "__firstcause_only_looks"
_THREADS_IN_MEMORY = 256


def only_looking(config: RunnableConfig) -> RunnableConfig:
    """For a `get_state` whose values are neither changed nor handed on, and so need not be built anew."""
    return {**config, "configurable": config["configurable"] | {_ONLY_LOOKS: True}}


class Saver(BaseCheckpointSaver[int]):
    """Of two invocations that go on from the same checkpoint, the second is refused with `seq_conflict`."""

    def __init__(self, store: Store | AsyncStore) -> None:
        super().__init__()
        self.store = store.sync if isinstance(store, AsyncStore) else store
        self._threads = lru_cache(_THREADS_IN_MEMORY)(partial(Thread, self.store))
        self._finding = Lock()

    @contextmanager
    def _thread(self, thread_id: Any, *, fresh: bool = True) -> Iterator[Thread]:
        with self._finding:
            thread = self._threads(str(thread_id))
        with thread.lock:
            if fresh or not thread.exists:
                thread.catch_up()
            yield thread

    def values_of(self, thread_id: str, log: RunLog) -> Values:
        """With all the pieces that this reading of the log may name."""
        with self._thread(thread_id, fresh=False) as thread:
            thread.catch_up_with(log)
            return thread.values.stored()

    def log_of(self, thread_id: str, read: Callable[[str, RunLog | None], RunLog]) -> RunLog:
        """`read` is given the last reading, so that a turn of a long chat reads only the turn before."""
        with self._thread(thread_id, fresh=False) as thread:
            thread.log = read(thread_id, thread.log)
            return thread.log

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        ns = _namespace(config)
        with self._thread(config["configurable"]["thread_id"]) as thread:
            place = ns, get_checkpoint_id(config) or thread.newest.get(ns, "")
            if place not in thread.saved:
                return None
            found = _tuple(thread, place, only_looks=_ONLY_LOOKS in config["configurable"])
            if place[1] != thread.newest[ns]:
                found.config["configurable"][_SEEN] = thread.newest[ns]
            return found

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        found = self._matching(config, filter or {}, get_checkpoint_id(before) if before else None)
        return islice(found, None if limit is None else max(limit, 0))

    def _matching(
        self, config: RunnableConfig | None, wanted: dict[str, Any], before: str | None
    ) -> Iterator[CheckpointTuple]:
        asked = config["configurable"] if config else {}
        for thread_id in [asked["thread_id"]] if config else (run.run_id for run in self.store.runs()):
            with self._thread(thread_id) as thread:
                places = [
                    (ns, own)
                    for ns, own in thread.saved
                    if asked.get("checkpoint_ns") in (None, ns)
                    and asked.get("checkpoint_id") in (None, own)
                    and (before is None or own < before)
                ]
            for place in sorted(places, key=lambda place: place[1], reverse=True):
                with thread.lock:
                    if place not in thread.saved:
                        continue
                    metadata = thread.values.decode(thread.saved[place].metadata)
                    if any(metadata.get(key) != value for key, value in wanted.items()):
                        continue
                    found = _tuple(thread, place)
                yield found

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        ns, parent_id = _namespace(config), get_checkpoint_id(config)
        rest: dict[str, Any] = dict(checkpoint)
        values = rest.pop("channel_values")
        with self._thread(config["configurable"]["thread_id"], fresh=False) as thread:
            encode, parent = thread.values.encode, thread.saved.get((ns, parent_id or ""))
            kept = [name for name in values if name not in new_versions and parent and name in parent.values]
            data = {
                "ns": ns,
                "id": checkpoint["id"],
                "parent": parent_id,
                "checkpoint": encode(rest),
                "metadata": encode(get_checkpoint_metadata(config, metadata)),
                "values": {name: encode({name: values[name]}) for name in values if name not in kept},
                "kept": kept,
            }
            # A subgraph runs inside a step of the root, and so is judged with it.
            if not ns and (parent_id or metadata.get("step") == -1):
                seen = config["configurable"].get(_SEEN)
                data["follows"] = [parent_id, seen] if seen else [parent_id]
            thread.append(CHECKPOINT, data, _run_in(config))
            return _config(thread, (ns, checkpoint["id"]))

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        with self._thread(config["configurable"]["thread_id"], fresh=False) as thread:
            encoded = [
                [WRITES_IDX_MAP.get(channel, index), channel, thread.values.encode(_write(channel, value))]
                for index, (channel, value) in enumerate(writes)
            ]
            place = {"ns": _namespace(config), "id": get_checkpoint_id(config)}
            data = place | {"task": task_id, "path": task_path, "writes": encoded}
            thread.append(WRITES, data, _run_in(config))

    def delete_thread(self, thread_id: str) -> None:
        """LangGraph sees the thread as empty from here on. To remove its content, erase the run."""
        with self._thread(thread_id) as thread:
            if thread.saved or thread.writes:
                thread.append(DELETED, {}, None)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await in_a_thread(partial(self.get_tuple, config))

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        found = self.list(config, filter=filter, before=before, limit=limit)
        while each := await in_a_thread(lambda: next(found, None)):
            yield each

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return await in_a_thread(partial(self.put, config, checkpoint, metadata, new_versions))

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        await in_a_thread(partial(self.put_writes, config, writes, task_id, task_path))

    async def adelete_thread(self, thread_id: str) -> None:
        await in_a_thread(partial(self.delete_thread, thread_id))


def _namespace(config: RunnableConfig) -> str:
    return config["configurable"].get("checkpoint_ns") or ""


def _run_in(config: RunnableConfig) -> Run | None:
    recording = config["configurable"].get(RECORDING)
    return recording.run if recording else None


def _write(channel: str, value: Any) -> dict[str, Any]:
    """Under its channel's name, by which masking knows a secret. LangGraph only shows an error again."""
    if channel == ERROR:
        value = type(value).__name__ if isinstance(value, BaseException) else redact(value)
    return {channel: value}


def _config(thread: Thread, place: Place) -> RunnableConfig:
    return {
        "configurable": {"thread_id": thread.run_id, "checkpoint_ns": place[0], "checkpoint_id": place[1]}
    }


def _tuple(thread: Thread, place: Place, *, only_looks: bool = False) -> CheckpointTuple:
    saved, decode = thread.saved[place], thread.values.decode
    channels = [*saved.values.values()]
    decoded = map(thread.values.view, channels) if only_looks else decode(channels)
    values = {name: value for named in decoded for name, value in named.items()}
    in_order = sorted(thread.writes.get(place, {}).items(), key=lambda each: (each[1][0], each[0]))
    writes: builtins.list[Any] = [
        (task, channel, decode(value)[channel]) for (task, _), (_, channel, value) in in_order
    ]
    return CheckpointTuple(
        _config(thread, place),
        decode(saved.checkpoint) | {"channel_values": values},
        decode(saved.metadata),
        _config(thread, (place[0], saved.parent)) if saved.parent else None,
        writes,
    )
