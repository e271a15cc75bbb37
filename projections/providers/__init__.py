"""The model providers' APIs, one module each. All that differs between them is reached through this list."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from firstcause.eventstore.errors import Refused
from firstcause.projections.providers import anthropic, bedrock, gemini, openai, responses
from firstcause.projections.providers.history import History
from firstcause.projections.providers.provider import (
    Outputs,
    Provider,
    Rendering,
    ReplyFields,
    Tokens,
    tokens,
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


def provider_of_method(method: Callable[..., Any]) -> Provider | None:
    """The provider whose SDK has this method, which may be inside a `partial`."""
    module = type(getattr(getattr(method, "func", method), "__self__", None)).__module__
    owners = [each for each in PROVIDERS if each.sdk_module and module.startswith(each.sdk_module)]
    return max(owners, key=lambda owner: len(owner.sdk_module or ""), default=None)


def provider_of_chunk(chunk: Mapping[str, Any]) -> Provider | None:
    return next((provider for provider in PROVIDERS if provider.is_chunk(chunk)), None)


def provider_of_history(history: SentHistory) -> Provider:
    return max(PROVIDERS, key=lambda provider: provider.fit(history))


def is_message(item: Any) -> bool:
    if isinstance(item, dict):
        for provider in PROVIDERS:
            if provider.is_message(item):
                return True
    return False


def new_rendering(format: str, imported_from: str | None = None) -> Rendering:
    return _BY_FORMAT[format].rendering(OUTPUTS, as_sent=imported_from == format)


def render(history: History, format: str) -> dict[str, Any]:
    rendering = new_rendering(format, history.imported_from)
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


_OTHER_USAGE_NAMES = frozenset(
    {
        "input_token_details",
        "cached_tokens",
        "cache_read_tokens",
        "cache_write_tokens",
        "cache_write_1h_tokens",
    }
)


def count_usage(usage: Any) -> Tokens:
    """In whichever provider's or framework's words it is given. What is given in several counts once."""
    if not (usage and isinstance(usage, Mapping)):
        return Tokens()
    readings = [each.count_usage(usage) for each in PROVIDERS if not each.usage_names.isdisjoint(usage)]
    if not _OTHER_USAGE_NAMES.isdisjoint(usage):
        readings.append(_cached_in_framework_words(usage))
    counted = readings[0] if len(readings) == 1 else Tokens(*map(max, Tokens(), Tokens(), *readings))
    # No part is larger than its whole, whatever the writer said.
    cache_read = min(counted.cache_read, counted.input)
    cache_write = min(counted.cache_write, counted.input - cache_read)
    return Tokens(
        counted.input, counted.output, cache_read, cache_write, min(counted.cache_write_1h, cache_write)
    )


def _cached_in_framework_words(usage: Mapping[str, Any]) -> Tokens:
    """Pydantic AI, LangChain and traces name the cached part of an input that already includes it."""
    details = usage.get("input_token_details")
    for_an_hour = tokens(usage, "cache_write_1h_tokens") or tokens(details, "ephemeral_1h_input_tokens")
    by_lifetime = for_an_hour + tokens(details, "ephemeral_5m_input_tokens")
    return Tokens(
        cache_read=tokens(usage, "cache_read_tokens")
        or tokens(details, "cache_read")
        or tokens(usage, "cached_tokens"),
        cache_write=tokens(usage, "cache_write_tokens") or tokens(details, "cache_creation") or by_lifetime,
        cache_write_1h=for_an_hour,
    )
