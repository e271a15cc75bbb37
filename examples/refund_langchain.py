"""A LangChain agent that refunds an order once, however often it is run or killed.

python examples/refund_langchain.py RUN_ID
"""

import langsmith
import shop
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult

import firstcause
from firstcause import Tool
from firstcause.integrations.langchain import create_agent, record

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

    def bind_tools(self, tools, **_):
        return self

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


def refund(order_id: str, amount_cents: int):
    """Pays an amount back to the customer."""
    return shop.refund(order_id, amount_cents, firstcause.current_call().operation_id)


refunds = create_agent(
    ScriptedModel(),
    [shop.lookup_order, refund],
    system_prompt=shop.SYSTEM,
    middleware=[HumanInTheLoopMiddleware({"refund": True})],
    name="refunds",
)


def refund_order(store: firstcause.Store, run_id: str) -> str:
    new_events = []
    agent = record(refunds, store, tools=EFFECTS, on_event=new_events.append, **shop.HOLD)
    config = {"configurable": {"thread_id": run_id}}
    # A message whose id the run already has is the same request, and not the next turn.
    result = agent.invoke({"messages": [HumanMessage(shop.REQUEST, id="request")]}, config)
    if "__interrupt__" in result:
        raise agent.paused(config)
    return f"run {run_id} {'is' if new_events else 'was already'} completed: {result['messages'][-1].text}"


if __name__ == "__main__":
    shop.main(refund_order)
