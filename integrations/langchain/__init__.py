"""Records LangChain's agents. See docs/langchain.md."""

from firstcause.adapter import needs_extra

with needs_extra("langchain", "langchain"):
    import langchain  # noqa: F401 - before langgraph, so that the missing name is the extra's

from firstcause.integrations.langchain.agent import create_agent
from firstcause.integrations.langgraph import record

__all__ = ["create_agent", "record"]
