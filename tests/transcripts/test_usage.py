"""Tokens and dollars, in each provider's and framework's words."""

import pytest

from firstcause import Budget, Failed, Paused, Reply
from firstcause.projections.prices import PER_DOLLAR, Tariff, cost_of
from firstcause.projections.providers import count_usage

# Each says that 1,000 tokens went in, 900 of them from the cache, and that 50 came out.
USAGES = {
    "chat": {"prompt_tokens": 1000, "completion_tokens": 50, "prompt_tokens_details": {"cached_tokens": 900}}
    | {"total_tokens": 1050, "completion_tokens_details": {"reasoning_tokens": 30}},
    "chat, reasoning apart": {"prompt_tokens": 1000, "completion_tokens": 20, "total_tokens": 1050}
    | {"prompt_tokens_details": {"cached_tokens": 900}},
    "responses": {"input_tokens": 1000, "output_tokens": 50, "input_tokens_details": {"cached_tokens": 900}}
    | {"output_tokens_details": {"reasoning_tokens": 30}},
    "anthropic": {"input_tokens": 60, "output_tokens": 50, "cache_read_input_tokens": 900}
    | {"cache_creation_input_tokens": 40},
    "anthropic, compacting": {"input_tokens": 60, "output_tokens": 20, "cache_read_input_tokens": 900}
    | {
        "iterations": [
            {"type": "compaction", "input_tokens": 40, "output_tokens": 30},
            {"type": "message", "input_tokens": 60},
        ]
    },
    "gemini": {"promptTokenCount": 990, "toolUsePromptTokenCount": 10, "cachedContentTokenCount": 900}
    | {"candidatesTokenCount": 20, "thoughtsTokenCount": 30},
    "gemini's SDK": {"prompt_token_count": 1000, "cached_content_token_count": 900}
    | {"candidates_token_count": 20, "thoughts_token_count": 30},
    "bedrock": {"inputTokens": 100, "outputTokens": 50, "cacheReadInputTokens": 900},
    "a gateway": {"input_tokens": 1000, "output_tokens": 50, "total_tokens": 1050}
    | {"cache_read_input_tokens": 900},
    "litellm": {"prompt_tokens": 1000, "completion_tokens": 50, "cache_read_input_tokens": 900},
    "pydantic ai": {"input_tokens": 1000, "output_tokens": 50, "cache_read_tokens": 900}
    | {"details": {"input_tokens": 100, "cache_read_input_tokens": 900}},
    "langchain": {"input_tokens": 1000, "output_tokens": 50, "input_token_details": {"cache_read": 900}},
    "langchain, priority": {"input_tokens": 1000, "output_tokens": 50}
    | {
        "input_token_details": {"priority_cache_read": 900},
        "output_token_details": {"priority_reasoning": 30},
    },
    "deepseek": {"prompt_tokens": 1000, "completion_tokens": 50, "prompt_cache_hit_tokens": 900},
    "codex": {"input_tokens": 1000, "output_tokens": 50, "cached_input_tokens": 900}
    | {"reasoning_output_tokens": 30},
    "vercel": {"inputTokens": 1000, "outputTokens": 50, "inputTokenDetails": {"cacheReadTokens": 900}}
    | {"outputTokenDetails": {"reasoningTokens": 30}},
    "anthropic, thinking": {"input_tokens": 100, "output_tokens": 50, "cache_read_input_tokens": 900}
    | {"output_tokens_details": {"thinking_tokens": 30}},
    "a trace": {"input_tokens": 1000, "output_tokens": 50, "cached_tokens": 900, "reasoning_tokens": 30},
}


@pytest.mark.parametrize("words", USAGES)
def test_cached_and_reasoning_tokens_count_once(words):
    assert count_usage(USAGES[words])[:3] == (1000, 50, 900)
    tells_reasoning = any(
        word in f"{words} {USAGES[words]}".lower() for word in ("reason", "thought", "think")
    )
    assert count_usage(USAGES[words]).reasoning == (30 if tells_reasoning else 0)


def test_bedrocks_cache_writes_are_counted_by_lifetime():
    usage = {"inputTokens": 10, "outputTokens": 5, "cacheWriteInputTokens": 90, "totalTokens": 105}
    details = [{"ttl": "1h", "inputTokens": 60}, {"ttl": "5m", "inputTokens": 30}]
    assert count_usage(usage | {"cacheDetails": details}) == (100, 5, 0, 90, 60, 0)


@pytest.mark.parametrize("usage", [None, "many", {"input_tokens": -1, "prompt_tokens_details": 3}])
def test_a_usage_that_makes_no_sense_counts_as_none(usage):
    assert not any(count_usage(usage))


def test_a_cache_larger_than_the_input_is_still_priced():
    assert (
        cost_of(count_usage({"input_tokens": 4, "cached_tokens": 9}), Tariff([], "openai", "gpt-4o"), 0)
        == 5000
    )


def test_each_kind_of_token_has_its_own_rate():
    usage = {"input_tokens": 10, "cache_read_input_tokens": 90_000, "cache_creation_input_tokens": 2000}
    usage |= {"cache_creation": {"ephemeral_1h_input_tokens": 500}, "output_tokens": 100}
    dollars = (10 * 3 + 90_000 * 0.3 + 1500 * 3.75 + 500 * 6 + 100 * 15) / 1e6
    assert cost_of(count_usage(usage), Tariff([], "anthropic", "claude-sonnet-4-5"), 0) == round(
        dollars * PER_DOLLAR
    )


@pytest.mark.parametrize(
    ("budget", "model", "reason", "replies"),
    [
        (Budget(tokens=2500), "gpt-4o", "tokens", 3),
        (Budget(usd=0.005), "gpt-4o", "usd", 2),
        (Budget(usd=5), "home-made", "unknown_price", 1),
    ],
)
def test_replies_that_are_cut_off_spend_the_budget(store, budget, model, reason, replies):
    cut_off = Reply("So", finish_reason="length", usage={"input_tokens": 900, "output_tokens": 100})

    def ask():
        with store.start_or_resume("r", message="Go.", budget=budget) as run:
            run.ask(lambda **_: cut_off, model=model)

    for _ in range(replies):
        with pytest.raises(Failed):
            ask()
    with pytest.raises(Paused) as paused:
        ask()
    assert (paused.value.halted, store.state("r").usage.total_tokens) == (reason, 1000 * replies)
