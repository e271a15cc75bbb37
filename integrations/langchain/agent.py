"""LangChain's `create_agent`, with middleware of ours on both sides of the user's.

The last in the list guards, so that no retry can get past it. The first has the last word, so that no other
can make text of a pause or a cancellation.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

from langchain import agents
from langchain.agents.middleware import AgentMiddleware, HumanInTheLoopMiddleware
from langchain.agents.structured_output import AutoStrategy, ProviderStrategy, ToolStrategy

from firstcause.integrations.langchain import model_calls, tool_calls
from firstcause.integrations.langchain.approvals import asking_once
from firstcause.integrations.langgraph.agents import AGENTS, Agent

Create = TypeVar("Create", bound=Callable[..., Any])


class FirstcauseOutermost(AgentMiddleware[Any, Any, Any]):
    node: Any
    """The agent's tool node, once it is built."""

    def wrap_model_call(self, request: Any, handler: Any) -> Any:
        return model_calls.enter(request, handler)

    async def awrap_model_call(self, request: Any, handler: Any) -> Any:
        return await model_calls.enter_async(request, handler)

    def wrap_tool_call(self, request: Any, handler: Any) -> Any:
        return tool_calls.enter(self.node, request, handler)

    async def awrap_tool_call(self, request: Any, handler: Any) -> Any:
        return await tool_calls.enter_async(self.node, request, handler)


class FirstcauseInnermost(AgentMiddleware[Any, Any, Any]):
    def wrap_model_call(self, request: Any, handler: Any) -> Any:
        return model_calls.attempt(request, handler)

    async def awrap_model_call(self, request: Any, handler: Any) -> Any:
        return await model_calls.attempt_async(request, handler)

    def wrap_tool_call(self, request: Any, handler: Any) -> Any:
        return tool_calls.guard(request, handler)

    async def awrap_tool_call(self, request: Any, handler: Any) -> Any:
        return await tool_calls.guard_async(request, handler)


def _guarded(create: Create) -> Create:
    @wraps(create, assigned=("__name__", "__qualname__"))
    def create_agent(*given: Any, middleware: Sequence[Any] = (), **options: Any) -> Any:
        """Takes the same arguments as LangChain's. Until it is given to `record`, it does the same, too."""
        outermost = FirstcauseOutermost()
        graph = create(
            *given, middleware=[outermost, *map(asking_once, middleware), FirstcauseInnermost()], **options
        )
        outermost.node = graph.nodes["tools"].bound
        output_tools = _output_tools(options.get("response_format"))
        AGENTS[outermost.node] = Agent(
            output_tools,
            is_only_sync=any(map(_is_only_sync, middleware)),
            has_one_review=sum(isinstance(each, HumanInTheLoopMiddleware) for each in middleware) == 1,
        )
        return graph

    return cast(Create, create_agent)


create_agent = _guarded(agents.create_agent)


def _output_tools(response_format: Any) -> list[str]:
    if response_format is None or isinstance(response_format, ProviderStrategy):
        return []
    if not isinstance(response_format, ToolStrategy):
        is_wrapped = isinstance(response_format, AutoStrategy)
        response_format = ToolStrategy(response_format.schema if is_wrapped else response_format)
    return [spec.name for spec in response_format.schema_specs]


def _is_only_sync(middleware: Any) -> bool:
    def has(hook: str) -> bool:
        return getattr(type(middleware), hook) is not getattr(AgentMiddleware, hook)

    return any(has(hook) and not has(f"a{hook}") for hook in ("wrap_model_call", "wrap_tool_call"))
