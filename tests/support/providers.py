"""A loopback server that answers as OpenAI's and Anthropic's APIs do, from a script."""

import json
import select
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

THOUGHT = {"type": "thinking", "thinking": "Let me see.", "signature": "c2lnbmVk"}
REASONING = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "c2VhbGVk"}


@dataclass
class Turn:
    text: str = ""
    arguments: str | None = None
    """With these, the model calls `pay`."""
    cut_off: bool = False
    status: int = 200
    then: str | None = None
    """What a stream does after its text: "hang", "end" or "error"."""
    finish: str | None = None
    """In place of the usual reason. For Responses it is a status, or why the response is incomplete."""
    fields: dict = field(default_factory=dict)
    """More fields of the choice, or of the Responses response."""
    items: list = field(default_factory=list)
    """More output items, or content blocks."""


def halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]] if text else []


def chat(turn):
    """The whole response, the chunks up to the end of its text, and the rest."""
    finish = turn.finish or ("length" if turn.cut_off else "tool_calls" if turn.arguments else "stop")
    head = {"id": "chatcmpl-1", "created": 1, "model": "m-2026", "object": "chat.completion.chunk"}
    usage = {"prompt_tokens": 11, "completion_tokens": 7, "total_tokens": 18}
    message = {"role": "assistant", "content": turn.text or None}

    def chunk(finish_reason=None, **delta):
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return head | {"choices": [choice | (turn.fields if finish_reason else {})]}

    rest = []
    if turn.arguments:
        made = {"id": "c1", "type": "function", "function": {"name": "pay", "arguments": turn.arguments}}
        message["tool_calls"] = [made]
        rest = [chunk(tool_calls=[made | {"index": 0, "function": {"name": "pay", "arguments": ""}}])]
        rest += [
            chunk(tool_calls=[{"index": 0, "function": {"arguments": p}}]) for p in halves(turn.arguments)
        ]
    choices = [{"index": 0, "message": message, "finish_reason": finish} | turn.fields]
    return (
        head | {"object": "chat.completion", "choices": choices, "usage": usage},
        [chunk(role="assistant"), *(chunk(content=piece) for piece in halves(turn.text))],
        [*rest, chunk(finish), head | {"choices": [], "usage": usage}],
    )


def responses(turn):
    part = {"type": "output_text", "text": turn.text, "annotations": []}
    message = {
        "type": "message",
        "id": "msg_1",
        "role": "assistant",
        "status": "completed",
        "content": [part],
    }
    made = {
        "type": "function_call",
        "id": "fc_1",
        "call_id": "c1",
        "name": "pay",
        "arguments": turn.arguments,
    }
    finish = turn.finish or ("max_output_tokens" if turn.cut_off else "completed")
    is_status = finish in ("completed", "failed", "cancelled", "queued", "in_progress")
    whole = {
        "id": "resp_1",
        "created_at": 1,
        "object": "response",
        "model": "m-2026",
        "error": None,
        "status": finish if is_status else "incomplete",
        "incomplete_details": None if is_status else {"reason": finish},
        "output": [REASONING, message, *([made] if turn.arguments else []), *turn.items],
        "usage": {"input_tokens": 11, "output_tokens": 7, "total_tokens": 18},
    } | turn.fields
    place = {"item_id": "msg_1", "output_index": 1, "content_index": 0, "sequence_number": 1, "logprobs": []}
    first = [
        {"type": "response.created", "response": whole | {"status": "in_progress", "output": []}},
        {"type": "response.output_item.added", "output_index": 0, "item": REASONING},
        {"type": "response.output_item.added", "output_index": 1, "item": message | {"content": []}},
        {"type": "response.content_part.added", **place, "part": part | {"text": ""}},
        *({"type": "response.output_text.delta", **place, "delta": piece} for piece in halves(turn.text)),
    ]
    rest = [
        {"type": f"response.output_item.{stage}", "output_index": index, "item": item, "sequence_number": 5}
        for index, item in enumerate(whole["output"][2:], 2)
        for stage in ("added", "done")
    ]
    rest += [{"type": f"response.{whole['status']}", "response": whole, "sequence_number": 9}]
    return whole, first, rest


def messages(turn):
    stop = turn.finish or ("max_tokens" if turn.cut_off else "tool_use" if turn.arguments else "end_turn")
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m-2026"}
    content = [THOUGHT, {"type": "text", "text": turn.text}]

    def block(index, start, *deltas):
        return [
            {"type": "content_block_start", "index": index, "content_block": start},
            *({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas),
            {"type": "content_block_stop", "index": index},
        ]

    opening = {"content": [], "stop_reason": None, "usage": {"input_tokens": 11, "output_tokens": 1}}
    first = [{"type": "message_start", "message": head | opening}]
    first += block(
        0,
        {"type": "thinking", "thinking": "", "signature": ""},
        *({"type": "thinking_delta", "thinking": piece} for piece in halves(THOUGHT["thinking"])),
        {"type": "signature_delta", "signature": THOUGHT["signature"]},
    )
    first += block(
        1, {"type": "text", "text": ""}, *({"type": "text_delta", "text": p} for p in halves(turn.text))
    )
    rest = []
    if turn.arguments:
        use = {"type": "tool_use", "id": "c1", "name": "pay", "input": {}}
        content.append(use | {"input": json.loads(turn.arguments)})
        rest = block(
            2, use, *({"type": "input_json_delta", "partial_json": p} for p in halves(turn.arguments))
        )
    if turn.items and not turn.text:
        content, first = [], first[:1]
    for item in turn.items:
        if item["type"] == "compaction":
            rest += block(len(content), item | {"content": None}, item | {"type": "compaction_delta"})
        else:
            rest += block(len(content), item)
        content.append(item)
    rest += [{"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 7}}]
    whole = head | {
        "content": content,
        "stop_reason": stop,
        "usage": {"input_tokens": 11, "output_tokens": 7},
    }
    return whole, first, [*rest, {"type": "message_stop"}]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        turn = self.server.turns.pop(0)
        api = {"completions": chat, "responses": responses, "messages": messages}[
            self.path.partition("?")[0].rpartition("/")[2]
        ]
        whole, first, rest = api(turn)
        error = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
        streams = request.get("stream") and turn.status == 200
        self.send_response(turn.status)
        self.send_header(
            "request-id" if api is messages else "x-request-id", f"req_{len(self.server.requests)}"
        )
        self.send_header("content-type", "text/event-stream" if streams else "application/json")
        self.send_header("connection", "close")
        self.end_headers()
        if not streams:
            self.wfile.write(json.dumps(whole if turn.status == 200 else error).encode())
            return
        for chunk in first + {None: rest, "error": [error]}.get(turn.then, []):
            name = "" if api is chat else f"event: {chunk['type']}\n"
            self.wfile.write(f"{name}data: {json.dumps(chunk)}\n\n".encode())
        if turn.then == "hang" and select.select([self.connection], [], [], 120)[0]:
            self.server.hung_up.set()

    def log_message(self, *_):
        pass


@contextmanager
def provider():
    """Has `url`, `turns` to fill, the `requests` that came, and `hung_up` for a client that left a stream."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.turns, server.requests, server.hung_up = [], [], threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
