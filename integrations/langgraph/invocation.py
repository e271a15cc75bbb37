"""What an invocation asks of the thread's run: a new turn, an answer, or to go on."""

from dataclasses import dataclass, replace
from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import ensure_config, merge_configs
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Command

from firstcause import Paused, Refused
from firstcause.api.surface.people import People
from firstcause.integrations._nesting import Nest, nest
from firstcause.integrations._past import Past
from firstcause.integrations._setup import Setup, Wish
from firstcause.integrations.langgraph.questions import Answers, decisions_in
from firstcause.integrations.langgraph.saver import VISIT
from firstcause.integrations.langgraph.thread import CHECKPOINT, DELETED
from firstcause.integrations.langgraph.visit import Visit, messages_in

Graph = CompiledStateGraph[Any, Any, Any, Any]


@dataclass(frozen=True)
class Recording:
    setup: Setup
    tools: dict[str, dict[str, Any]]
    answers: Answers


@dataclass
class Invocation:
    """What to give LangGraph. Without a visit the run is not held, for it waits or has nothing left to do."""

    input: Any
    config: RunnableConfig
    visit: Visit | None = None
    paused: Paused | None = None
    is_child: bool = False

    @property
    def thread(self) -> RunnableConfig:
        return {"configurable": {"thread_id": self.config["configurable"]["thread_id"]}}


def begin(
    graph: Graph, recording: Recording, given: Any, config: RunnableConfig | None, actor: str | None
) -> Invocation:
    setup, answers, parent = recording.setup, recording.answers, nest.get()
    around = ensure_config(config)["configurable"]
    if VISIT in around and not around[VISIT].callbacks.is_inside_a_call:
        return Invocation(given, config or {})  # a subgraph, which is part of its graph's run
    config = merge_configs(graph.config, config) if graph.config else config or {}
    thread_id = config.get("configurable", {}).get("thread_id")
    if parent is None and thread_id is None:
        raise Refused("invalid_request", "the run's id is missing: give configurable.thread_id")

    run_id, resume = str(thread_id), given.resume if isinstance(given, Command) else None
    is_input = not (given is None or isinstance(given, Command))
    wish = Wish(
        agent=graph.name,
        tools=setup.declare(recording.tools),
        message=_said_in(given) if is_input else None,
        decisions=lambda past: decisions_in(resume, setup.store, run_id, past, answers, actor),
        is_new_turn=lambda past: _has_ended(past) and not _holds(graph, given, run_id),
    )
    goes_back = not (parent or is_input) and _needs_a_turn(graph, setup.store, given, config, run_id)
    if goes_back:
        wish.message = "Go on from an earlier or an edited checkpoint."
    try:
        taken = setup.take(parent or run_id, wish)
    except Paused as paused:
        if parent:
            raise
        return Invocation(None, config, paused=paused)
    if parent:
        config = _of_a_child(config, taken.run_id)
    if not taken.is_held:
        return Invocation(None, config, paused=Paused(run_id, taken.waiting) if taken.waiting else None)

    visit = Visit(setup, taken.run.sync, taken.past, answers)
    try:
        if goes_back or _has_read_its_message(taken.past):
            answered = visit.questions.answers_for_nodes(graph.get_state(config).interrupts)
            command = replace(given if isinstance(given, Command) else Command(), resume=answered or None)
            given = command if command != Command() else None
        elif not (is_input or _has_ended(taken.past)):  # the worker died before its first checkpoint
            given = _input_from(taken.past)
    except BaseException as error:
        visit.end_by(error)
        raise
    callbacks = visit.callbacks.handlers
    config = merge_configs(config, {"configurable": {VISIT: visit}, "callbacks": callbacks})
    return Invocation(given, config, visit, is_child=isinstance(parent, Nest))


def _holds(graph: Graph, given: Any, run_id: str) -> bool:
    """Whether the thread has a message with the id of the one that is sent."""
    if not (sent := _messages_of(given)) or sent[-1].id is None:
        return False
    held = messages_in(graph.get_state({"configurable": {"thread_id": run_id}}).values) or ()
    return any(getattr(message, "id", None) == sent[-1].id for message in held)


def _needs_a_turn(graph: Graph, store: People, given: Any, config: RunnableConfig, run_id: str) -> bool:
    """Whether there is work, by `update_state` or a fork, though the run has no open turn."""
    snapshot = graph.get_state(config)
    has_work = snapshot.next or (isinstance(given, Command) and (given.update or given.goto))
    if not (snapshot.created_at and has_work):
        return False
    has_had_a_turn = any(store.events(run_id, type="message.added", last=1))
    return not has_had_a_turn or store.run(run_id).status == "completed"


def _of_a_child(config: RunnableConfig, run_id: str) -> RunnableConfig:
    """A tool may hand on its own config, which would make the child a subgraph of the parent's thread."""
    given = config.get("configurable", {})
    own = {key: value for key, value in given.items() if not key.startswith(("__", "checkpoint_"))}
    return {**config, "configurable": own | {"thread_id": run_id}}


def _messages_of(given: Any) -> list[BaseMessage]:
    messages = messages_in(given)
    return convert_to_messages(messages if isinstance(messages, list) else [messages]) if messages else []


def _said_in(given: Any) -> Any:
    """The user's newest message, or else the whole input."""
    messages = _messages_of(given)
    return messages[-1].content if messages and isinstance(messages[-1], HumanMessage) else given


def _input_from(past: Past) -> Any:
    said = past.message and past.message.content
    return said if isinstance(said, dict) else {"messages": [HumanMessage(said or "")]}


def _newest_of(past: Past, *kinds: str) -> str | None:
    return next((event.type for event in reversed(past.events) if event.type in kinds), None)


def _has_ended(past: Past) -> bool:
    return _newest_of(past, "run.completed", DELETED, "message.added") != "message.added"


def _has_read_its_message(past: Past) -> bool:
    return _newest_of(past, CHECKPOINT, DELETED, "message.added") == CHECKPOINT
