"""A loopback server that answers as the providers' APIs do, from a script."""

import json
import select
import struct
import threading
import zlib
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

THOUGHT = {"type": "thinking", "thinking": "Let me see.", "signature": "c2lnbmVk"}
GATEWAYS_PAGE = "<!DOCTYPE html>\n<html><title>Back soon</title><body>node-7</body></html>"
REASONING = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "c2VhbGVk"}
SIGNED_BYTES = "-_-_c2ln"
CONVERSE_REASONING = [
    {"reasoningContent": {"reasoningText": {"text": THOUGHT["thinking"], "signature": THOUGHT["signature"]}}},
    {"reasoningContent": {"redactedContent": "+/+/c2ln"}},
]


@dataclass
class Turn:
    text: str = ""
    arguments: str | None = None
    """With these, the model calls its tool."""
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
    usage: dict | None = None
    """In place of the usual one of a whole response."""
    error: dict | None = None
    """In place of the usual one. Bedrock's has its name under `__type`."""
    deltas: list | None = None
    """What a chat stream sends, in place of the text and the call."""
    tool: str = "pay"
    page_as: str | None = None
    """With this content type, a gateway's page is sent in place of the response."""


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
        made = {"id": "c1", "type": "function", "function": {"name": turn.tool, "arguments": turn.arguments}}
        message["tool_calls"] = [made]
        rest = [chunk(tool_calls=[made | {"index": 0, "function": {"name": turn.tool, "arguments": ""}}])]
        rest += [
            chunk(tool_calls=[{"index": 0, "function": {"arguments": p}}]) for p in halves(turn.arguments)
        ]
    if turn.deltas:
        rest = [chunk(**delta) for delta in turn.deltas]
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
        "name": turn.tool,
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
        use = {"type": "tool_use", "id": "c1", "name": turn.tool, "input": {}}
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


def contents(turn):
    finish = turn.finish or ("MAX_TOKENS" if turn.cut_off else "STOP")
    usage = {
        "promptTokenCount": 11,
        "candidatesTokenCount": 3,
        "thoughtsTokenCount": 4,
        "totalTokenCount": 18,
    }
    thought = {"text": THOUGHT["thinking"], "thought": True}
    made = []
    if turn.arguments:
        call = {"name": turn.tool, "args": json.loads(turn.arguments)}
        made = [{"functionCall": call, "thoughtSignature": SIGNED_BYTES}]

    def response(*parts, **more):
        candidate = {"content": {"role": "model", "parts": parts}, **more}
        return {
            "candidates": [candidate],
            "usageMetadata": usage,
            "modelVersion": "m-2026",
            "responseId": "g1",
        }

    return (
        response(thought, {"text": turn.text}, *made, finishReason=finish),
        [response(thought), *(response({"text": piece}) for piece in halves(turn.text))],
        [response(*made or [{"text": ""}], finishReason=finish)],
    )


def converse(turn):
    stop = turn.finish or ("max_tokens" if turn.cut_off else "tool_use" if turn.arguments else "end_turn")
    usage = {"inputTokens": 6, "cacheReadInputTokens": 5, "outputTokens": 7, "totalTokens": 18}
    counted = {"usage": usage, "metrics": {"latencyMs": 1}}
    content = [*CONVERSE_REASONING, {"text": turn.text}]

    def block(index, *deltas):
        events = [{"contentBlockDelta": {"contentBlockIndex": index, "delta": delta}} for delta in deltas]
        return [*events, {"contentBlockStop": {"contentBlockIndex": index}}]

    pieces = [
        *({"text": piece} for piece in halves(THOUGHT["thinking"])),
        {"signature": THOUGHT["signature"]},
    ]
    first = [{"messageStart": {"role": "assistant"}}]
    first += block(0, *({"reasoningContent": piece} for piece in pieces))
    first += block(1, CONVERSE_REASONING[1])
    first += block(2, *({"text": piece} for piece in halves(turn.text)))
    rest = []
    if turn.arguments:
        use = {"toolUseId": "tooluse_1", "name": turn.tool}
        content.append({"toolUse": use | {"input": json.loads(turn.arguments)}})
        rest = [{"contentBlockStart": {"contentBlockIndex": 3, "start": {"toolUse": use}}}]
        rest += block(3, *({"toolUse": {"input": piece}} for piece in halves(turn.arguments)))
    whole = {"output": {"message": {"role": "assistant", "content": content}}, "stopReason": stop} | counted
    return whole, first, [*rest, {"messageStop": {"stopReason": stop}}, {"metadata": counted}]


