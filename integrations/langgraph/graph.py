"""A compiled graph whose every invocation takes the thread's run, and records in it."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, closing
from functools import partial
from typing import Any, Unpack

from langchain_core.messages import HumanMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langgraph import prebuilt
from langgraph.checkpoint.serde.types import INTERRUPT
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Interrupt, StateSnapshot

from firstcause import AsyncStore, Paused, Refused, Store
from firstcause.adapter import (
    QUESTION,
    Adapter,
    EachTurn,
    StartOptions,
    TakesTurns,
    Turn,
    in_a_thread,
    pause_of,
    taking_turns,
)
from firstcause.integrations.langgraph.agents import AGENTS, advice_for, agent_of
from firstcause.integrations.langgraph.answers import Answers
from firstcause.integrations.langgraph.checked_tool import known_of
from firstcause.integrations.langgraph.launch import Graph, GraphSettings, Launch, begin, look_at
from firstcause.integrations.langgraph.questions import interrupts_for, interrupts_not_raised
from firstcause.integrations.langgraph.recording import GraphRecording
from firstcause.integrations.langgraph.saver import Saver
from firstcause.integrations.langgraph.tools import ToolNode


def record(
    graph: Graph,
    store: Store | AsyncStore,
    *,
    approver: Store | AsyncStore | None = None,
    answers: Answers | None = None,
    **options: Unpack[StartOptions],
) -> "RecordedGraph":
    """A copy of the graph that keeps each thread as the run of that id, in place of its own checkpointer.

    `tools` gives each tool's effect and receipt. The other options are those of `store.start`. `approver` is
    the same remote store, opened with a token that may record the answer to an interrupt.
    """
    if not isinstance(graph, CompiledStateGraph):
        raise TypeError(f"record() takes a compiled StateGraph, not {type(graph).__name__}")
    adapter = Adapter(store, approver, **options)
    found = {QUESTION.name: QUESTION.spec.model_dump(exclude_unset=True)} | _tools_in(graph)
    saver = Saver(store)
    own = {"checkpointer": saver, "settings": GraphSettings(adapter, found, answers or Answers(), saver)}
    recorded = RecordedGraph.__new__(RecordedGraph)
    vars(recorded).update(vars(graph) | own)
    return recorded


def _tools_in(graph: Any) -> dict[str, dict[str, Any]]:
    agent = agent_of(graph)
    found = {name: {"name": name, "effect": "read"} for name in agent.output_tools} if agent else {}
    for name, node in graph.nodes.items():
        if isinstance(node.bound, prebuilt.ToolNode):
            if not (isinstance(node.bound, ToolNode) or node.bound in AGENTS):
                advice = advice_for((graph.config or {}).get("metadata"))
                raise Refused("invalid_request", f"node {name} would run its tools unguarded: {advice}")
            for tool in node.bound.tools_by_name.values():
                found[tool.name] = known_of(tool)
        for inner in node.subgraphs:
            if isinstance(inner, CompiledStateGraph):
                found |= _tools_in(inner)
    return found


class RecordedGraph(Graph):
    """Made by `record`. Invoking and streaming also take `actor`: who gave the answers of a `Command`."""

    settings: GraphSettings

    def copy(self, update: dict[str, Any] | None = None) -> "RecordedGraph":
        copied = super().copy(update)
        copied.settings = self.settings
        return copied

    def paused(self, config: RunnableConfig) -> Paused | None:
        """The calls, of this thread or a sub-agent's, for which a person must decide or record a receipt."""
        return pause_of(self.settings.adapter.store, str(config["configurable"]["thread_id"]))

    @property
    def take_turn(self) -> Callable[..., Any]:
        """A `Worker` calls this: on its event loop if it is async, and otherwise on a thread."""
        agent = agent_of(self)
        return self._take_turn if agent and agent.is_only_sync else self._take_turn_async

    def _take_turn(self, turn: Turn, config: RunnableConfig | None = None, **options: Any) -> None:
        self.invoke(*_input_and_config(turn, config), **options)

    async def _take_turn_async(
        self, turn: Turn, config: RunnableConfig | None = None, **options: Any
    ) -> None:
        await self.ainvoke(*_input_and_config(turn, config), **options)

    def for_worker(self, *, each_turn: EachTurn | None = None, **options: Any) -> TakesTurns:
        """For `worker.add`, with keywords of `ainvoke`. `each_turn(turn)` gives those of a single turn."""
        return taking_turns(self.take_turn, options, each_turn)

    def stream(
        self, input: Any, config: RunnableConfig | None = None, *, actor: str | None = None, **options: Any
    ) -> Iterator[Any]:
        begun = begin(self, self.settings, input, config, actor)
        if begun.paused:
            yield from self._still_waiting(begun, begun.paused, options)
            return
        if (recording := begun.recording) is None:
            yield from super().stream(begun.input, begun.config, **options)
            return
        try:
            inner: Any = super().stream(begun.input, begun.config, **_durably(options))
            with closing(inner):
                for chunk in inner:
                    try:
                        yield chunk
                    except GeneratorExit:
                        recording.callbacks.is_abandoned = True
                        raise
                    if recording.run.must_stop:
                        recording.run.check()
        except BaseException as error:
            self._end(begun, recording, error)
            raise
        if self._end(begun, recording, None):
            yield from self._also_waiting(begun, options)

    async def astream(
        self, input: Any, config: RunnableConfig | None = None, *, actor: str | None = None, **options: Any
    ) -> AsyncIterator[Any]:
        begun = await in_a_thread(partial(begin, self, self.settings, input, config, actor), undo=_let_go)
        if begun.paused:
            for chunk in await in_a_thread(partial(self._still_waiting, begun, begun.paused, options)):
                yield chunk
            return
        recording = begun.recording
        try:
            inner: Any = super().astream(
                begun.input, begun.config, **_durably(options) if recording else options
            )
            async with aclosing(inner):
                async for chunk in inner:
                    yield chunk
                    if recording and recording.run.must_stop:
                        await recording.run.aio.check()
        except BaseException as error:
            if recording:
                await self._end_async(begun, recording, error)
            raise
        if recording and await self._end_async(begun, recording, None):
            for chunk in await in_a_thread(partial(self._also_waiting, begun, options)):
                yield chunk

    async def _end_async(self, begun: Launch, recording: GraphRecording, error: BaseException | None) -> bool:
        try:
            return await in_a_thread(partial(self._end, begun, recording, error))
        finally:
            await recording.outlast_its_writes()

    def _end(self, begun: Launch, recording: GraphRecording, error: BaseException | None) -> bool:
        """Returns whether the graph is at an interrupt."""
        try:
            # A caller may leave the stream at its last chunk, or at an interrupt, which cancels nothing.
            snapshot = look_at(self, begun.thread) if isinstance(error, GeneratorExit | None) else None
        except BaseException as failure:
            recording.end_by(failure)
            raise
        if snapshot and (error is None or _has_stopped(snapshot)):
            recording.end_at(snapshot)
            if begun.is_child and (paused := self.paused(begun.thread)):
                raise paused
        elif error:
            recording.end_by(error)
        return bool(snapshot and snapshot.interrupts)

    def _also_waiting(self, begun: Launch, options: dict[str, Any]) -> list[Any]:
        """The chunks for calls that the log holds back, beside those that the graph has asked about."""
        more = interrupts_not_raised(self.settings.adapter.store, begun.run_id)
        return self._chunks(self.get_state(begun.thread), tuple(more), options) if more else []

    def _still_waiting(self, begun: Launch, paused: Paused, options: dict[str, Any]) -> list[Any]:
        """The chunks with which the graph would stop, though no node runs."""
        snapshot, store = self.get_state(begun.thread), self.settings.adapter.store
        interrupts = snapshot.interrupts
        # A checkpoint still shows a question that was answered before a crash.
        if not (interrupts and any(due.action == "await_decision" for due in paused.calls)):
            interrupts = tuple(interrupts_for(store, self.paused(begun.thread) or paused))
        else:
            interrupts = (*interrupts, *interrupts_not_raised(store, begun.run_id))
        return self._chunks(snapshot, interrupts, options)

    def _chunks(
        self, snapshot: StateSnapshot, interrupts: tuple[Interrupt, ...], options: dict[str, Any]
    ) -> list[Any]:
        if isinstance(keys := options.get("output_keys"), list) and isinstance(snapshot.values, dict):
            snapshot = snapshot._replace(values={k: v for k, v in snapshot.values.items() if k in keys})
        asked = options.get("stream_mode") or self.stream_mode
        modes = [asked] if isinstance(asked, str) else asked
        return [
            _chunk(mode, snapshot, interrupts, options, is_named=not isinstance(asked, str))
            for mode in ("updates", "values")
            if mode in modes
        ]


