"""The root span of a trace, and what is kept of it when it comes before the spans about an agent.

Most such roots are of traces that never have an agent, and no erasure would find those. So only what ends a
run is kept: the span's name, its times and a summary of its error.
"""

from collections.abc import Sequence
from typing import Any

from firstcause.api.importers.otlp.conventions import role_of
from firstcause.api.importers.otlp.failures import CODE_ATTRIBUTES, error_of, summary_of
from firstcause.api.importers.otlp.spans import Span
from firstcause.api.importers.otlp.values import as_name
from firstcause.eventstore import codec
from firstcause.projections.drafts import present
from firstcause.projections.secrets.echoes import error_without_possible_secrets
from firstcause.projections.secrets.redaction import redact_text

_HIGHEST_PRIORITY = 2**63 - 1


def plain_root_among(spans: Sequence[Span]) -> Span | None:
    """The top of the trace or else the longest span that another process called, if it is not GenAI."""
    ids = {span.id for span in spans}
    tops = (s for s in spans if s.parent_id is None or (s.parent_is_remote and s.parent_id not in ids))
    return max((span for span in tops if role_of(span) == "plain"), key=priority_of, default=None)


def priority_of(root: Span) -> int:
    if root.parent_id is None:
        return _HIGHEST_PRIORITY
    return min(max(root.end - root.start, 0), _HIGHEST_PRIORITY - 1)


def to_stored(root: Span) -> bytes:
    fields = present(
        id=root.id,
        parent_id=root.parent_id,
        name=_without_credentials(root.name),
        # As text, since they may not fit a signed 64-bit number.
        start=str(root.start),
        end=str(root.end),
    )
    if (error := error_of(root)) is not None:
        fields |= {"error_status": root.error_status, "attributes": _attributes_of_error(root, error)}
    return codec.dumps(fields)


def from_stored(trace_id: str, stored: bytes) -> Span:
    fields = codec.loads(stored)
    return Span(
        trace_id=trace_id,
        id=fields["id"],
        parent_id=fields.get("parent_id"),
        name=fields.get("name", ""),
        start=int(fields["start"]),
        end=int(fields["end"]),
        attributes=fields.get("attributes", {}),
        error_status=fields.get("error_status", False),
        parent_is_remote="parent_id" in fields,
    )


def _attributes_of_error(root: Span, error: dict[str, Any]) -> dict[str, Any]:
    """Its message may quote a call's arguments, which are yet to come."""
    summary = error_without_possible_secrets("x.span", {"error": summary_of(error)})["error"]
    codes = present(**{key: _without_credentials(root.first(key)) for key in CODE_ATTRIBUTES})
    said = {"exception.type": summary.get("exception"), "exception.message": summary.get("message")}
    return codes | present(**said)


def _without_credentials(name: Any) -> str | None:
    return as_name(redact_text(name) if isinstance(name, str) else name)
