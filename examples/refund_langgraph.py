"""A LangGraph agent that refunds an order once, however often it is run or killed.

python examples/refund_langgraph.py RUN_ID
"""

import langsmith
import shop
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition
from langgraph.types import interrupt

import firstcause
from firstcause import Tool
from firstcause.integrations.langgraph import ToolNode, record

langsmith.configure(enabled=False)

EFFECTS = [
    Tool(name="lookup_order", effect="read"),
    Tool(name="refund", effect="write", receipt=shop.RECEIPT),
]


class ScriptedModel(BaseChatModel):
    """Stands in for a provider's chat model."""

    model: str = "refund-script"

    @property
    def _llm_type(self):
        return "scripted"

    def _generate(self, messages, stop=None, run_manager=None, **_):
        results = [message.text for message in messages if message.type == "tool"]
        arguments = {"order_id": shop.ORDER_ID}
        if not results:
            text, calls = "", [{"id": "call_lookup", "name": "lookup_order", "args": arguments}]
        elif len(results) == 1:
            arguments["amount_cents"] = shop.AMOUNT_CENTS
            text, calls = "", [{"id": "call_refund", "name": "refund", "args": arguments}]
        else:
            text, calls = shop.answer_to(results[-1]), []
        ending = {"finish_reason": "tool_calls" if calls else "stop"}
        message = AIMessage(text, tool_calls=calls, response_metadata=ending)
        return ChatResult(generations=[ChatGeneration(message=message)])


def ask_model(state: MessagesState):
    return {"messages": [ScriptedModel().invoke([SystemMessage(shop.SYSTEM), *state["messages"]])]}


def refund(order_id: str, amount_cents: int):
    """Pays an amount back to the customer."""
    if not interrupt(f"Refund {amount_cents} cents of order {order_id}?"):
        return "The refund was declined."
    return shop.refund(order_id, amount_cents, firstcause.current_call().operation_id)


builder = StateGraph(MessagesState)
builder.add_node("model", ask_model).add_node("tools", ToolNode([shop.lookup_order, refund]))
builder.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")


def refund_order(store: firstcause.Store, run_id: str) -> str:
    new_events = []
    graph = record(
        builder.compile(name="refunds"), store, tools=EFFECTS, on_event=new_events.append, **shop.HOLD
    )
    config = {"configurable": {"thread_id": run_id}}
    # A message whose id the run already has is the same request, and not the next turn.
    result = graph.invoke({"messages": [HumanMessage(shop.REQUEST, id="request")]}, config)
    if "__interrupt__" in result:
        raise graph.paused(config)
    return f"run {run_id} {'is' if new_events else 'was already'} completed: {result['messages'][-1].text}"


if __name__ == "__main__":
    shop.main(refund_order)
