"""The tokens of a model's span. As everywhere, input includes the cache, and output the reasoning."""

from typing import Any

from firstcause.api.importers.otlp.payloads import reply_in
from firstcause.api.importers.otlp.spans import Span
from firstcause.api.importers.otlp.values import as_count, as_object
from firstcause.projections.providers import count_usage
from firstcause.projections.providers.provider import Tokens

_ATTRIBUTES = {
    "input": ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt"),
    "output": ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion"),
    "cache_read": (
        "gen_ai.usage.cache_read.input_tokens",
        "gen_ai.usage.cache_read_input_tokens",
        "gen_ai.usage.details.cache_read_tokens",
        "llm.token_count.prompt_details.cache_read",
        "ai.usage.cachedInputTokens",
    ),
    "cache_write": (
        "gen_ai.usage.cache_creation.input_tokens",
        "gen_ai.usage.cache_creation_input_tokens",
        "gen_ai.usage.cache_write.input_tokens",
        "gen_ai.usage.cache_write_input_tokens",
        "gen_ai.usage.details.cache_write_tokens",
        "llm.token_count.prompt_details.cache_write",
        "ai.usage.inputTokenDetails.cacheWriteTokens",
    ),
    "reasoning": (
        "gen_ai.usage.reasoning.output_tokens",
        "gen_ai.usage.reasoning_tokens",
        "gen_ai.usage.details.reasoning_tokens",
        "gen_ai.usage.details.thoughts_tokens",
        "llm.token_count.completion_details.reasoning",
        "ai.usage.reasoningTokens",
    ),
}
_TOTALS = (
    "gen_ai.usage.total_tokens",
    "llm.token_count.total",
    "llm.usage.total_tokens",
    "ai.usage.totalTokens",
)
# In the order of `Tokens`.
_STORED_AS = (
    "input_tokens",
    "output_tokens",
    "cached_tokens",
    "cache_write_tokens",
    "cache_write_1h_tokens",
    "reasoning_tokens",
)


def usage_of(span: Span) -> dict[str, int]:
    """The provider's own counts where the span has them, and else those of its attributes."""
    own, stated = count_usage(_providers_usage(span)), _stated(span)
    counts = Tokens(*(first or second for first, second in zip(own, stated, strict=True)))
    # What a stream began with may be all that was kept of the provider's.
    counts = counts._replace(output=max(own.output, stated.output))
    return {name: count for name, count in zip(_STORED_AS, counts, strict=True) if count}


def _providers_usage(span: Span) -> Any:
    if reply := reply_in(span):
        return reply.get("usage")
    vendors = as_object(span.first("ai.response.providerMetadata"))
    return (
        as_object(span.first("gcp.vertex.agent.llm_response")).get("usage_metadata")
        or as_object(vendors.get("anthropic")).get("usage")
        or as_object(vendors.get("google") or vendors.get("vertex")).get("usageMetadata")
    )


def _stated(span: Span) -> Tokens:
    """Some instrumentations pass a provider's counts on as they are, with the parts left out of them."""
    stated = Tokens(**{name: as_count(span.first(*keys)) or 0 for name, keys in _ATTRIBUTES.items()})
    counts = stated.with_parts_in_wholes()
    beyond = (as_count(span.first(*_TOTALS)) or 0) - counts.input - counts.output
    cached = counts.cache_read + counts.cache_write
    if counts.input == stated.input and (cached == beyond or _leaves_the_cache_out(span)):
        counts, beyond = counts._replace(input=counts.input + cached), beyond - cached
    if counts.output == stated.output and counts.reasoning == beyond:
        counts = counts._replace(output=counts.output + counts.reasoning)
    return counts


def _leaves_the_cache_out(span: Span) -> bool:
    """As botocore's instrumentation does, and the Vercel AI SDK before version 6 for two providers."""
    provider = str(span.first("ai.model.provider"))
    if "anthropic" in provider or "bedrock" in provider:
        return span.first("ai.usage.inputTokenDetails.noCacheTokens") is None
    return str(span.first("rpc.system.name", "rpc.system")) == "aws-api"
