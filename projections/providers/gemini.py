"""Gemini's generateContent. It is sent as its REST API spells it, and read in its SDK's spelling too."""

from collections import defaultdict, deque
from collections.abc import Mapping
from functools import cache
from types import MappingProxyType
from typing import Any

from pydantic.alias_generators import to_camel, to_snake

from firstcause.projections.providers import finishes
from firstcause.projections.providers.calls import PLACEHOLDER_SIGNATURE, CallIds, arguments_object
from firstcause.projections.providers.deltas import joined, merge
from firstcause.projections.providers.history import Call, Message, Reply
from firstcause.projections.providers.parts import (
    EMPTY_MESSAGE,
    OPENING_MESSAGE,
    Part,
    Text,
    as_text,
    base64_of,
    parts_of,
    parts_of_result,
    split_result,
    text_of,
)
from firstcause.projections.providers.provider import (
    Outputs,
    Provider,
    Rendering,
    ReplyFields,
    Stream,
    Tokens,
    logged_calls,
    tokens,
)
from firstcause.projections.providers.raw import Block, renamed, said_in, with_calls
from firstcause.projections.providers.sent import (
    BrokenHistory,
    Fit,
    HistoryWriter,
    SentCall,
    SentHistory,
    SentResult,
    in_message,
    require_object,
)

_MAX_ID_LENGTH = 256
_USERS_OWN_KEYS = ("args", "response", "partMetadata")
# Older SDKs gave results a role of their own, and a content with no role is the user's.
_ROLES = ("user", "model", "system", "function", "tool", None)
_NO_REASON = "FINISH_REASON_UNSPECIFIED"
_CALL_IN_PIECES = {
    "finish_reason": "unsupported_item",
    "message": "The reply has a call's arguments in pieces. Ask without stream_function_call_arguments.",
}


@cache
def _in_both_spellings(*names: str) -> frozenset[str]:
    return frozenset((*names, *map(to_snake, names)))


_RESPONSE_KEYS = _in_both_spellings("candidates", "promptFeedback", "usageMetadata")
# What adds up to each count.
_COUNTS = {
    "input": ("promptTokenCount", "toolUsePromptTokenCount"),
    "output": ("candidatesTokenCount", "thoughtsTokenCount"),
    "cache_read": ("cachedContentTokenCount",),
    "reasoning": ("thoughtsTokenCount",),
}
# What the hosted search and URL tools found. It comes beside the parts, and is kept with them but never sent.
_FINDINGS = ("groundingMetadata", "urlContextMetadata")
_PART_KEYS = _in_both_spellings(
    "text", "functionCall", "thoughtSignature", "inlineData", "executableCode", *_FINDINGS
)


class Contents(Rendering):
    def __init__(self, outputs: Outputs, as_sent: bool, dialect: str | None) -> None:
        super().__init__(outputs, as_sent, dialect)
        self._ids = CallIds(_MAX_ID_LENGTH)
        self._system: list[str] = []

    def add(self, turn: Message | Reply) -> None:
        if isinstance(turn, Reply):
            _add_step(self.items, turn, self._ids, self.outputs, self.as_sent)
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
    return [part for part in map(_part, parts) if "text" not in part or str(part["text"]).strip()]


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


def _as_json(part: Mapping[str, Any]) -> Block:
    """An object as the Python SDK dumps it, with snake_case, None and bytes, in the form that is sent."""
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


