"""Gemini's generateContent contents, in the spelling of its REST API."""

from typing import Any

from pydantic.alias_generators import to_camel

from firstcause.projections.providers.calls import CallIds, arguments_object
from firstcause.projections.providers.history import Call, Message, Rendering, Reply
from firstcause.projections.providers.parts import (
    EMPTY_MESSAGE,
    OPENING_MESSAGE,
    Part,
    Text,
    base64_of,
    parts_of,
    parts_of_result,
    split_result,
    text_of,
)
from firstcause.projections.providers.raw import Block, own_blocks, spoken, with_calls

# Gemini refuses a step whose first call has no signature, and documents this for calls that it did not make.
PLACEHOLDER_SIGNATURE = "skip_thought_signature_validator"
_MAX_ID_LENGTH = 256
_USERS_OWN_KEYS = ("args", "response", "partMetadata")


class Contents(Rendering):
    def __init__(self, imported_from: str | None = None) -> None:
        super().__init__(imported_from)
        self._ids = CallIds(_MAX_ID_LENGTH)
        self._system: list[str] = []

    def add(self, turn: Message | Reply) -> None:
        if isinstance(turn, Reply):
            _add_step(self.items, turn, self._ids)
        elif turn.role == "user":
            _add(self.items, "user", _parts(parts_of(turn.content)) or [{"text": EMPTY_MESSAGE}])
        elif (text := text_of(turn.content)).strip():
            self._system.append(text)

    def fields(self, items: list[Block]) -> dict[str, Any]:
        system = {"systemInstruction": {"parts": [{"text": text} for text in self._system]}}
        return (system if self._system else {}) | {"contents": items}


def _add(contents: list[Block], role: str, parts: list[Block]) -> None:
    if not parts:
        return
    if not contents and role == "model":
        contents.append({"role": "user", "parts": [{"text": OPENING_MESSAGE}]})
    # A turn of results has one part for each call, and nothing else.
    if contents and contents[-1]["role"] == role and "functionResponse" not in contents[-1]["parts"][0]:
        contents[-1]["parts"] += parts
    else:
        contents.append({"role": role, "parts": parts})


def _parts(parts: list[Part]) -> list[Block]:
    return [_part(part) for part in parts if not isinstance(part, Text) or part.text.strip()]


def _part(part: Part) -> Block:
    if isinstance(part, Text):
        return {"text": part.text}
    if part.format == "gemini":
        return _as_json(part.original)
    if part.data:
        return {"inlineData": {"mimeType": part.media_type, "data": part.data}}
    if part.url and not part.media_type.endswith("*"):
        return {"fileData": {"mimeType": part.media_type, "fileUri": part.url}}
    return {"text": part.note}


def _as_json(part: Block) -> Block:
    """A part as the Python SDK dumps it, with snake_case, None and bytes, in the form that is sent."""
    sent = {}
    for key, value in part.items():
        name = to_camel(key) if "_" in key else key
        if isinstance(value, dict) and name not in _USERS_OWN_KEYS:
            value = base64_of(value) if "$bytes" in value else _as_json(value)
        if value is not None:
            sent[name] = value
    return sent


def _call_id_in(part: Block) -> str | None:
    made = part.get("functionCall")
    return str(made.get("id") or "") if isinstance(made, dict) else None


def _add_step(contents: list[Block], reply: Reply, ids: CallIds) -> None:
    own = [part for part in map(_as_json, own_blocks(reply, "gemini")) if part and part != {"text": ""}]
    if (
        not any(part.get("text") and not part.get("thought") for part in own)
        and (text := spoken(reply)).strip()
    ):
        own.insert(sum(bool(part.get("thought")) for part in own), {"text": text})

    parts: list[Block] = []
    results: list[Block] = []
    attached: list[Part] = []
    for part, call in with_calls(own, reply.calls, _call_id_in):
        if call is not None:
            part = part or {
                "functionCall": {"id": call.id, "name": call.name, "args": arguments_object(call)}
            }
            made = part["functionCall"]
            named = {"name": made.get("name", call.name)}
            if "id" in made:
                made["id"] = named["id"] = ids.take(call.id)
            signature = part.get("thoughtSignature") or base64_of(call.signature)
            if signature or not results:
                part["thoughtSignature"] = signature or PLACEHOLDER_SIGNATURE
            results.append({"functionResponse": {**named, "response": _response(call, attached)}})
        assert part is not None
        parts.append(part)
    _add(contents, "model", parts)
    _add(contents, "user", results)
    _add(contents, "user", _parts(attached))


def _response(call: Call, attached: list[Part]) -> Block:
    result = call.answer.content
    if parts_of_result(result):
        result, attachments = split_result(result)
        if attachments:
            attached += [Text(f"Attached to the result of {call.name}:"), *attachments]
    return {"error" if call.answer.is_error else "output": result}
