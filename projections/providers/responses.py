"""OpenAI's Responses API."""

from collections.abc import Collection, Iterable, Mapping
from types import MappingProxyType
from typing import Any

from firstcause.projections.providers import finishes
from firstcause.projections.providers.calls import (
    CallIds,
    arguments_text,
    in_order_sent,
    plain_name,
    with_accepted_name,
)
from firstcause.projections.providers.history import Call, Message, Reply
from firstcause.projections.providers.parts import (
    PDF,
    Part,
    Text,
    as_text,
    parts_of,
    parts_of_result,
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
    with_usual_fields,
)
from firstcause.projections.providers.raw import Block, with_calls, without_helper_fields
from firstcause.projections.providers.sent import (
    Fit,
    HistoryWriter,
    SentCall,
    SentHistory,
    SentResult,
    add_plain_message,
    in_message,
    is_flagged,
    require_object,
)

_FORMAT = "openai-responses"
_MAX_ID_LENGTH = 64
_ANSWERED_BY_TEXT = ("function_call", "custom_tool_call")
_HISTORY_TYPES = (*_ANSWERED_BY_TEXT, "function_call_output", "custom_tool_call_output", "reasoning")
_PART_TYPES = ("input_text", "output_text", "input_image", "input_file")
_MORE_TOOLS = "additional_tools"
_OUTPUT_TYPES = ("message", "reasoning", "program", "program_output", "tool_search_output", _MORE_TOOLS)
_OUTPUT_ENDINGS = ("_call", "_call_output", "_list_tools", "_approval_request")


def _call_id_in(item: Block) -> str | None:
    """The id of a call that the client answers. The provider's own tools have no `call_id`."""
    kind = item.get("type")
    if kind in _ANSWERED_BY_TEXT or (
        isinstance(kind, str) and kind.endswith("_call") and item.get("call_id")
    ):
        return str(item.get("call_id") or "")
    return None


class InputItems(Rendering):
    def __init__(self, outputs: Outputs, as_sent: bool, dialect: str | None) -> None:
        super().__init__(outputs, as_sent, dialect)
        self._ids = CallIds(_MAX_ID_LENGTH)

    def add(self, turn: Message | Reply) -> None:
        if isinstance(turn, Reply):
            self.items += _step(turn, self._ids, self.outputs, self.as_sent and isinstance(turn.raw, list))
        elif self.as_sent and turn.raw is not None:
            self.items.append(turn.raw)
        else:
            self.items.append({"role": turn.role, "content": _content(turn)})

    def fields(self, items: list[Block]) -> dict[str, Any]:
        return {"input": items}


def _content(message: Message) -> str | list[Block]:
    if isinstance(message.content, list):
        return [_part(part) for part in parts_of(message.content)] or ""
    return text_of(message.content)


def _part(part: Part) -> Block:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if part.format == _FORMAT:
        return part.original
    if part.is_image and part.address:
        return {"type": "input_image", "image_url": part.address, "detail": "auto"}
    if part.media_type == PDF and part.data:
        return {"type": "input_file", "filename": part.name or "document.pdf", "file_data": part.address}
    if part.media_type == PDF and part.url:
        return {"type": "input_file", "file_url": part.url}
    return {"type": "input_text", "text": part.note}


