"""The model providers' APIs, one module each. All that differs between them is reached through this list.

A reply's `raw` goes back untouched in the format that made it, less the blocks that the provider would
refuse. Every other format gets only its text and calls. The shape tells the format and not the vendor, so two
servers of OpenAI's format get each other's extra fields, except as `chat_servers.py` says.

To suit a provider, a rendering may change a call's id or made-up name, wrap arguments that are no object,
merge turns of one role, and put a placeholder where a message or Gemini's signature is required. The log
keeps the original. Images and PDFs move between all formats, and audio between `openai` and `gemini`.

The tests check generated logs against the types of the providers' SDKs, and compare transcripts with two
recorded requests that Anthropic accepted. They call no provider.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from firstcause.eventstore.errors import Refused
from firstcause.projections.providers import anthropic, bedrock, framework_usage, gemini, openai, responses
from firstcause.projections.providers.history import History
from firstcause.projections.providers.provider import (
    Outputs,
    Provider,
    Rendering,
    ReplyFields,
    Tokens,
)
from firstcause.projections.providers.raw import Block
from firstcause.projections.providers.sent import SentCall, SentHistory, SentResult

# Where a shape fits two of them equally well, the earlier one takes it.
PROVIDERS: tuple[Provider, ...] = (
    openai.ChatCompletions(),
    responses.Responses(),
    anthropic.Messages(),
    bedrock.Converse(),
    gemini.GenerateContent(),
)

_BY_FORMAT = {provider.format: provider for provider in PROVIDERS}
FORMATS = tuple(_BY_FORMAT)
HISTORY_FIELDS = frozenset(provider.history_field for provider in PROVIDERS)
CHUNK_TYPES = tuple(opening for provider in PROVIDERS for opening in provider.chunk_types)
OUTPUTS = Outputs(PROVIDERS)


def provider_of_format(format: str) -> Provider:
    if format not in FORMATS:
        raise Refused("invalid_request", f"format: expected one of {', '.join(FORMATS)}")
    return _BY_FORMAT[format]


class Sdk(NamedTuple):
    provider: Provider
    vendor: str | None
    method: str


def sdk_of(create: Callable[..., Any]) -> Sdk | None:
    """The SDK that has this method or function, which may be inside a `partial`."""
    function = getattr(create, "func", create)
    owner = type(function.__self__) if hasattr(function, "__self__") else function
    module, method = str(getattr(owner, "__module__", "")), getattr(function, "__name__", "")
    found = {
        opening: Sdk(provider, vendor, method)
        for provider in PROVIDERS
        for opening, vendor in provider.sdk_modules.items()
        if module.startswith(opening) and method.startswith(provider.sdk_method)
    }
    return found[max(found, key=len)] if found else None


def provider_of_chunk(chunk: Mapping[str, Any]) -> Provider | None:
    return next((provider for provider in PROVIDERS if provider.is_chunk(chunk)), None)


def stream_in(response: Any) -> tuple[Any, str | None] | None:
    if not isinstance(response, Mapping):
        return None
    return next(filter(None, (provider.stream_in(response) for provider in PROVIDERS)), None)


def provider_of_history(history: SentHistory) -> Provider:
    return max(PROVIDERS, key=lambda provider: provider.fit(history))


def is_message(item: Any) -> bool:
    if isinstance(item, dict):
        for provider in PROVIDERS:
            if provider.is_message(item):
                return True
    return False


def new_rendering(format: str, imported_from: str | None = None, dialect: str | None = None) -> Rendering:
    return _BY_FORMAT[format].rendering(OUTPUTS, imported_from == format, dialect)


def render(history: History, format: str, dialect: str | None = None) -> dict[str, Any]:
    rendering = new_rendering(format, history.imported_from, dialect)
    for turn in history.turns:
        rendering.add(turn)
    return rendering.fields(rendering.items)


def read_reply(response: Mapping[str, Any]) -> ReplyFields | None:
    for provider in PROVIDERS:
        if (reply := provider.read_reply(response)) is not None:
            return reply
    return None


def failure_in(output: Any, call_ids: Collection[Any]) -> dict[str, Any] | None:
    """The error signal of a model's output that cannot be used, whatever the finish reason says."""
    for provider in PROVIDERS:
        if failure := provider.failure_in(output, call_ids):
            return failure
    return None


def call_in(block: Block) -> SentCall | None:
    return next(filter(None, (provider.call_in(block) for provider in PROVIDERS)), None)


def result_in(block: Block) -> SentResult | None:
    return next(filter(None, (provider.result_in(block) for provider in PROVIDERS)), None)


def count_usage(usage: Any) -> Tokens:
    """In whichever provider's or framework's words it is given. What is given in several counts once."""
    if not (usage and isinstance(usage, Mapping)):
        return Tokens()
    readings = [each.count_usage(usage) for each in PROVIDERS if not each.usage_names.isdisjoint(usage)]
    if not framework_usage.NAMES.isdisjoint(usage):
        readings.append(framework_usage.count_usage(usage))
    counted = readings[0] if len(readings) == 1 else Tokens(*map(max, Tokens(), Tokens(), *readings))
    # No part is larger than its whole, whatever the writer said.
    cache_read = min(counted.cache_read, counted.input)
    cache_write = min(counted.cache_write, counted.input - cache_read)
    for_an_hour, reasoning = min(counted.cache_write_1h, cache_write), min(counted.reasoning, counted.output)
    return Tokens(counted.input, counted.output, cache_read, cache_write, for_an_hour, reasoning)
