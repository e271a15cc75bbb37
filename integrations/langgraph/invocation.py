"""What an invocation asks of the thread's run: a new turn, an answer, or to go on."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import ensure_config, merge_configs
from langgraph.channels import LastValue
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Command

from firstcause import Paused, Refused
from firstcause.integrations._nesting import Nest, nest
from firstcause.integrations._past import WITH_DECISION
from firstcause.integrations._setup import Setup, Wish
from firstcause.integrations.langgraph.inputs import Input, newest_seq, unread_in, with_open_calls_answered
from firstcause.integrations.langgraph.questions import Answers, decisions_in
from firstcause.integrations.langgraph.saver import VISIT, Saver
from firstcause.integrations.langgraph.thread import DELETED, INPUT
from firstcause.integrations.langgraph.values import Values
from firstcause.integrations.langgraph.visit import Visit, messages_in

_GOES_BACK = "Go on from an earlier or an edited checkpoint."

Graph = CompiledStateGraph[Any, Any, Any, Any]


@dataclass(frozen=True)
class Recording:
    setup: Setup
    tools: dict[str, dict[str, Any]]
    answers: Answers
    saver: Saver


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
    sent = Input(given, None if parent else config["configurable"].get("checkpoint_id"))
    wish = Wish(
        agent=graph.name,
        tools=setup.declare(recording.tools),
        decisions=lambda past: decisions_in(resume, setup.store, run_id, past, answers, actor),
    )
    if parent:
        wish.message, wish.with_message = _said_in(sent), [sent.event(Values())]
    else:
        sent = _ask_for_a_turn(graph, recording, sent, config, wish)
    try:
        taken = setup.take(parent or run_id, wish)
    except Paused as paused:
        if parent:
            raise
        return Invocation(None, config, paused=paused)
    if parent:
        config = _of_a_child(config, taken.run_id)
    if taken.waiting:
        return Invocation(None, config, paused=Paused(run_id, taken.waiting))
    if not taken.is_held:
        config = _without_its_checkpoint(config)
        # Without a visit nothing is guarded, so no node may be left to run.
        has_work = not parent and given is not None and graph.get_state(config).next
        return begin(graph, recording, None, config, actor) if has_work else Invocation(None, config)

    visit = Visit(setup, taken.run.sync, taken.past, answers)
    try:
        is_new = wish.message is not None and not taken.is_retry
        unread = unread_in(taken.past, partial(recording.saver.values_of, taken.run_id), sent, is_new=is_new)
        if unread and (unread.is_state or sent.is_state or not sent.changes_state):
            sent = unread
            place = {"checkpoint_id": sent.checkpoint_id} if sent.checkpoint_id else {}
            config = merge_configs(config, {"configurable": place})
        elif sent.is_state and graph.get_state(newest := _without_its_checkpoint(config)).created_at:
            sent, config = Input(None), newest  # a fork that this input began goes on from its own last step
        given = _for_langgraph(graph, sent, config, visit)
    except BaseException as error:
        visit.end_by(error)
        raise
    callbacks = visit.callbacks.handlers
    config = merge_configs(config, {"configurable": {VISIT: visit}, "callbacks": callbacks})
    return Invocation(given, config, visit, is_child=isinstance(parent, Nest))


def _ask_for_a_turn(
    graph: Graph, recording: Recording, sent: Input, config: RunnableConfig, wish: Wish
) -> Input:
    """Puts in `wish` the message that the input is, if it is one. Returns what is left for LangGraph."""
    setup, run_id = recording.setup, str(config["configurable"]["thread_id"])
    if not (sent.changes_state or graph.get_state(config).next):
        return sent
    past, values = setup.past_of(run_id), recording.saver.values_of(run_id)
    earlier = past.sent(INPUT)
    message_id = config["configurable"].get("message_id") if sent.changes_state else None
    if sent.is_state:
        wish.message = _said_in(sent)
        if message_id is None and (own := sent.message) and own.id:
            # With an id that the thread has, other words are LangGraph's way to edit a message.
            logged = [each.data.get("content") for each in past.events if each.id == own.id]
            held = [each.content for each in _held(graph, run_id) if getattr(each, "id", None) == own.id]
            message_id = own.id if own.content in logged or not (logged or held) else None
            if message_id is None and own.content in held:
                wish.message = None if past.message else wish.message
                return sent
        is_deleted = newest_seq(past, DELETED) > newest_seq(past, "message.added")
        # The same words with other state are no plain retry, and yet no proof of a new request.
        may_repeat = past.may_hold(wish.message, message_id) and (
            is_deleted or not (message_id or all(sent.is_that_of(each, values) for each in earlier[-1:]))
        )
    elif any(WITH_DECISION in each.data and sent.is_that_of(each, values) for each in earlier):
        wish.with_decisions = [sent.event(values)]
        return Input(None)  # an answer that is sent again changes the state once
    elif (past.message and not past.is_completed) or not graph.get_state(config).created_at:
        wish.with_decisions = [sent.event(values)] if sent.changes_state else []
        return sent
    else:  # there is work, by `update_state`, a fork or a `Command`, though the run has no open turn
        wish.message, may_repeat = _GOES_BACK, message_id is None
    wish.message_id, wish.with_message = message_id, [sent.event(values)]
    if may_repeat and past.is_completed:
        setup.open_a_turn(past, wish)
        wish.message = wish.message_id = None
    return sent


def _held(graph: Graph, run_id: str) -> list[Any]:
    return list(messages_in(graph.get_state({"configurable": {"thread_id": run_id}}).values) or ())


def _for_langgraph(graph: Graph, sent: Input, config: RunnableConfig, visit: Visit) -> Any:
    snapshot = graph.get_state(config)
    if not sent.is_state:
        answered = visit.questions.answers_for_nodes(snapshot.interrupts)
        command = replace(sent.given or Command(), resume=answered or None)
        return command if command != Command() else None
    if not snapshot.tasks or isinstance(graph.channels.get("messages"), LastValue | None):
        return sent.given
    # By its id, a checkpoint is read without the writes of its unfinished step, which new input discards.
    held = messages_in(graph.get_state(snapshot.config).values)
    return with_open_calls_answered(sent, list(held or ()), visit.past).given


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
