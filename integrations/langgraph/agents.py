"""What `record` must know of an agent that `firstcause.integrations.langchain` has built."""

from collections.abc import Mapping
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
    has_one_review: bool
    """So two reviews of a call are the same one, before and after a change of its `interrupt_mode`."""


AGENTS: WeakKeyDictionary[ToolNode, Agent] = WeakKeyDictionary()
"""By its tool node, which every copy of the graph shares. Middleware guards such a node's calls."""


def agent_of(graph: Any) -> Agent | None:
    node = graph.nodes.get("tools")
    return AGENTS.get(node.bound) if node and isinstance(node.bound, ToolNode) else None


def advice_for(metadata: Mapping[str, Any] | None) -> str:
    """For tools that nothing guards, by the metadata of their graph."""
    if (metadata or {}).get("ls_integration") == "langchain_create_agent":
        return (
            "import create_agent from firstcause.integrations.langchain, in place of langchain.agents, "
            "and build the agent again with the same arguments"
        )
    return "use firstcause.integrations.langgraph.ToolNode(tools)"
