"""The model providers' APIs, one module each. All that differs between them is reached through this list."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from firstcause.eventstore.errors import Refused
from firstcause.projections.providers import anthropic, gemini, openai, responses
from firstcause.projections.providers.history import History
from firstcause.projections.providers.provider import Outputs, Provider, Rendering, ReplyFields, tokens
from firstcause.projections.providers.raw import Block
from firstcause.projections.providers.sent import SentCall, SentHistory, SentResult

# Where a shape fits two of them equally well, the earlier one takes it.
PROVIDERS: tuple[Provider, ...] = (
    openai.ChatCompletions(),
    responses.Responses(),
    anthropic.Messages(),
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


def count_usage(usage: Mapping[str, Any]) -> tuple[int, int]:
    """The tokens in and out, in whichever provider's words they are given."""
    read = written = 0
    for provider in PROVIDERS:
        counted = provider.count_usage(usage)
        read, written = read or counted[0], written or counted[1]
        if read and written:
            return read, written
    # The spelling of Bedrock, and of frameworks in JavaScript.
    return read or tokens(usage.get("inputTokens")), written or tokens(usage.get("outputTokens"))
