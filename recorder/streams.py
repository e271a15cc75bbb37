"""Gathers the chunks of a stream into the response that the provider would have sent whole."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from firstcause.recorder.finishes import reason_in_choice, worst_of
from firstcause.recorder.replies import ProviderError, Reply, as_dict, reply_of, response_of

# Every other text field of a chat delta is a piece to add to those before it.
_SENT_WHOLE = ("id", "role", "type", "name", "format")


class _Pieces(list[str]):
    """Joined once at the end, since adding to a string each time is quadratic."""


def _joined(value: Any) -> Any:
    if isinstance(value, _Pieces):
        return "".join(value)
    if isinstance(value, dict):
        return {name: _joined(item) for name, item in value.items()}
    return [_joined(item) for item in value] if isinstance(value, list) else value


def _merge(into: dict[str, Any], delta: Mapping[str, Any]) -> None:
    for name, value in delta.items():
        known = into.get(name)
        if isinstance(value, str) and name not in _SENT_WHOLE:
            if not isinstance(known, _Pieces):
                known = into[name] = _Pieces([known] if isinstance(known, str) else [])
            known.append(value)
        elif isinstance(value, dict):
            into[name] = known if isinstance(known, dict) else {}
            _merge(into[name], value)
        elif isinstance(value, list) and isinstance(known, list):
            known.extend(value)
        elif value or known is None:
            into[name] = list(value) if isinstance(value, list) else value


class Gathered:
    """Takes the chunks of chat completions, Responses or Anthropic messages, or plain text and a `Reply`."""

    def __init__(self) -> None:
        self.request_id: str | None = None
        self._said: list[str] = []
        self._whole: Any = None
        self._body: dict[str, Any] = {}
        self._message: dict[str, Any] | None = None
        self._parts: dict[Any, dict[str, Any]] = {}
        self._last_part: Any = None
        self._items: list[Any] = []
        self._finish: str | None = None
        self._ended = False

    def opened(self, stream: Any) -> None:
        with suppress(AttributeError):
            headers = response_of(stream).headers
            self.request_id = headers.get("x-request-id") or headers.get("request-id")

    def add(self, chunk: Any) -> str:
        """Returns the text that the chunk adds to the answer."""
        if getattr(chunk, "type", None) == "chunk":  # the SDK's helper wraps each with a growing snapshot
            chunk = chunk.chunk
        elif not _is_raw(getattr(chunk, "type", None)):
            return ""
        text = self._add(as_dict(chunk))
        self._said.append(text)
        return text

    def _add(self, chunk: Any) -> str:
        match chunk:
            case str():
                self._ended = True
                return chunk
            case Reply():
                self._whole = chunk
            case {"type": "error"} | {"error": {}}:
                raise ProviderError(chunk.get("error") or chunk)
            case {"choices": choices}:
                return self._add_chat(chunk, choices or [])
            case {"type": "response.output_text.delta", "delta": str(text)}:
                return text
            case {"type": "response.output_item.done", "item": item}:
                self._items.append(item)
            case {"type": "response.completed" | "response.incomplete" | "response.failed" as kind}:
                whole = chunk["response"]
                self._whole = whole | {
                    "status": worst_of(whole.get("status"), kind.removeprefix("response.")),
                    "output": whole.get("output") or self._items,  # some servers do not repeat them
                }
            case {"type": "message_start", "message": message}:
                self._body = dict(message)
            case {"type": "content_block_start", "index": index, "content_block": block}:
                self._parts[index] = dict(block)
            case {
                "type": "content_block_delta",
                "index": index,
                "delta": {"type": "compaction_delta"} as whole,
            }:
                self._parts[index] |= whole | {"type": "compaction"}
            case {"type": "content_block_delta", "index": index, "delta": delta}:
                piece = {name: value for name, value in delta.items() if name != "type"}
                _merge(
                    self._parts[index], {"citations": [piece["citation"]]} if "citation" in piece else piece
                )
                return str(piece.get("text") or "")
            case {"type": "message_delta", "delta": delta}:
                counted = {name: n for name, n in (chunk.get("usage") or {}).items() if n is not None}
                self._body |= {**delta, "usage": (self._body.get("usage") or {}) | counted}
                self._ended = bool(delta.get("stop_reason"))
        return ""

    def _add_chat(self, chunk: Mapping[str, Any], choices: list[Any]) -> str:
        self._body |= {name: chunk[name] for name in ("id", "model", "usage") if chunk.get(name)}
        self._message = self._message or {"role": "assistant"}
        choice: dict[str, Any] = next((each for each in choices if not each.get("index")), {})
        delta = dict(choice.get("delta") or {})
        for call in delta.pop("tool_calls", None) or ():
            known = self._parts.get(self._last_part, {})
            # Some compatible servers give no index, or the same one to every call.
            index = call.get("index")
            if call.get("id") and (call["id"] != known.get("id") or index != self._last_part[0]):
                self._last_part = (index, call["id"])
            elif self._last_part is None or index != self._last_part[0]:
                self._last_part = next(
                    (key for key in reversed(self._parts) if key[0] == index), (index, None)
                )
            piece = {name: value for name, value in call.items() if name != "index"}
            _merge(self._parts.setdefault(self._last_part, {}), piece)
        _merge(self._message, delta)
        # A last chunk that only brings the usage may say `stop`, whatever came before.
        self._finish = worst_of(self._finish, reason_in_choice(choice))
        if choice.get("error"):
            self._body["error"] = choice["error"]
        self._ended = self._finish is not None or "error" in self._body
        return str(delta.get("content") or "")

    @property
    def is_complete(self) -> bool:
        """A stream that merely stops has not said all that it had to say."""
        return self._ended or self._whole is not None

    @property
    def text(self) -> str:
        return "".join(self._said)

    def reply(self) -> Reply:
        parts = [_joined(part) for part in self._parts.values()]
        if self._whole is not None:
            reply = reply_of(self._whole)
        elif self._message is not None:
            message = _joined(self._message) | ({"tool_calls": parts} if parts else {})
            reply = reply_of(self._body | {"choices": [{"message": message, "finish_reason": self._finish}]})
        elif self._body:
            reply = reply_of(
                self._body | {"type": "message", "content": [_with_input(part) for part in parts]}
            )
        else:
            reply = Reply()
        reply.content = reply.content or self.text or None
        reply.request_id = self.request_id or reply.request_id
        return reply


def _is_raw(kind: Any) -> bool:
    """The SDKs' helpers add events of their own, which repeat all that came before."""
    return kind is None or kind == "error" or kind.startswith(("response.", "message_", "content_block_"))


def _with_input(block: dict[str, Any]) -> dict[str, Any]:
    """Input that does not parse stays text, which no schema accepts."""
    if text := block.pop("partial_json", None):
        try:
            block["input"] = json.loads(text)
        except (ValueError, RecursionError):
            block["input"] = text
    return block
