"""Every reader of a list of messages: the frameworks' that are here, and the providers' own."""

from typing import Any

from firstcause.api.importers.histories.adk import Adk
from firstcause.api.importers.histories.conversation import Conversation
from firstcause.api.importers.histories.framework import Framework
from firstcause.api.importers.histories.langchain import LangChain
from firstcause.api.importers.histories.openai_agents import OpenAIAgents
from firstcause.api.importers.histories.plain_calls import PlainCalls
from firstcause.api.importers.histories.strands import StrandsSession
from firstcause.api.importers.histories.vercel import Vercel
from firstcause.projections import providers
from firstcause.projections.providers.sent import SentHistory

# The first that fits reads the history. They come before the providers, whose shapes they build on.
_FRAMEWORKS: tuple[type[Framework], ...] = (Adk, StrandsSession, LangChain, Vercel, OpenAIAgents, PlainCalls)
_CONTENT_FIELDS = frozenset(
    {"content", "parts", "tool_calls", "toolCalls", "function_call", "toolInvocations"}
)
# A message of any format has one of these. Most other objects have none, and no reader need look at them.
_MARKS_OF_A_MESSAGE = frozenset({"role", "type", "parts", "lc", "author", "message_id"})
_FIELDS_OF_PLAIN_TEXT = frozenset({"role", "content", "name", "tool_call_id"})
_SYSTEM_FIELDS = ("system", "system_prompt", "systemPrompt")


def is_message(item: Any) -> bool:
    if not isinstance(item, dict) or _MARKS_OF_A_MESSAGE.isdisjoint(item):
        return False
    # Vercel's part of this type has a text, and the Responses API's item has none.
    if item.get("type") == "reasoning" and "text" in item:
        return False
    return providers.is_message(item) or any(framework.is_message(item) for framework in _FRAMEWORKS)


def has_content(message: dict[str, Any]) -> bool:
    """Other programs' lines have a role too, and keep what was said elsewhere."""
    return "role" not in message or not _CONTENT_FIELDS.isdisjoint(message)


def _is_plain_text(message: dict[str, Any]) -> bool:
    """Every format can spell it so, and it shows none."""
    return type(message.get("content")) is str and _FIELDS_OF_PLAIN_TEXT.issuperset(message)


def read_history(history: SentHistory, fields: dict[str, Any], conversation: Conversation) -> str:
    """Returns the history's format. `fields` are those beside it, which may hold its system prompt."""
    telling = [message for message in history.objects if not _is_plain_text(message)]
    framework = next((each for each in _FRAMEWORKS if any(map(each.is_message, telling))), None)
    provider = providers.provider_of_history(history)
    prompts = [provider.system_in(fields), *(fields.get(name) for name in _SYSTEM_FIELDS)]
    if framework is Vercel:
        prompts.append(fields.get("instructions"))
    system = next((prompt for prompt in prompts if isinstance(prompt, str | list)), None)
    if system is not None:
        conversation.add_message("system", system, None)
        for name in [name for name, value in fields.items() if value is system]:
            del fields[name]  # so that it does not become a label too
    if framework is None:
        provider.read_history(history.messages, conversation)
        return provider.format
    framework(conversation).read(history.messages)
    conversation.session_id = framework.session_id(history, fields)
    return framework.format
