"""Records runs of pydantic-ai. See docs/pydantic-ai.md."""

from firstcause.adapter import needs_extra

with needs_extra("pydantic-ai", "pydantic_ai"):
    from firstcause.integrations.pydantic_ai.agent import RecordedAgent

__all__ = ["RecordedAgent"]