def _step(reply: Reply, ids: CallIds, outputs: Outputs, as_sent: bool) -> list[Block]:
    own = reply.raw if as_sent else outputs.own_blocks(reply, _FORMAT)
    items: list[Block] = []
    results: dict[Call, Block] = {}
    answered: list[tuple[Call, str]] = []
    unsaid = "" if as_sent or any("role" in item for item in own) else outputs.spoken(reply)
    # A hosted tool's call comes with its output, and both go back as they are.
    hosted = _answered_in(own)
    paired = with_calls(own, reply.calls, lambda it: None if it.get("call_id") in hosted else _call_id_in(it))
    for item, call in paired:
        if call is None:
            assert item is not None
            items.append(item)
            continue
        if unsaid:
            items.append({"role": "assistant", "content": unsaid})
            unsaid = ""
        sent = call.answer.raw if as_sent else None
        if item is None or not (sent or item["type"] in _ANSWERED_BY_TEXT):
            item = {"type": "function_call", "name": plain_name(call), "arguments": arguments_text(call)}
        elif not as_sent:
            item = with_accepted_name(item, call)
        call_id = (as_sent and item.get("call_id")) or ids.take(call.id)
        items.append(item if item.get("call_id") == call_id else {**item, "call_id": call_id})
        results[call] = sent or {
            "type": f"{item['type']}_output",
            "call_id": call_id,
            "output": _output(call),
            # A hosted program that made the call waits for an output that names it.
            **({"caller": item["caller"]} if item.get("caller") else {}),
        }
        answered.append((call, call_id))
    if not as_sent:
        # The API refuses reasoning without the item that followed it, as in a reply that was cut off.
        while items and items[-1].get("type") == "reasoning":
            items.pop()
    if unsaid:
        items.append({"role": "assistant", "content": unsaid})
    return items + [results[call] for call, _ in (in_order_sent(answered) if as_sent else answered)]


def _answered_in(items: Iterable[Mapping[str, Any]]) -> list[Any]:
    """The ids of the calls whose output is among these items. An imported id may be of any type."""
    return [
        item["call_id"]
        for item in items
        if item.get("call_id") is not None and str(item.get("type")).endswith("_output")
    ]


def _output(call: Call) -> str | list[Block]:
    parts = parts_of_result(call.answer.content)
    return [_part(part) for part in parts] if parts else as_text(call.answer.content)


def reason_in_response(body: Mapping[str, Any]) -> Any:
    return finishes.worst_of((body.get("incomplete_details") or {}).get("reason"), body.get("status"))


class Events(Stream):
    def __init__(self) -> None:
        self._items: list[Block] = []
        self._whole: Block | None = None

    def add(self, chunk: Mapping[str, Any]) -> str:
        match chunk:
            case {"type": "response.output_text.delta", "delta": str(text)}:
                return text
            case {"type": "response.output_item.done", "item": item}:
                self._items.append(item)
            case {"type": "response.completed" | "response.incomplete" | "response.failed" as kind}:
                whole = chunk["response"]
                self._whole = whole | {
                    "status": finishes.worst_of(whole.get("status"), kind.removeprefix("response.")),
                    "output": whole.get("output") or self._items,  # some servers do not repeat them
                }
                self.is_complete = True
        return ""

    def response(self) -> Block | None:
        return self._whole


