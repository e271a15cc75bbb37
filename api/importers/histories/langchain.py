"""LangChain's messages, as `model_dump`, `messages_to_dict` and `dumpd` give them."""

from typing import Any

from firstcause.api.importers.histories.framework import MessageByMessage, Saved, attachment, objects_in
from firstcause.projections.providers import call_in
from firstcause.projections.providers.sent import BrokenHistory, SentCall, SentResult

_TYPES = ("human", "ai", "system", "tool", "function", "chat", "generic", "remove")
_ROLES = {"human": "user", "ai": "assistant"}


def fields_of(item: Saved) -> Saved | None:
    """A message's fields in the first of the three forms, or None if it is in none."""
    match item:
        case {"lc": 1, "id": [*_, str(kind)], "kwargs": dict(fields)} if "Message" in kind:
            pass
        case {"type": str(kind), "data": {"content": _} as fields}:
            pass
        case {"type": str(kind), "content": _} if "role" not in item or kind.lower().startswith("chat"):
            fields = item
        case _:
            return None
    plain = kind.removesuffix("Chunk").removesuffix("Message").lower()
    return {**fields, "type": plain, "is_chunk": kind.endswith("Chunk")} if plain in _TYPES else None


class LangChain(MessageByMessage):
    format = "langchain"

    _last_chunk_id: Any = None
    _answered: set[str]

    @classmethod
    def is_message(cls, item: Saved) -> bool:
        return fields_of(item) is not None

    def read(self, messages: list[Any]) -> None:
        every = (fields_of(each) or each for each in messages if isinstance(each, dict))
        self._answered = {str(fields["tool_call_id"]) for fields in every if fields.get("tool_call_id")}
        super().read(messages)

    def read_message(self, message: Saved) -> None:
        # LangChain also takes chat messages, and a graph's input often has them.
        fields = fields_of(message) or {**message, "type": "chat"}
        kind, content = fields["type"], fields.get("content")
        role = str(fields.get("role")) if kind in ("chat", "generic") else kind
        role = _ROLES.get(role, role)
        self._check_is_whole(fields)
        self.conversation.note_time(fields)
        if role == "assistant":
            self._reply(fields, message)
        elif role in ("tool", "function"):
            self._result(fields, message)
        elif role == "remove":
            self.conversation.add_note("x.message_removed", {"id": fields.get("id")})
        elif role in ("user", "system", "developer"):
            self.conversation.add_message(role, _content(content), self.raw(message))
        else:
            raise BrokenHistory("it is none of LangChain's human, ai, system and tool messages")

    def _check_is_whole(self, fields: Saved) -> None:
        chunk_id = fields.get("id") if fields.get("is_chunk") else None
        if chunk_id and chunk_id == self._last_chunk_id:
            raise BrokenHistory("it is a piece of a stream: add the chunks up before saving them")
        self._last_chunk_id = chunk_id

    def _reply(self, fields: Saved, message: Saved) -> None:
        self.conversation.note_agent(fields.get("name"))
        invalid = objects_in(fields, "invalid_tool_calls")
        calls = [_call(each) for each in (*objects_in(fields, "tool_calls"), *invalid)] or _other_calls(
            fields
        )
        self.conversation.add_step(_text(fields.get("content")), calls, self.raw(message), saved=fields)
        for call in invalid:
            if str(call.get("id")) not in self._answered:
                said = str(call.get("error") or "The call's arguments could not be parsed.")
                refusal = {"code": "bad_argument", "phase": "arguments", "message": said}
                result = SentResult(call.get("id"), None)
                self.conversation.add_result(result, None, name=_call(call).name, refusal=refusal)

    def _result(self, fields: Saved, message: Saved) -> None:
        has_failed = fields.get("status") == "error"
        result = SentResult(fields.get("tool_call_id"), _content(fields.get("content")), has_failed)
        match fields.get("artifact"):
            case {"messages": [dict(first), *_] as inner} | ([dict(first), *_] as inner) if self.is_message(
                first
            ):
                self.conversation.add_sub_agent(result.call_id, list(inner))
        self.conversation.add_result(result, self.raw(message), name=fields.get("name"))


def _call(call: Saved) -> SentCall:
    return call_in(call) or SentCall(call.get("id"), call.get("name") or "unnamed", call.get("args"))


def _other_calls(fields: Saved) -> list[SentCall]:
    """Before there was `tool_calls`, and in a chunk, the calls are only in the provider's words."""
    match fields.get("additional_kwargs"):
        case {"tool_calls": [_, *_]}:
            return [_call(each) for each in objects_in(fields["additional_kwargs"], "tool_calls")]
        case {"function_call": dict(function)}:
            return [_call({"function": function})]
    if chunks := objects_in(fields, "tool_call_chunks"):
        return [_call(chunk) for chunk in chunks]
    content = fields.get("content")
    blocks = [block for block in content if isinstance(block, dict)] if isinstance(content, list) else []
    return [_call(block) for block in blocks if block.get("type") == "tool_call" or call_in(block)]


def _text(content: Any) -> str:
    match content:
        case str(text) | {"type": "text" | "output_text", "text": str(text)} | {"refusal": str(text)}:
            return text
        case list():
            return "".join(map(_text, content))
    return ""


def _content(content: Any) -> Any:
    return [_block(block) for block in content] if isinstance(content, list) else content


def _block(block: Any) -> Any:
    match block:
        case {"type": "text" | "text-plain", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image" | "audio" | "video" | "file" as kind} if "source" not in block:
            media_type = block.get("mime_type") or block.get("mimeType") or kind
            data = block.get("base64") or block.get("data")
            return (
                attachment(media_type, data=data, url=block.get("url"), name=block.get("filename")) or block
            )
    return block
