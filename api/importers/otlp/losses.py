"""What the sender's limits took out of a span, so that a reader knows the run to be incomplete."""

from typing import Any

from firstcause.api.importers.otlp.spans import Span
from firstcause.api.importers.otlp.values import is_cut_list
from firstcause.projections.drafts import present

DROPPED = "x.dropped"
_LISTS = (
    "gen_ai.system_instructions",
    "gen_ai.input.messages",
    "gen_ai.output.messages",
    "gen_ai.prompt",
    "gen_ai.completion",
    "ai.prompt.messages",
    "ai.response.toolCalls",
)


def losses_of(span: Span) -> dict[str, Any]:
    """The data of `x.dropped`. Empty if nothing is known to be lost."""
    return present(
        dropped_attributes=span.dropped_attributes or None,
        dropped_events=span.dropped_events or None,
        cut_attributes=[key for key in _LISTS if is_cut_list(span.first(key))] or None,
    )
