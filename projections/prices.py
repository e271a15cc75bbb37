"""What a model's response cost, in billionths of a dollar, so that sums are exact."""

from collections.abc import Mapping

from firstcause.eventstore.events import Budget
from firstcause.projections.providers.provider import Tokens

PER_DOLLAR = 10**9


def cost_of(used: Tokens, provider: str | None, model: str | None) -> int | None:
    """By the prices that genai-prices bundles. None without a price or a usage, which is never zero."""
    if not (model and any(used)):
        return None
    import genai_prices  # a quarter of a second, which only a budget in dollars need pay

    tokens = genai_prices.Usage(
        input_tokens=used.input,
        output_tokens=used.output,
        cache_read_tokens=used.cache_read,
        cache_write_tokens=used.cache_write,
        cache_write_1h_tokens=used.cache_write_1h,
    )
    # An OpenAI client may talk to any provider, so the model's name alone is tried as well.
    for provider_id in dict.fromkeys((provider, None)):
        try:
            return int(
                genai_prices.calc_price(tokens, model, provider_id=provider_id).total_price * PER_DOLLAR
            )
        except LookupError:
            continue
    return None


def limits_of(budget: Budget | None) -> dict[str, int]:
    if budget is None:
        return {}
    usd = budget.usd and max(round(budget.usd * PER_DOLLAR), 1)
    return {
        name: int(limit)
        for name, limit in (("steps", budget.steps), ("tokens", budget.tokens), ("usd", usd))
        if limit
    }


def budget_of(limits: Mapping[str, int]) -> Budget | None:
    usd = limits.get("usd")
    given = {"steps": limits.get("steps"), "tokens": limits.get("tokens"), "usd": usd and usd / PER_DOLLAR}
    return Budget.model_construct(None, **given) if limits else None
