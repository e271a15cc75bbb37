"""A shop's refund agent."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from firstcause.api.store import Store
from firstcause.recorder.replies import Reply
from firstcause.recorder.run import Run
from firstcause.recorder.tools import Receipt, Tool
from firstcause.recorder.worker.worker import Worker

ORDER_ID, CENTS = "A-1042", 4999
# Short, so that nobody waits long for a dead worker's lease.
LEASE_S = 1.0


class ShopError(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Shop:
    """Its ledger does not deduplicate: a refund that is sent twice is there twice."""

    def __init__(self, ledger: Path, agent: str, after_paying: Callable[[], None] = lambda: None) -> None:
        self.ledger = ledger
        self.agent = agent
        self.after_paying = after_paying

    def get_order(self, order_id: str) -> dict[str, Any]:
        if not order_id:
            raise ShopError("bad_argument", "order_id is empty")
        return {"order_id": order_id, "status": "delivered"}

    def get_payment(self, order_id: str) -> dict[str, Any]:
        if order_id != ORDER_ID:
            raise ShopError("denied", "this payment belongs to another customer")
        return {"order_id": order_id, "cents": CENTS}

    def refund(self, order_id: str, cents: int, operation_id: str) -> dict[str, Any]:
        paid = {"operation_id": operation_id, "order_id": order_id, "cents": cents}
        with self.ledger.open("a", encoding="utf-8") as ledger:
            print(json.dumps(paid), file=ledger)
        self.after_paying()
        return paid

    def refunds(self) -> list[dict[str, Any]]:
        lines = self.ledger.read_text(encoding="utf-8").splitlines() if self.ledger.exists() else []
        return [json.loads(line) for line in lines]

    def find_refund(self, operation_id: str) -> dict[str, Any] | None:
        return next((paid for paid in self.refunds() if paid["operation_id"] == operation_id), None)

    @property
    def tools(self) -> list[Tool]:
        return [
            Tool(self.get_order, effect="read", on_error="return-to-model"),
            Tool(self.get_payment, effect="read"),
            Tool(self.refund, needs_approval=True, receipt=Receipt(self.find_refund, settle_s=1)),
        ]

    def work(self, store: Store, name: str) -> None:
        """Takes each of the shop's runs as far as it can go."""
        worker = Worker(store, name=name, lease_s=LEASE_S)
        worker.add(self.agent, answer, tools=self.tools)
        worker.run(until_idle=True)


def request_for(order_id: str) -> str:
    return f"My order{order_id and ' '}{order_id} arrived broken. Please refund it."


def answer(run: Run) -> Any:
    return run.loop(_scripted_reply, provider="scripted")


def _scripted_reply(messages: list[dict[str, Any]], **_: Any) -> Reply:
    """A model that keeps to its plan, whatever its tools answer."""
    order_id = ORDER_ID if ORDER_ID in messages[0]["content"] else ""
    plan: list[tuple[str, dict[str, Any]]] = [
        ("get_order", {}),
        ("get_payment", {}),
        ("refund", {"cents": CENTS}),
    ]
    done = sum(message["role"] == "tool" for message in messages)
    if done == len(plan):
        return Reply(f"Order {order_id} is refunded.")
    name, more = plan[done]
    return Reply(
        tool_calls=[{"id": f"call_{done + 1}", "name": name, "arguments": {"order_id": order_id, **more}}]
    )
