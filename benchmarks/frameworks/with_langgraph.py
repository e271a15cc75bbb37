"""Alone: `SqliteSaver` with `durability="sync"`, and an `interrupt()` that is answered by its id."""

import sqlite3

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph import prebuilt
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from benchmarks.frameworks.trial import ANSWER, ARGUMENTS, CALL_ID, REQUEST, RUN_ID, Trial
from firstcause.integrations.langgraph import ToolNode, record

CONFIG = {"configurable": {"thread_id": RUN_ID}}


class Model(BaseChatModel):
    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **_):
        calls = [] if messages[-1].type == "tool" else [{"id": CALL_ID, "name": "refund", "args": ARGUMENTS}]
        return ChatResult(
            generations=[ChatGeneration(message=AIMessage("" if calls else ANSWER, tool_calls=calls))]
        )


def graph_for(trial: Trial):
    def refund(order_id: str):
        """Pays an order back."""
        return trial.refund(order_id) if interrupt("Refund?") else "declined"

    builder = StateGraph(MessagesState)
    builder.add_node("model", lambda state: {"messages": [Model().invoke(state["messages"])]})
    builder.add_node("tools", (ToolNode if trial.is_recorded else prebuilt.ToolNode)([refund]))
    builder.add_edge(START, "model").add_conditional_edges("model", prebuilt.tools_condition)
    builder.add_edge("tools", "model")
    if trial.is_recorded:
        return record(builder.compile(), **trial.recording)
    return builder.compile(saver_for(trial))


def saver_for(trial: Trial):
    return SqliteSaver(sqlite3.connect(trial.folder / "graph.db", check_same_thread=False))


def start(trial: Trial):
    graph_for(trial).invoke({"messages": [REQUEST]}, CONFIG, durability="sync")


def approve(trial: Trial):
    return resume(trial, graph_for(trial), True)


def resume(trial: Trial, graph, yes):
    answers = {each.id: yes for each in graph.get_state(CONFIG).interrupts}
    trial.has_loaded()
    given = Command(resume=answers) if answers else None
    return graph.invoke(given, CONFIG, durability="sync")["messages"][-1].text
