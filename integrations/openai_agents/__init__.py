"""Records runs of the OpenAI Agents SDK. See docs/openai-agents.md."""

from firstcause.adapter import needs_extra

with needs_extra("openai-agents", "agents"):
    from firstcause.integrations.openai_agents.runner import RecordedRunner

__all__ = ["RecordedRunner"]
