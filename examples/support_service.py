"""A chat service with approvals that survives `kill -9`. The store holds all of its state.

    uvicorn support_service:app

    curl localhost:8000/chats/chat-1 --json '{"id": "m1", "text": "Please refund order A-1042."}'
    firstcause decide chat-1 refund-1 approve
    curl localhost:8000/chats/chat-1

People decide with `firstcause decide` or `firstcause ui`. Put your own sign-in in front of these routes.
"""

from contextlib import asynccontextmanager, suppress
from typing import Any

import shop
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel

import firstcause
from firstcause import Reply, Tool

TOOLS = [Tool(shop.refund, effect="write", needs_approval=True, receipt=shop.RECEIPT)]
PATIENCE_S = 20

store = firstcause.AsyncStore(firstcause.open())
worker = firstcause.Worker(store, lease_s=shop.LEASE_S)


async def scripted_model(messages, **_):
    """Stands in for `client.chat.completions.create`."""
    last = messages[-1]
    if last["role"] == "tool":
        return Reply(shop.answer_to(last["content"]))
    if "refund" not in last["content"].lower():
        return Reply("I can refund an order for you.")
    number = 1 + sum(message["role"] == "tool" for message in messages)
    arguments = {"order_id": shop.ORDER_ID, "amount_cents": shop.AMOUNT_CENTS}
    return Reply(tool_calls=[{"id": f"refund-{number}", "name": "refund", "arguments": arguments}])


@worker.agent("support", tools=TOOLS, system=shop.SYSTEM)
async def support(run):
    return await run.loop(scripted_model, provider="scripted")


@asynccontextmanager
async def lifespan(app):
    async with store, worker:
        yield


app = FastAPI(lifespan=lifespan)


class Message(BaseModel):
    id: str
    """Chosen by the client, so that it can send the message again after a lost reply."""
    text: str


class Answer(BaseModel):
    status: str
    answer: Any = None


@app.post("/chats/{chat_id}")
async def say(chat_id: str, message: Message) -> Answer:
    await store.send(chat_id, message.text, agent="support", message_id=message.id)
    return await answer(chat_id)


@app.get("/chats/{chat_id}")
async def answer(chat_id: str) -> Answer:
    with suppress(TimeoutError):
        state = await store.wait(chat_id, timeout=PATIENCE_S)
        return Answer(status="waiting" if state.needs_person else state.status, answer=state.output)
    return Answer(status="running")


@app.exception_handler(firstcause.Refused)
async def refused(request: Request, refusal: firstcause.Refused) -> JSONResponse:
    return JSONResponse({"detail": refusal.detail}, 404 if refusal.code == "not_found" else 409)
