"""What a span's attributes mean under the GenAI conventions, old and new, OpenInference and Vercel's."""

from contextlib import suppress
from typing import Any, Literal

from firstcause.api.importers.otlp.messages import Call
from firstcause.api.importers.otlp.payloads import reply_in
from firstcause.api.importers.otlp.spans import Span
from firstcause.api.importers.otlp.usage import usage_of
from firstcause.api.importers.otlp.values import (
    as_name,
    as_object,
    as_objects,
    as_text,
    decoded,
    indexed,
)
from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused
from firstcause.projections.drafts import present
from firstcause.projections.secrets.redaction import redact

Role = Literal["model", "tool", "agent", "step", "plain"]

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("chat", "text_completion", "generate_content", "completion", "llm"), "model"),
    **dict.fromkeys(("execute_tool", "tool"), "tool"),
    **dict.fromkeys(("invoke_agent", "invoke_workflow", "agent", "workflow"), "agent"),
    **dict.fromkeys(("ai.generatetext", "ai.streamtext", "ai.generateobject", "ai.streamobject"), "agent"),
    **dict.fromkeys(("ai.generatetext.dogenerate", "ai.generateobject.dogenerate"), "model"),
    **dict.fromkeys(("ai.streamtext.dostream", "ai.streamobject.dostream"), "model"),
    "ai.toolcall": "tool",
}
_KINDS = (
    "ai.operationId",
    "gen_ai.operation.name",
    "openinference.span.kind",
    "llm.request.type",
    "traceloop.span.kind",
)
_PARAMETERS = (
    "temperature",
    "top_p",
    "top_k",
    "max_tokens",
    "seed",
    "stop_sequences",
    "frequency_penalty",
    "presence_penalty",
)
_SAID_ELSEWHERE = (
    "gen_ai.input.",
    "gen_ai.output.messages",
    "gen_ai.prompt",
    "gen_ai.completion",
    "gen_ai.request.",
    "gen_ai.response.",
    "gen_ai.system",
    "gen_ai.tool.",
    "gen_ai.usage.",
    "ai.prompt",
    "ai.request.headers.",
    "ai.response.",
    "ai.toolCall.",
    "ai.usage.",
    "llm.",
    "input.",
    "output.",
    "tool.",
    "logfire.",
    "exception.",
    "error.",
    "otel.status",
    "gcp.vertex.agent.llm_",
    "gcp.vertex.agent.tool_",
)
_MAX_KEPT_LENGTH = 200


def role_of(span: Span) -> Role:
    """`step` is any other GenAI work, such as a chain or a retrieval. `plain` is not GenAI at all."""
    tool = span.first("gen_ai.tool.name")
    if tool == "(merged tools)":  # Google ADK's summary of parallel calls, which have spans of their own
        return "step"
    if kinds := [str(kind).lower() for key in _KINDS if (kind := span.first(key))]:
        return next((_ROLES[kind] for kind in kinds if kind in _ROLES), "step")
    if tool:
        return "tool"
    if span.first("gen_ai.request.model", "gen_ai.response.model", "gen_ai.prompt", "gen_ai.prompt.0.role"):
        return "model"
    # The attribute that names the kind may be among those that were dropped.
    if span.dropped_attributes and any(key.startswith("llm.") for key in span.attributes):
        return "model"
    return "agent" if span.name == "agent run" and span.first("agent_name") else "plain"


def agent_of(span: Span) -> str | None:
    named = as_name(span.first("gen_ai.agent.name", "agent.name", "agent_name", "ai.telemetry.functionId"))
    return named or (as_name(span.name) if role_of(span) == "agent" else None)


def conversation_of(span: Span) -> str | None:
    return as_name(span.first("gen_ai.conversation.id", "session.id"))


def request_of(span: Span) -> dict[str, Any]:
    """The data of `model.requested`."""
    invocation = as_object(span.first("llm.invocation_parameters"))
    params = {k: v for k, v in invocation.items() if k not in ("model", "messages", "tools", "functions")}
    params |= present(**{name: span.first(f"gen_ai.request.{name}") for name in _PARAMETERS})
    provider = span.first("gen_ai.provider.name", "gen_ai.system", "llm.provider", "llm.system")
    if api := as_name(span.first("ai.model.provider")):  # such as "openai.responses"
        provider = api.partition(".")[0]
    model = (
        span.first("gen_ai.request.model", "llm.request.model_name")
        or invocation.get("model")
        or span.first("llm.model_name")
    )
    return present(
        provider=as_name(provider or as_object(span.first("metadata")).get("ls_provider")),
        model=as_name(model),
        params=params or None,
    )


def response_of(span: Span) -> dict[str, Any]:
    """What the attributes give of `model.responded`, the message aside."""
    reasons = decoded(
        span.first("gen_ai.response.finish_reasons", "gen_ai.response.finish_reason", "llm.finish_reason")
    )
    reason = reasons[0] if isinstance(reasons, list) and reasons else reasons
    return present(
        model=as_name(span.first("gen_ai.response.model", "llm.model_name")),
        finish_reason=as_name(reason or _reply_of(span).get("finish_reason")),
        usage=usage_of(span) or None,
    )