def _add_step(contents: list[Block], reply: Reply, ids: CallIds, outputs: Outputs, as_sent: bool) -> None:
    own = [
        part
        for part in map(_as_json, outputs.own_blocks(reply, "gemini"))
        if part and part != {"text": ""} and not _findings_in(part)
    ]
    if (
        not any(part.get("text") and not part.get("thought") for part in own)
        and (text := outputs.spoken(reply)).strip()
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
            made["name"] = made.get("name") or call.name
            named = {"name": made["name"]}
            if "id" in made:
                made["id"] = named["id"] = ids.take(call.id)
            signature = part.get("thoughtSignature") or base64_of(call.signature)
            if signature or not results:
                part["thoughtSignature"] = signature or PLACEHOLDER_SIGNATURE
            match call.answer.raw:
                case {"functionResponse": dict(sent)} if as_sent:
                    result = {name: value for name, value in sent.items() if name != "id"}
                case _:
                    result = {"response": _response(call, attached)}
            results.append({"functionResponse": named | result})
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


def _first_candidate(response: Block) -> Block:
    return next((_as_json(each) for each in response.get("candidates") or () if not each.get("index")), {})


def _parts_in(candidate: Block) -> list[Block]:
    return [_as_json(part) for part in candidate.get("content", {}).get("parts", ())]


def _findings_in(holder: Block) -> Block:
    return {name: holder[name] for name in _FINDINGS if holder.get(name)}


def _reason_in(response: Block, candidate: Block) -> Any:
    """A prompt that was blocked has no candidate."""
    reason = candidate.get("finishReason") or response.get("promptFeedback", {}).get("blockReason")
    return None if reason == _NO_REASON else getattr(reason, "value", reason)


def _is_plain_text(part: Block) -> bool:
    return "text" in part and part.keys() <= {"text", "thought"}


class Chunks(Stream):
    """Each chunk is a response that has the next parts, and the usage so far."""

    def __init__(self) -> None:
        self._body: Block = {}
        self._parts: list[Block] = []
        self._findings: list[Block] = []
        self._finish: str | None = None

    def add(self, chunk: Mapping[str, Any]) -> str:
        response = _as_json(chunk)
        self._body |= {name: response[name] for name in ("responseId", "modelVersion") if name in response}
        if "usageMetadata" in response:
            self._body["usageMetadata"] = self._body.get("usageMetadata", {}) | response["usageMetadata"]
        candidate = _first_candidate(response)
        parts = _parts_in(candidate)
        for part in parts:
            self._add_part(part)
        if findings := _findings_in(candidate):
            self._findings.append(findings)
        self._finish = finishes.worst_of(self._finish, _reason_in(response, candidate))
        self.is_complete = self._finish is not None
        return "".join(map(said_in, parts))

    def _add_part(self, part: Block) -> None:
        """A signature is valid only on the part that brought it, so such a part is joined to no other."""
        last = self._parts[-1] if self._parts else {}
        if _is_plain_text(part) and _is_plain_text(last) and part.get("thought") == last.get("thought"):
            merge(last, part)
        elif part != {"text": ""}:
            self._parts.append(dict(part))

    def response(self) -> Block:
        candidate = {"content": {"parts": joined(self._parts) + self._findings}, "finishReason": self._finish}
        return self._body | {"candidates": [candidate]}


class GenerateContent(Provider):
    format = "gemini"
    sdk_modules = MappingProxyType({"google.genai.models": "google"})
    history_field = "contents"
    system_field = "systemInstruction"
    rendering = Contents
    stream = Chunks

    def tool_schemas(self, tools: list[Block]) -> list[Block]:
        return [
            {"functionDeclarations": [renamed(tool, "parameters", "parametersJsonSchema") for tool in tools]}
        ]

    def tools_in(self, params: Mapping[str, Any]) -> list[Any]:
        return super().tools_in(params) + super().tools_in(_config_in(params))

    def names_in(self, tool: Block) -> list[Any]:
        return [declared.get("name") for declared in _as_json(tool).get("functionDeclarations", ())]

    def sdk_keywords(self, method: str, request: dict[str, Any]) -> dict[str, Any]:
        """The SDK would itself run a Python function among the tools, and nothing would record that."""
        keywords = dict(request)
        config = _config_in(request) | {"automatic_function_calling": {"disable": True}}
        if prompt := keywords.pop(self.system_field, None):
            config.setdefault("system_instruction", prompt)
        if tools := keywords.pop("tools", None):
            config["tools"] = tools
        return keywords | {"config": config}

    def is_chunk(self, chunk: Mapping[str, Any]) -> bool:
        return not _RESPONSE_KEYS.isdisjoint(chunk)

    def read_reply(self, response: Mapping[str, Any]) -> ReplyFields | None:
        if not self.is_chunk(response):
            return None
        response = _as_json(response)
        candidate = _first_candidate(response)
        parts = _parts_in(candidate)
        made = [part["functionCall"] for part in parts if "functionCall" in part]
        in_pieces = any(call.get("willContinue") or call.get("partialArgs") for call in made)
        return {
            "content": "".join(map(said_in, parts)) or None,
            "tool_calls": logged_calls([self.call_in(part) for part in parts]),
            # Without a reason, the model has not stopped.
            "finish_reason": _reason_in(response, candidate) or _NO_REASON,
            "raw": [*parts, findings] if (findings := _findings_in(candidate)) else parts,
            "usage": response.get("usageMetadata"),
            "model": response.get("modelVersion"),
            "request_id": response.get("responseId"),
            "error": _CALL_IN_PIECES if in_pieces else None,
        }

    usage_names = _in_both_spellings(*(name for names in _COUNTS.values() for name in names))

    def count_usage(self, usage: Mapping[str, Any]) -> Tokens:
        def count(name: str) -> int:
            return max(tokens(usage, each) for each in _in_both_spellings(name))

        return Tokens(**{field: sum(map(count, names)) for field, names in _COUNTS.items()})

    def output_in(self, holder: Block) -> Any:
        match holder:
            case {"candidates": [{"content": output}, *_]} | {"parts": list(output)}:
                return output
        return None

    def wrote(self, block: Block) -> bool:
        return not isinstance(block.get("type"), str) and not _PART_KEYS.isdisjoint(block)

    def call_in(self, block: Block) -> SentCall | None:
        """Its signature stays on the part, in `raw`."""
        match block:
            case {"functionCall": dict(call)} | {"function_call": dict(call)}:
                return SentCall(call.get("id"), call.get("name"), call.get("args"))
        return None

    def result_in(self, block: Block) -> SentResult | None:
        match block:
            case {"functionResponse": dict(result)} | {"function_response": dict(result)}:
                response = result.get("response")
                has_failed = isinstance(response, dict) and bool(response.get("error"))
                return SentResult(
                    result.get("id"), _result_content(response, result.get("parts")), has_failed
                )
        return None

    def is_message(self, item: Block) -> bool:
        """Other formats have `parts` too, and name each one's kind."""
        parts = item.get("parts")
        if not (isinstance(parts, list) and item.get("role") in _ROLES):
            return False
        objects = [part for part in parts if isinstance(part, dict)]
        is_named = any(part.keys() & {"type", "kind", "part_kind"} for part in objects)
        return not is_named and ("role" in item or any(map(self.wrote, objects)))

    def fit(self, history: SentHistory) -> Fit:
        return Fit.CERTAIN if any(map(self.is_message, history.objects)) else Fit.NONE

    def system_in(self, holder: Block) -> Any:
        """The SDK has it in a request's `config`."""
        for each in (holder, holder.get("config")):
            match each:
                case {"systemInstruction": prompt} | {"system_instruction": prompt} if prompt:
                    return _saved_parts(prompt) if isinstance(prompt, dict) else prompt
        return None

    def read_history(self, messages: list[Any], writer: HistoryWriter) -> None:
        # Most calls have no id, and a result then answers the oldest open call of its name.
        open_ids: dict[str, deque[Any]] = defaultdict(deque)
        for number, content in enumerate(messages, 1):
            with in_message(number):
                parts = _saved_parts(require_object(content, "it"))
                if content.get("role") not in _ROLES:
                    raise BrokenHistory("its role is neither user nor model")
                calls = list(filter(None, map(self.call_in, parts)))
                results = [(result, part) for part in parts if (result := self.result_in(part))]
                rest = [part for part in parts if self.result_in(part) is None]
                if content.get("role") == "model" and (rest or not results):
                    for place, call in enumerate(calls, 1):
                        call.id = call.id or f"call_{number}_{place}"
                    if calls:
                        open_ids.clear()
                    for call in calls:
                        open_ids[str(call.name)].append(call.id)
                    writer.add_reply({"role": "model", "parts": rest}, calls)
                elif calls:
                    raise BrokenHistory("it has a functionCall, and is not the model's")
                for result, part in results:
                    name = str(part["functionResponse"].get("name"))
                    writer.add_result(_paired(result, name, open_ids[name]), part)
                if content.get("role") != "model" and (rest or not results):
                    writer.add_message("system" if content.get("role") == "system" else "user", rest, None)


def _config_in(params: Mapping[str, Any]) -> Block:
    """The SDK takes it as an object of its own, or as a dict in either spelling."""
    given = dict(params.get("config") or {})
    return {to_snake(name): value for name, value in given.items() if value is not None}


def _saved_parts(content: Block) -> list[Block]:
    parts = content.get("parts") or []
    return [
        {"text": part} if isinstance(part, str) else _as_json(require_object(part, "a part"))
        for part in (parts if isinstance(parts, list) else [parts])
    ]


def _paired(result: SentResult, name: str, open_ids: deque[Any]) -> SentResult:
    if result.call_id in open_ids:
        open_ids.remove(result.call_id)
    elif not result.call_id:
        return result._replace(call_id=open_ids.popleft() if open_ids else name)
    return result


def _result_content(response: Any, attachments: Any) -> Any:
    """A response must be an object, so the SDKs wrap what the tool returned."""
    match response:
        case {"output": value} | {"result": value} | {"error": value} if len(response) == 1:
            response = value
    if attachments and isinstance(attachments, list):
        return [{"type": "text", "text": as_text(response)}, *attachments]
    return response
