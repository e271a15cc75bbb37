"""Records LangGraph threads. See docs/langgraph.md."""

from firstcause.adapter import needs_extra

with needs_extra("langgraph", "langgraph"):
    import langgraph  # noqa: F401 - before langchain_core, so that the missing name is the extra's

from firstcause.integrations.langgraph.graph import RecordedGraph, record
from firstcause.integrations.langgraph.questions import Answers
from firstcause.integrations.langgraph.saver import Saver
from firstcause.integrations.langgraph.tools import ToolNode

__all__ = ["Answers", "RecordedGraph", "Saver", "ToolNode", "record"]
