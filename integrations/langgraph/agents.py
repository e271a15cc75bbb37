"""What `record` must know of an agent that `firstcause.integrations.langchain` has built."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from langgraph.prebuilt import ToolNode


@dataclass(frozen=True)
class Agent:
    output_tools: list[str]
    """By calling one of these, the model gives its structured response."""
    is_only_sync: bool
    """Some of its middleware cannot run under `ainvoke`."""


AGENTS: WeakKeyDictionary[ToolNode, Agent] = WeakKeyDictionary()
"""By its tool node, which every copy of the graph shares. Middleware guards such a node's calls."""


def agent_of(graph: Any) -> Agent | None:
    node = graph.nodes.get("tools")
    return AGENTS.get(node.bound) if node and isinstance(node.bound, ToolNode) else None


def advice_for(graph: Any) -> str:
    """For a graph whose tools nothing guards."""
    if (graph.config or {}).get("metadata", {}).get("ls_integration") == "langchain_create_agent":
        return "import create_agent from firstcause.integrations.langchain, in place of langchain.agents"
    return "build it with firstcause.integrations.langgraph.ToolNode(tools)"
