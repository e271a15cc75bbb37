"""Usage in the words of frameworks and traces, whose input includes the cache, and output the reasoning."""

from collections.abc import Mapping
from typing import Any

from firstcause.projections.providers.provider import Tokens, tokens

# For each count, the places where LangChain, Pydantic AI, the Vercel AI SDK, Codex and traces have it.
# Those that spell input and output as a provider does are left to that provider.
_PLACES = {
    "input": "promptTokens",
    "output": "completionTokens",
    "cache_read": """cache_read_tokens cached_tokens cached_input_tokens cachedInputTokens
        inputTokenDetails.cacheReadTokens input_token_details.cache_read
        input_token_details.priority_cache_read input_token_details.flex_cache_read""",
    "cache_write": """cache_write_tokens inputTokenDetails.cacheWriteTokens input_token_details.cache_creation
        input_token_details.priority_cache_creation input_token_details.flex_cache_creation""",
    "cache_write_1h": "cache_write_1h_tokens input_token_details.ephemeral_1h_input_tokens",
    "reasoning": """reasoning_tokens output_reasoning_tokens reasoning_output_tokens reasoningTokens
        outputTokenDetails.reasoningTokens output_token_details.reasoning
        output_token_details.priority_reasoning output_token_details.flex_reasoning
        details.reasoning_tokens details.thoughts_tokens details.thinking_tokens""",
}
_PATHS = [[place.split(".") for place in _PLACES[count].split()] for count in Tokens._fields]
NAMES = frozenset(path[0] for paths in _PATHS for path in paths)


def count_usage(usage: Mapping[str, Any]) -> Tokens:
    counted = Tokens(*(max(tokens(usage, *path) for path in paths) for paths in _PATHS))
    # Version 5 of the AI SDK passes on Anthropic's count, which leaves the cache out.
    if (cached := tokens(usage, "cachedInputTokens")) > (given := tokens(usage, "inputTokens")):
        counted = counted._replace(input=counted.input or given + cached)
    # LangChain sets `cache_creation` to 0 where it gives the writes by lifetime.
    by_lifetime = counted.cache_write_1h + tokens(usage, "input_token_details", "ephemeral_5m_input_tokens")
    return counted._replace(cache_write=counted.cache_write or by_lifetime)
