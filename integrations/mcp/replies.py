"""What a server's reply means, and what the proxy answers in a server's place."""

from dataclasses import dataclass
from typing import Any, TypeGuard

from jsonschema import Draft202012Validator
from mcp.types import (
    HEADER_MISMATCH,
    INVALID_REQUEST,
    PARSE_ERROR,
    UNSUPPORTED_PROTOCOL_VERSION,
    URL_ELICITATION_REQUIRED,
)
from referencing import Registry

from firstcause.adapter import ProxyReceipt, codec, error_in, mask
from firstcause.integrations.mcp.calls import GuardedTool
from firstcause.integrations.mcp.json_values import Json, is_among, object_in, value_at

OPERATION_ID = "firstcause/operation_id"
RUN_ID = "firstcause/run_id"
NOT_FORWARDED = "firstcause/not_forwarded"

# With these, the protocol itself tells the client to send the call again.
_BEFORE_THE_TOOL = (HEADER_MISMATCH, UNSUPPORTED_PROTOCOL_VERSION, URL_ELICITATION_REQUIRED)
# No access, or no such session or endpoint.
_STATUSES_BEFORE_THE_TOOL = (401, 404)
# The SDK also reports an answer that it could not read with these.
_MAYBE_UNREADABLE = (PARSE_ERROR, INVALID_REQUEST)


@dataclass(frozen=True)
class Reply:
    """To one request. It has either a result or an error."""

    result: Json | None = None
    error: Json | None = None
    http_status: int | None = None
    was_sent: bool = True

    @property
    def signal(self) -> Json | None:
        """Its failure, as the log takes one."""
        if self.error is None:
            failure = error_in(self.result)
            return failure.signal if failure else None
        code, status = self.error["code"], self.http_status or 0
        signal = {"jsonrpc_code": code, "message": self.error["message"], "body": self.error.get("data")}
        if status >= 400:
            signal["http_status"] = status
        if not self.was_sent or code in _BEFORE_THE_TOOL or status in _STATUSES_BEFORE_THE_TOOL:
            signal["not_applied"] = True
        elif code in _MAYBE_UNREADABLE and status < 400:
            del signal["jsonrpc_code"]
        return {name: value for name, value in signal.items() if value is not None}


def error_reply(code: int, message: str, *, was_sent: bool = True) -> Reply:
    return Reply(error={"code": code, "message": message}, was_sent=was_sent)


def is_question(result: Any) -> TypeGuard[Json]:
    return isinstance(result, dict) and result.get("resultType") == "input_required"


def is_tool_result(result: Any) -> bool:
    return isinstance(result, dict) and isinstance(result.get("content"), list)


def with_note(result: Json, note: str, tool: GuardedTool) -> Json:
    """Where a result has structured content, some clients show the model nothing else. So it goes in both."""
    if not is_tool_result(result):
        return result
    noted, structured = dict(result), result.get("structuredContent")
    if isinstance(structured, dict) and _fits(
        marked := {"firstcause": note} | structured, tool.output_schema
    ):
        noted["structuredContent"] = marked
    elif noted.pop("structuredContent", None) is not None and tool.output_schema and not noted.get("isError"):
        note += " The result is flagged as an error only because the tool's schema has no room for this note."
        noted["isError"] = True
        noted["content"] = result["content"] or [{"type": "text", "text": as_text(structured)}]
    return noted | {"content": [{"type": "text", "text": f"firstcause: {note}"}, *noted["content"]]}


def _fits(value: Json, schema: Json) -> bool:
    try:
        return Draft202012Validator(schema, registry=Registry()).is_valid(value)  # which fetches nothing
    except Exception:  # the schema is the server's, and may be anything
        return False


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else codec.dumps(value).decode()


def approved_arguments_note(arguments: Json) -> str:
    return f"The call was made with the arguments that were approved: {as_text(mask(arguments))}"


def outcome_in(reply: Reply, receipt: ProxyReceipt) -> str | None:
    """What a receipt tool says. Any answer that the policy does not name proves nothing."""
    if reply.signal or not is_tool_result(reply.result):
        return None
    for value in _readings(reply.result or {}):
        answer = value_at(value, receipt.field) if receipt.field else value
        if is_among(answer, receipt.applied):
            return "applied"
        if is_among(answer, receipt.not_applied):
            return "not_applied"
    return None


def _readings(result: Json) -> list[Any]:
    structured = result.get("structuredContent")
    if structured is not None:
        # Where the value must be an object, servers wrap any other in this way.
        is_wrapped = object_in(result, "structuredContent").keys() == {"result"}
        return [structured, structured["result"]] if is_wrapped else [structured]
    texts = [part.get("text") for part in result["content"] if isinstance(part, dict)]
    if len(texts) != 1 or not isinstance(texts[0], str):
        return []
    try:
        return [texts[0], codec.parse(texts[0])]
    except ValueError:
        return texts


@dataclass(frozen=True)
class Answer:
    """What the proxy tells a client in the server's place."""

    why: str | None
    """A word for programs, such as `repeat` or `waiting`. None if the call was forwarded after all."""
    text: str
    run_id: str | None = None
    """The run that explains it."""
    result: Json | None = None
    """One that the tool gave earlier."""
    is_error: bool = True

    def reply(self, tool: GuardedTool, *, is_modern: bool) -> Reply:
        result = with_note(self.result or {"content": [], "isError": self.is_error}, self.text, tool)
        marks = {name: mark for name, mark in ((NOT_FORWARDED, self.why), (RUN_ID, self.run_id)) if mark}
        result["_meta"] = object_in(result, "_meta") | marks
        result.pop("resultType", None)
        return Reply(result | {"resultType": "complete"} if is_modern else result)
