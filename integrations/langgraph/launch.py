"""What an invocation asks of the thread's run: a new turn, an answer, or to go on."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import ensure_config, merge_configs
from langgraph.channels import LastValue
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Command, StateSnapshot

from firstcause import Paused, Refused
from firstcause.adapter import WITH_DECISION, Adapter, Invocation, ParentCall, RunLog, parent_call, take_run
from firstcause.integrations.langgraph.agents import agent_of
from firstcause.integrations.langgraph.answers import Answers
from firstcause.integrations.langgraph.decisions import decisions_in
from firstcause.integrations.langgraph.inputs import Input, unread_in, with_open_calls_answered
from firstcause.integrations.langgraph.recording import GraphRecording, messages_in
from firstcause.integrations.langgraph.saver import RECORDING, Saver, only_looking
from firstcause.integrations.langgraph.thread import DELETED, INPUT
from firstcause.integrations.langgraph.values import Values

_GOES_BACK = "Go on from an earlier or an edited checkpoint."

Graph = CompiledStateGraph[Any, Any, Any, Any]


@dataclass(frozen=True)
class GraphSettings:
    adapter: Adapter
    tools: dict[str, dict[str, Any]]
    answers: Answers
    saver: Saver


@dataclass
class Launch:
    """What to give LangGraph. Without a recording, the run waits or has nothing left to do."""

    input: Any
    config: RunnableConfig
    recording: GraphRecording | None = None
    paused: Paused | None = None
    is_child: bool = False

    @property
    def run_id(self) -> str:
        return str(self.config["configurable"]["thread_id"])

    @property
    def thread(self) -> RunnableConfig:
        return {"configurable": {"thread_id": self.config["configurable"]["thread_id"]}}


def look_at(graph: Graph, config: RunnableConfig) -> StateSnapshot:
    """The thread's state, for our own eyes."""
    return graph.get_state(only_looking(config))


def begin(
    graph: Graph, settings: GraphSettings, given: Any, config: RunnableConfig | None, actor: str | None
) -> Launch:
    adapter, answers, parent = settings.adapter, settings.answers, parent_call()
    adapter.join_a_replay()  # before the saver turns to the real store
    around = ensure_config(config)["configurable"]
    if RECORDING in around and not around[RECORDING].callbacks.is_inside_a_call:
        return Launch(given, config or {})  # a subgraph, which is part of its graph's run
    config = merge_configs(graph.config, config) if graph.config else config or {}
    thread_id = config.get("configurable", {}).get("thread_id")
    if parent is None and thread_id is None:
        raise Refused("invalid_request", "the run's id is missing: give configurable.thread_id")

    run_id, resume = str(thread_id), given.resume if isinstance(given, Command) else None
    sent = Input(given, None if parent else config["configurable"].get("checkpoint_id"))
    invocation = Invocation(
        agent=graph.name,
        tools=adapter.declare(settings.tools),
        decisions=lambda log: decisions_in(resume, adapter.store, run_id, log, answers, actor),
    )
    if parent:
        invocation.message, invocation.with_message = _said_in(sent), [sent.event(Values())]
    else:
        log = invocation.known_log = settings.saver.log_of(run_id, adapter.log_of)
        sent = _ask_for_a_turn(graph, settings, sent, config, invocation, log)
    try:
        opened = take_run(adapter, parent or run_id, invocation)
    except Paused as paused:
        if parent or paused.halted:
            raise
        return Launch(None, config, paused=paused)
    if parent:
        config = _of_a_child(config, opened.run_id)
    if opened.waiting:
        return Launch(None, config, paused=Paused(run_id, opened.waiting))
    if not opened.is_held:
        config = _without_its_checkpoint(config)
        # Without a recording nothing is guarded, so no node may be left to run.
        has_work = not parent and given is not None and look_at(graph, config).next
        return begin(graph, settings, None, config, actor) if has_work else Launch(None, config)

    recording = GraphRecording(adapter, opened.run.sync, opened.log, answers, agent=agent_of(graph))
    try:
        is_new = invocation.message is not None and not opened.is_retry
        unread = unread_in(
            opened.log, partial(settings.saver.values_of, opened.run_id, opened.log), sent, is_new=is_new
        )
        if unread and (unread.is_state or sent.is_state or not sent.changes_state):
            sent = unread
            place = {"checkpoint_id": sent.checkpoint_id} if sent.checkpoint_id else {}
            config = merge_configs(config, {"configurable": place})
        elif sent.is_state and look_at(graph, newest := _without_its_checkpoint(config)).created_at:
            sent, config = Input(None), newest  # a fork that this input began goes on from its own last step
        given = _for_langgraph(graph, sent, config, recording)
    except BaseException as error:
        recording.end_by(error)
        raise
    callbacks = recording.callbacks.handlers
    config = merge_configs(config, {"configurable": {RECORDING: recording}, "callbacks": callbacks})
    return Launch(given, config, recording, is_child=isinstance(parent, ParentCall))