class Responses(Provider):
    format = _FORMAT
    sdk_modules = MappingProxyType({"openai.resources.responses": "openai", "litellm.responses": None})
    history_field = "input"
    system_field = "instructions"
    rendering = InputItems
    chunk_types = ("response.",)
    stream = Events

    def tool_schemas(self, tools: list[Block]) -> list[Block]:
        # Strict mode takes only schemas in which every field is required.
        return [{"type": "function", **tool, "strict": False} for tool in tools]

    def read_reply(self, response: Mapping[str, Any]) -> ReplyFields | None:
        if not isinstance(response.get("output"), list):
            return None
        items, said, made = [without_helper_fields(item) for item in response["output"]], [], []
        for item in items:
            if item.get("type") == "message":
                item["content"] = [without_helper_fields(part) for part in item.get("content") or ()]
                said += [part.get("text") or part.get("refusal") or "" for part in item["content"]]
            elif item.get("type") in _ANSWERED_BY_TEXT:  # no tool can answer another: see `failure_in`
                made.append(self.call_in(item))
        finish = reason_in_response(response)
        if response.get("end_turn") is False and finishes.is_complete(finish) and not made:
            finish = finishes.PAUSED
        reply: ReplyFields = {
            "content": "".join(said) or None,
            "tool_calls": logged_calls(made),
            "finish_reason": finish,
            "raw": items,
        }
        return with_usual_fields(reply, response)

    usage_names = frozenset({"input_tokens", "output_tokens", "input_tokens_details"})

    def count_usage(self, usage: Mapping[str, Any]) -> Tokens:
        return Tokens(
            tokens(usage, "input_tokens"),
            tokens(usage, "output_tokens"),
            tokens(usage, "input_tokens_details", "cached_tokens"),
            tokens(usage, "input_tokens_details", "cache_write_tokens"),
            reasoning=tokens(usage, "output_tokens_details", "reasoning_tokens"),
        )

    def output_in(self, holder: Block) -> Any:
        return holder["output"] if isinstance(holder.get("output"), list) else None

    def wrote(self, block: Block) -> bool:
        kind = block.get("type")
        if not isinstance(kind, str):
            return block.get("role") == "assistant"
        # Anthropic has a compaction too, which has no id.
        return (
            kind in _OUTPUT_TYPES
            or kind.endswith(_OUTPUT_ENDINGS)
            or (kind == "compaction" and "id" in block)
        )

    def failure_in(self, output: Any, call_ids: Collection[Any]) -> dict[str, Any] | None:
        """An item that is unfinished, or that waits for an answer which nobody will give."""
        if not isinstance(output, list):
            return None
        items = [item for item in output if isinstance(item, Mapping)]
        # The provider's own tools have no `call_id`, or their output follows in the same reply.
        answered = _answered_in(items)
        for item in items:
            kind, status, call_id = str(item.get("type")), item.get("status"), item.get("call_id")
            if kind in (*_ANSWERED_BY_TEXT, "message"):
                if status == "incomplete" or (kind != "message" and status not in (None, "completed")):
                    return {"finish_reason": "incomplete", "message": f"The reply's {kind} is {status}."}
            elif kind.endswith("_approval_request") or (
                kind.endswith("_call")
                and call_id
                and call_id not in answered
                and call_id not in call_ids
                and item.get("execution") != "server"
            ):
                return finishes.unsupported(kind)
        return None

    def call_in(self, block: Block) -> SentCall | None:
        if _call_id_in(block) is None:
            return None
        kind = block["type"]
        name = block.get("name") if kind in _ANSWERED_BY_TEXT else kind.removesuffix("_call")
        for key in ("arguments", "input", "action", "operation"):
            if key in block:
                return SentCall(block.get("call_id"), name, block[key])
        return SentCall(block.get("call_id"), name, None)

    def result_in(self, block: Block) -> SentResult | None:
        if "role" in block or not str(block.get("type")).endswith("_call_output"):
            return None
        flagged = is_flagged(block) or block.get("status") == "failed"
        return SentResult(block.get("call_id") or block.get("id"), block.get("output"), flagged)

    def is_message(self, item: Block) -> bool:
        """Its items that have a role look like chat messages."""
        return item.get("type") in _HISTORY_TYPES and "parts" not in item and "messages" not in item

    def fit(self, history: SentHistory) -> Fit:
        has_items = any(
            ("role" not in item and "type" in item) or item.get("type") == _MORE_TOOLS
            for item in history.objects
        )
        if has_items or any(part.get("type") in _PART_TYPES for part in history.parts):
            return Fit.CERTAIN
        return Fit.HINTED if history.key == self.history_field else Fit.NONE

    def read_history(self, messages: list[Any], writer: HistoryWriter) -> None:
        # The items that the model wrote in a row are one reply.
        reply: list[Block] = []
        for number, item in enumerate(messages, 1):
            with in_message(number):
                by_model = _is_by_model(require_object(item, "it"))
                if by_model:
                    reply.append(item)
                if reply and (not by_model or number == len(messages)):
                    writer.add_reply(reply, list(filter(None, map(self.call_in, reply))))
                    reply = []
                if result := self.result_in(item):
                    writer.add_result(result, item)
                elif item.get("type") == _MORE_TOOLS and not by_model:
                    writer.add_message("system", "", item)  # it declares tools, and says nothing
                elif not by_model:
                    add_plain_message(item, writer, "assistant")


def _is_by_model(item: Block) -> bool:
    if "role" in item:
        return bool(item["role"] == "assistant")
    kind = item.get("type")
    return isinstance(kind, str) and not kind.endswith("_call_output")
