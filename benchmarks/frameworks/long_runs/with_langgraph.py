from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph import prebuilt
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from benchmarks.frameworks.long_runs import ANSWER, REQUEST, RUN_ID, Script, look_up
from firstcause.integrations.langgraph import ToolNode, record

CONFIG = {"configurable": {"thread_id": RUN_ID}, "recursion_limit": 10_000}


def model_for(respond):
    class Model(BaseChatModel):
        @property
        def _llm_type(self):
            return "scripted"

        def bind_tools(self, tools, **_):
            return self

        def _generate(self, messages, stop=None, run_manager=None, **_):
            return ChatResult(generations=[ChatGeneration(message=respond())])

    return Model()


def graph_for(script: Script, respond, saver=None):
    model, builder = model_for(respond), StateGraph(MessagesState)
    builder.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    builder.add_node("tools", (ToolNode if script.store else prebuilt.ToolNode)([look_up]))
    builder.add_edge(START, "model").add_conditional_edges("model", prebuilt.tools_condition)
    builder.add_edge("tools", "model")
    return record(builder.compile(), **script.recording) if script.store else builder.compile(saver)


def next_reply(script: Script):
    if call := script.next_call():
        return AIMessage("", tool_calls=[{"id": call[0], "name": "look_up", "args": call[1]}])
    return AIMessage(ANSWER)


def run(script: Script):
    graph_for(script, lambda: next_reply(script)).invoke({"messages": [REQUEST]}, CONFIG)


def chat(script: Script):
    """Each step is a turn. A chat needs a checkpointer, so alone it has LangGraph's own, in memory."""

    def respond():
        script.next_call()
        return AIMessage(look_up(f"A-{script.step}"))

    graph = graph_for(script, respond, InMemorySaver())
    for turn in range(script.steps):
        graph.invoke({"messages": [f"Where is order A-{turn}?"]}, CONFIG)
