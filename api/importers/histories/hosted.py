"""The calls that a provider ran itself, such as a web search. They and their results are in its reply."""

from collections.abc import Iterator
from typing import Any

from firstcause.api.importers.failures import reports_failure
from firstcause.projections.providers.sent import SentCall, SentResult

_ARGUMENTS = ("arguments", "input", "args", "action", "code", "queries")
_RESULTS = ("error", "output", "outputs", "results", "result", "tools")


def hosted_in(reply: Any) -> Iterator[SentCall | SentResult]:
    """`reply` is a message or a list of blocks, in any provider's form or in LangChain's."""
    blocks = reply.get("content") or reply.get("parts") if isinstance(reply, dict) else reply
    for block in blocks if isinstance(blocks, list) else ():
        if isinstance(block, dict) and block.get("type") != "text":
            yield from _typed(block, block["type"]) if isinstance(block.get("type"), str) else _keyed(block)


def _typed(block: dict[str, Any], kind: str) -> Iterator[SentCall | SentResult]:
    if kind.endswith("_tool_use") or kind == "server_tool_call":
        yield SentCall(block.get("id"), block.get("name"), _first(block, _ARGUMENTS))
    elif kind.endswith("_tool_result"):
        content = block.get("content", block.get("output"))
        has_failed = reports_failure(block) or _is_failed_content(content)
        yield SentResult(block.get("tool_use_id") or block.get("tool_call_id"), content, has_failed)
    elif kind.endswith("_output") and "call_id" in block:
        yield SentResult(block["call_id"], _first(block, _RESULTS), reports_failure(block))
    elif kind.endswith("_call") and not block.get("call_id") and "function" not in kind:
        if kind in ("tool_call", "invalid_tool_call", "custom_tool_call"):
            return  # the client answers these
        # One item of the Responses API is both the call and its result.
        name = block.get("name") or kind.removesuffix("_call")
        yield SentCall(block.get("id"), name, _first(block, _ARGUMENTS))
        if block.get("status") in (None, "completed", "failed") and "call_id" not in block:
            yield SentResult(block.get("id"), _first(block, _RESULTS), reports_failure(block))


def _keyed(block: dict[str, Any]) -> Iterator[SentCall | SentResult]:
    match block:
        case {"executableCode": dict(code)} | {"executable_code": dict(code)}:
            yield SentCall(code.get("id"), "code_execution", code)
        case {"codeExecutionResult": dict(result)} | {"code_execution_result": dict(result)}:
            has_failed = result.get("outcome") in ("OUTCOME_FAILED", "OUTCOME_DEADLINE_EXCEEDED")
            yield SentResult(result.get("id"), result.get("output"), has_failed)
        case {"toolCall": dict(call)} | {"tool_call": dict(call)}:
            yield SentCall(call.get("id"), _first(call, ("toolType", "tool_type")), call.get("args"))
        case {"toolResponse": dict(result)} | {"tool_response": dict(result)}:
            yield SentResult(result.get("id"), result.get("response"))
        case {"toolUse": {"type": "server_tool_use"} as call}:
            yield SentCall(call.get("toolUseId"), call.get("name"), call.get("input"))
        case {"toolResult": dict(result)}:
            yield SentResult(result.get("toolUseId"), result.get("content"), reports_failure(result))


def _is_failed_content(content: Any) -> bool:
    """Anthropic's own tools have no flag."""
    return isinstance(content, dict) and (
        str(content.get("type")).endswith("_error") or bool(content.get("return_code"))
    )


def _first(block: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((block[key] for key in keys if block.get(key) is not None), None)