def response_id_of(span: Span) -> str | None:
    stated = span.first("gen_ai.response.id") or _reply_of(span).get("id")
    return as_name(stated or (reply_in(span) or {}).get("request_id") or span.first("aws.request_id"))


def _reply_of(span: Span) -> dict[str, Any]:
    """OpenInference has no attribute for the response's id, and keeps the client's whole reply instead."""
    match reply := as_object(span.first("output.value")):
        case {"choices": [dict(choice), *_]}:
            return {"id": reply.get("id"), "finish_reason": choice.get("finish_reason")}
        case {"generations": [[{"generation_info": dict(info)}, *_], *_]}:
            return {"id": as_object(reply.get("llm_output")).get("id"), **info}
    return {"id": reply.get("id"), "finish_reason": reply.get("stop_reason")}


def offered_tools_of(span: Span) -> list[str]:
    schemas = [as_object(tool.get("tool.json_schema")) for tool in indexed(span.attributes, "llm.tools")]
    tools = as_objects(span.first("gen_ai.tool.definitions", "ai.prompt.tools"))
    tools += indexed(span.attributes, "llm.request.functions") + schemas
    names = (
        as_name((as_object(tool.get("function") or tool.get("toolSpec")) or tool).get("name"))
        for tool in tools
    )
    return [name for name in names if name]


def call_of(span: Span) -> Call:
    name = span.first("gen_ai.tool.name", "ai.toolCall.name", "tool.name", "traceloop.entity.name")
    arguments = span.first(
        "gen_ai.tool.call.arguments",
        "ai.toolCall.args",
        "tool_arguments",
        "gcp.vertex.agent.tool_call_args",
        "input.value",
        "traceloop.entity.input",
    )
    return Call(
        as_name(span.first("gen_ai.tool.call.id", "ai.toolCall.id", "tool_call.id", "tool.id")),
        as_name(name or span.name.removeprefix("execute_tool ")) or "unknown",
        decoded(arguments),
    )


def result_of(span: Span) -> Any:
    """What a tool, an agent or a chain returned."""
    if isinstance(encoded := span.first("ai.toolCall.result"), str):
        with suppress(ValueError, Refused):
            return codec.parse_safe(encoded)
    return span.first(
        "gen_ai.tool.call.result",
        "ai.toolCall.result",
        "ai.response.text",
        "ai.response.object",
        "tool_response",
        "gcp.vertex.agent.tool_response",
        "final_result",
        "output.value",
        "traceloop.entity.output",
    )


def documents_of(span: Span) -> list[dict[str, Any]]:
    found = indexed(span.attributes, "retrieval.documents")
    return [{key.removeprefix("document."): value for key, value in document.items()} for document in found]


def pauses_of(span: Span) -> list[tuple[Call, str]]:
    """The calls at which pydantic-ai stopped the agent, each with what it waits for."""
    reasons = {"approvals": "needs approval", "calls": "needs a result from outside"}
    if deferral := span.first("pydantic_ai.tool.deferral.name"):
        return [(call_of(span), reasons["approvals" if deferral == "ApprovalRequired" else "calls"])]
    output = as_object(span.first("final_result"))
    return [
        (Call(call_id, as_name(part.get("tool_name")) or "unknown", decoded(part.get("args"))), reason)
        for kind, reason in reasons.items()
        for part in as_objects(output.get(kind))
        if (call_id := as_name(part.get("tool_call_id")))
    ]


def decisions_of(span: Span) -> list[tuple[str, int, dict[str, Any]]]:
    """The call id, time and data of each decision that pydantic-ai noted on the span."""
    decisions = []
    for event in span.events:
        call_id = as_name(event.attributes.get("gen_ai.tool.call.id"))
        if event.name == "pydantic_ai.approval.decision" and call_id:
            approved = event.attributes.get("pydantic_ai.approval.approved") is True
            actor = as_name(span.first("pydantic_ai.approval.answered_by")) if approved else None
            data = present(decision="approve" if approved else "reject", actor=actor)
            decisions.append((call_id, event.time, data))
    return decisions


def other_attributes_of(span: Span) -> dict[str, Any]:
    return _short({k: v for k, v in span.attributes.items() if not k.startswith(_SAID_ELSEWHERE)})


def other_events_of(span: Span) -> list[dict[str, Any]]:
    """The span's own log, without the stacks of caught exceptions: a note has no restricted part."""
    return [
        present(name=as_name(event.name), time_ns=event.time, attributes=_short(event.attributes) or None)
        for event in span.events
        if not event.name.startswith(("gen_ai.", "pydantic_ai.approval."))
        and not (event.name == "exception" and span.error_status)
    ]


def _short(attributes: dict[str, Any]) -> dict[str, Any]:
    """Long and numbered attributes are mostly the history once more."""
    kept: dict[str, Any] = redact(
        {
            as_name(key): value
            for key, value in attributes.items()
            if key
            and "stacktrace" not in key
            and not any(map(str.isdecimal, key.split(".")))
            and len(as_text(value) or "") <= _MAX_KEPT_LENGTH
        }
    )
    return kept
