"""Records runs of the Phaseo Agent SDK. See docs/phaseo.md."""

from firstcause.adapter import needs_extra

with needs_extra("phaseo", "phaseo_agent"):
    from firstcause.integrations.phaseo.agent import RecordedAgent

__all__ = ["RecordedAgent"]