def _input_and_config(turn: Turn, config: RunnableConfig | None) -> tuple[Any, RunnableConfig]:
    """A message that is a dict is the graph's whole input."""
    is_whole = turn.message is None or isinstance(turn.message, dict)
    given = turn.message if is_whole else {"messages": [HumanMessage(turn.message)]}
    own: RunnableConfig = {"configurable": {"thread_id": turn.run_id, "message_id": turn.message_id}}
    return given, merge_configs(config, own)


def _chunk(
    mode: str, snapshot: StateSnapshot, interrupts: tuple[Interrupt, ...], options: Any, *, is_named: bool
) -> Any:
    if options.get("version") == "v2":
        if mode == "values":
            return {"type": mode, "ns": (), "data": snapshot.values, "interrupts": interrupts}
        return {"type": mode, "ns": (), "data": {INTERRUPT: interrupts}}
    values = snapshot.values if mode == "values" and isinstance(snapshot.values, dict) else {}
    parts = [*([()] if options.get("subgraphs") else []), *([mode] if is_named else [])]
    return (*parts, values | {INTERRUPT: interrupts}) if parts else values | {INTERRUPT: interrupts}


def _durably(options: dict[str, Any]) -> dict[str, Any]:
    """A call must be in a checkpoint before it runs. Otherwise a crash has the model ask for it anew."""
    return options | {"durability": "sync"}


def _let_go(begun: Launch) -> None:
    if begun.recording:
        begun.recording.run.close()


def _has_stopped(snapshot: StateSnapshot) -> bool:
    return bool(snapshot.interrupts) or bool(snapshot.created_at and not snapshot.tasks)
