"""An agent on no framework that refunds an order once, however often it is run or killed.

python examples/refund_plain.py RUN_ID
"""

import shop

import firstcause
from firstcause import Reply, Tool

TOOLS = [
    Tool(shop.lookup_order, effect="read"),
    Tool(shop.refund, effect="write", needs_approval=True, receipt=shop.RECEIPT),
]


def scripted_model(messages, **_):
    """Stands in for `client.chat.completions.create`."""
    results = [message["content"] for message in messages if message["role"] == "tool"]
    if not results:
        call = {"id": "call_lookup", "name": "lookup_order", "arguments": {"order_id": shop.ORDER_ID}}
    elif len(results) == 1:
        arguments = {"order_id": shop.ORDER_ID, "amount_cents": shop.AMOUNT_CENTS}
        call = {"id": "call_refund", "name": "refund", "arguments": arguments}
    else:
        return Reply(shop.answer_to(results[-1]), finish_reason="stop")
    return Reply(tool_calls=[call], finish_reason="tool_calls")


def refund_order(store: firstcause.Store, run_id: str) -> str:
    with store.start_or_resume(
        run_id, agent="refunds", tools=TOOLS, system=shop.SYSTEM, message=shop.REQUEST, **shop.HOLD
    ) as run:
        answer = run.loop(scripted_model, provider="scripted", model="refund-script")
        return f"run {run_id} {'was already' if run.was_complete else 'is'} completed: {answer}"


if __name__ == "__main__":
    shop.main(refund_order)