def _aws_frame(chunk):
    """One message of AWS's binary event stream."""
    if "__type" in chunk:
        name, body = chunk["__type"], {"message": chunk["message"]}
        headers = {":message-type": "exception", ":exception-type": name[0].lower() + name[1:]}
    else:
        [(name, body)] = chunk.items()
        headers = {":message-type": "event", ":event-type": name}
    head = b"".join(
        bytes([len(key)]) + key.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for key, value in headers.items()
    )
    payload = json.dumps(body).encode()
    frame = struct.pack(">II", 16 + len(head) + len(payload), len(head))
    frame += struct.pack(">I", zlib.crc32(frame)) + head + payload
    return frame + struct.pack(">I", zlib.crc32(frame))


def _http_chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


_APIS = {"completions": chat, "responses": responses, "messages": messages}
_APIS |= {"generateContent": contents, "streamGenerateContent": contents}
_APIS |= {"converse": converse, "converse-stream": converse}
_ERRORS = {
    contents: {"error": {"code": 503, "status": "UNAVAILABLE", "message": "The model is overloaded."}},
    converse: {
        "__type": "ServiceUnavailableException",
        "message": "Bedrock is unable to process your request.",
    },
}
_OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
_ID_HEADERS = {messages: "request-id", converse: "x-amzn-requestid"}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        turn = self.server.answer(request) if self.server.answer else self.server.turns.pop(0)
        if turn.page_as:
            self._send_a_page(turn.page_as)
            return
        method = self.path.partition("?")[0].replace(":", "/").rpartition("/")[2]
        api = _APIS[method]
        whole, first, rest = api(turn)
        if turn.usage:
            whole["usageMetadata" if api is contents else "usage"] = turn.usage
        error = turn.error or _ERRORS.get(api, _OVERLOADED)
        streams = (request.get("stream") or "stream" in method) and turn.status == 200
        self.send_response(turn.status)
        self.send_header(_ID_HEADERS.get(api, "x-request-id"), f"req_{len(self.server.requests)}")
        self.send_header("content-type", "text/event-stream" if streams else "application/json")
        self.send_header("connection", "close")
        if streams and api is converse:  # or botocore would wait for a full buffer
            self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        if not streams:
            self.wfile.write(json.dumps(whole if turn.status == 200 else error).encode())
            return
        for chunk in first + {None: rest, "error": [error]}.get(turn.then, []):
            name = f"event: {chunk['type']}\n" if api in (responses, messages) else ""
            event = f"{name}data: {json.dumps(chunk)}\n\n".encode()
            self.wfile.write(_http_chunk(_aws_frame(chunk)) if api is converse else event)
        if turn.then == "hang":
            if select.select([self.connection], [], [], 120)[0]:
                self.server.hung_up.set()
        elif api is converse:
            self.wfile.write(_http_chunk(b""))

    def _send_a_page(self, content_type):
        self.send_response(200)
        self.send_header("content-type", content_type)
        self.send_header("connection", "close")
        self.end_headers()
        self.wfile.write(GATEWAYS_PAGE.encode())

    def log_message(self, *_):
        pass


@contextmanager
def provider(answer=None):
    """Has `url`, `turns` to fill, the `requests` that came, and `hung_up` for a client that left a stream.

    `answer(request)` gives each turn in place of `turns`.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.answer = answer
        server.turns, server.requests, server.hung_up = [], [], threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