def _ask_for_a_turn(
    graph: Graph,
    settings: GraphSettings,
    sent: Input,
    config: RunnableConfig,
    invocation: Invocation,
    log: RunLog,
) -> Input:
    """If the input is a message, puts it in `invocation`. Returns what is left for LangGraph."""
    adapter, run_id = settings.adapter, str(config["configurable"]["thread_id"])
    if not (sent.changes_state or look_at(graph, config).next):
        return sent
    values = settings.saver.values_of(run_id, log)
    earlier = log.sent(INPUT)
    message_id = config["configurable"].get("message_id") if sent.changes_state else None
    if sent.is_state:
        invocation.message = _said_in(sent)
        if message_id is None and (own := sent.message) and own.id:
            # With an id that the thread has, other words are LangGraph's way to edit a message.
            logged = [each.data.get("content") for each in log.events if each.id == own.id]
            held = [each.content for each in _held(graph, run_id) if getattr(each, "id", None) == own.id]
            message_id = own.id if own.content in logged or not (logged or held) else None
            if message_id is None and own.content in held:
                invocation.message = None if log.message else invocation.message
                return sent
        is_deleted = log.newest_seq(DELETED) > log.newest_seq("message.added")
        # The same words with other state are no plain retry, and yet no proof of a new request.
        may_repeat = log.may_hold(invocation.message, message_id) and (
            is_deleted or not (message_id or all(sent.is_that_of(each, values) for each in earlier[-1:]))
        )
    elif any(WITH_DECISION in each.data and sent.is_that_of(each, values) for each in earlier):
        invocation.with_decisions = [sent.event(values)]
        return Input(None)  # an answer that is sent again changes the state once
    elif (log.message and not log.is_completed) or not look_at(graph, config).created_at:
        invocation.with_decisions = [sent.event(values)] if sent.changes_state else []
        return sent
    else:  # there is work, by `update_state`, a fork or a `Command`, though the run has no open turn
        invocation.message, may_repeat = _GOES_BACK, message_id is None
    invocation.message_id, invocation.with_message = message_id, [sent.event(values)]
    if may_repeat and log.is_completed:
        adapter.open_a_turn(log, invocation)
        invocation.message = invocation.message_id = None
    return sent


def _held(graph: Graph, run_id: str) -> list[Any]:
    return list(messages_in(look_at(graph, {"configurable": {"thread_id": run_id}}).values) or ())


def _for_langgraph(graph: Graph, sent: Input, config: RunnableConfig, recording: GraphRecording) -> Any:
    snapshot = look_at(graph, config)
    if not sent.is_state:
        answered = recording.questions.answers_for_nodes(snapshot.interrupts)
        command = replace(sent.given or Command(), resume=answered or None)
        return command if command != Command() else None
    if not snapshot.tasks or isinstance(graph.channels.get("messages"), LastValue | None):
        return sent.given
    # By its id, a checkpoint is read without the writes of its unfinished step, which new input discards.
    held = messages_in(look_at(graph, snapshot.config).values)
    return with_open_calls_answered(sent, list(held or ()), recording.log).given


def _without_its_checkpoint(config: RunnableConfig) -> RunnableConfig:
    own = {key: value for key, value in config["configurable"].items() if key != "checkpoint_id"}
    return {**config, "configurable": own}


def _of_a_child(config: RunnableConfig, run_id: str) -> RunnableConfig:
    """A tool may hand on its own config, which would make the child a subgraph of the parent's thread."""
    given = config.get("configurable", {})
    own = {key: value for key, value in given.items() if not key.startswith(("__", "checkpoint_"))}
    return {**config, "configurable": own | {"thread_id": run_id}}


def _said_in(sent: Input) -> Any:
    """The user's newest message, or else the whole input."""
    return message.content if (message := sent.message) else sent.given
