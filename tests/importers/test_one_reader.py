"""A provider's call is the same call by every way in."""

import json

import pytest

from firstcause.api.importers.files import import_files
from firstcause.recorder.replies import reply_of
from tests.support.traces import Tracing, send

ARGUMENTS = {"order_id": "A-1"}
CALL = {"id": "c1", "name": "refund", "arguments": ARGUMENTS}
CHAT = {"role": "assistant", "tool_calls": [{"id": "c1", "custom": {"name": "refund", "input": ARGUMENTS}}]}
ITEM = {"type": "function_call", "call_id": "c1", "name": "refund", "arguments": ARGUMENTS}
BLOCKS = {
    "role": "assistant",
    "content": [{"type": "tool_use", "id": "c1", "name": "refund", "input": ARGUMENTS}],
}
PARTS = {"role": "model", "parts": [{"functionCall": {"id": "c1", "name": "refund", "args": ARGUMENTS}}]}


def calls_in(store, run_id):
    [event] = store.events(run_id, type="model.responded")
    return event.data["tool_calls"]


@pytest.mark.parametrize(
    "response",
    [
        {"choices": [{"message": CHAT}]},
        {"output": [ITEM]},
        {"type": "message", **BLOCKS},
        {"candidates": [{"content": PARTS}]},
    ],
)
def test_in_a_response(response):
    assert reply_of(response).tool_calls == [CALL]


@pytest.mark.parametrize("message", [CHAT, ITEM, BLOCKS])
def test_in_a_history(sqlite_store, tmp_path, message):
    path = tmp_path / "history.json"
    path.write_text(json.dumps([{"role": "user", "content": "Refund it."}, message]))
    [run] = import_files(sqlite_store, [path])
    assert calls_in(sqlite_store, run.run_id) == [CALL]


@pytest.mark.parametrize("message", [CHAT, {"role": "assistant", "parts": [ITEM]}, BLOCKS, PARTS])
def test_in_a_trace(sqlite_store, message):
    tracing = Tracing()
    with tracing.span(
        "chat", {"gen_ai.operation.name": "chat", "gen_ai.output.messages": json.dumps([message])}
    ):
        pass
    send(sqlite_store, tracing.spans)
    assert calls_in(sqlite_store, tracing.run_id) == [CALL]
