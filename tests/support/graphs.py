"""LangGraph agents on a scripted model."""

import asyncio
import json
import warnings
from collections.abc import Callable

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import create_react_agent, tools_condition

from tests.integrations import world as given


class Scripted(BaseChatModel):
    """`ask(user_messages, results)` gives each `Turn`."""

    ask: Callable

    @property
    def _llm_type(self):
        return given.PROVIDER

    def _get_ls_params(self, **_):
        return {"ls_provider": given.PROVIDER, "ls_model_name": given.MODEL, "ls_model_type": "chat"}

    def bind_tools(self, tools, **_):
        return self

    def _turn(self, messages):
        said = [each.text for each in messages if isinstance(each, HumanMessage)]
        return self.ask(
            said, {each.tool_call_id: each.text for each in messages if isinstance(each, ToolMessage)}
        )

    def _generate(self, messages, stop=None, run_manager=None, **_):
        turn = self._turn(messages)
        calls = [{"id": each["id"], "name": each["name"], "args": each["arguments"]} for each in turn.calls]
        message = AIMessage(turn.text or "", tool_calls=calls, **_ending(turn))
        return ChatResult(generations=[ChatGeneration(message=message)])

    async def _astream(self, messages, stop=None, run_manager=None, **_):
        turn = self._turn(messages)
        for word in turn.words:
            yield ChatGenerationChunk(message=AIMessageChunk(word))
            if turn.stalls:
                await asyncio.Event().wait()
        calls = [
            {"id": each["id"], "name": each["name"], "args": json.dumps(each["arguments"]), "index": index}
            for index, each in enumerate(turn.calls)
        ]
        yield ChatGenerationChunk(message=AIMessageChunk("", tool_call_chunks=calls, **_ending(turn)))


def _ending(turn):
    tokens = {"input_tokens": given.INPUT_TOKENS, "output_tokens": given.OUTPUT_TOKENS}
    return {
        "usage_metadata": tokens | {"total_tokens": sum(tokens.values())},
        "response_metadata": {"id": turn.request_id, "finish_reason": "tool_calls" if turn.calls else "stop"},
    }


def classic_agent(model, tool_node, before_tools=None, state=MessagesState):
    """One node runs all the calls of a response."""
    builder = StateGraph(state)
    builder.add_node("agent", lambda state: {"messages": [model.invoke(state["messages"])]})
    builder.add_node("tools", tool_node)
    if before_tools:
        builder.add_node("review", before_tools).add_edge("review", "tools")
    routes = {"tools": "review" if before_tools else "tools", "__end__": "__end__"}
    builder.add_conditional_edges("agent", tools_condition, routes)
    return builder.add_edge(START, "agent").add_edge("tools", "agent").compile()


def prebuilt_agent(model, tool_node):
    """Each call is sent to the node by itself, with the whole state."""
    with warnings.catch_warnings(action="ignore"):
        return create_react_agent(model, tool_node, prompt=given.SYSTEM)


def calls_by_interrupt(result):
    """The ids of the calls that each asks about. LangChain's review of a whole reply gives only names."""

    def calls_of(question):
        if "tool_call_id" in question:
            return [question["tool_call_id"]]
        reply = next(each for each in reversed(result["messages"]) if isinstance(each, AIMessage))
        names = {action["name"] for action in question["action_requests"]}
        return [call["id"] for call in reply.tool_calls if call["name"] in names]

    return {each.id: calls_of(each.value) for each in result["__interrupt__"]}


def answers_to_reviews(decisions, shown):
    """From LangChain's decision on each call, by its id, and `calls_by_interrupt`."""
    given = {key: [decisions[call] for call in calls if call in decisions] for key, calls in shown.items()}
    return {key: {"decisions": each} for key, each in given.items() if each}
