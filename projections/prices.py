"""What a model's tokens cost. Money is counted in whole fractions of a dollar, so that sums are exact.

Of the policy's entries that cover a request, the one with the latest `since` holds, then the one with the
highest `over_tokens`, and then the first.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, date, datetime, time
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from firstcause.eventstore.clock import DAY, to_micros, to_time
from firstcause.eventstore.events import Budget
from firstcause.projections.policy import Price
from firstcause.projections.providers.provider import Tokens

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

PER_DOLLAR = 10**9
"""The unit of a budget, and of the cost that is recorded under one."""
FINE_PER_DOLLAR = 10**18
"""The unit of a rate, since one token may cost less than a billionth of a dollar."""
_MILLION = 10**6
_EPOCH = date(1970, 1, 1)


class Rates(NamedTuple):
    """For one token of each sort, and for one request."""

    input: int
    output: int
    cache_read: int
    cache_write: int
    cache_write_1h: int
    request: int

    def cost(self, used: Tokens, requests: int = 1) -> int:
        return (
            self.input * (used.input - used.cache_read - used.cache_write)
            + self.output * used.output
            + self.cache_read * used.cache_read
            + self.cache_write * (used.cache_write - used.cache_write_1h)
            + self.cache_write_1h * used.cache_write_1h
            + self.request * requests
        )


class Tariff:
    """One model's rates at any time and for a request of any size. The policy's go before the listed ones."""

    def __init__(self, prices: Sequence[Price], provider: str | None, model: str | None) -> None:
        self._own = [price for price in prices if model and price.covers(provider, model)]
        is_all_own = any(not (price.since or price.over_tokens) for price in self._own)
        self._listing = _listing(provider, model) if model and not is_all_own else None

    def rates(self, at: int, input_tokens: int) -> Rates | None:
        """None where no price is known."""
        in_force = [price for price in self._own if _begun(price, at) and input_tokens >= _smallest(price)]
        if in_force:
            newest = max(in_force, key=lambda price: (price.since or date.min, price.over_tokens))
            return _rates({f"{name}_mtok": dollars for name, dollars in newest if isinstance(dollars, float)})
        if self._listing is None:
            return None
        listed = vars(self._listing.get_prices(to_time(at)))
        if listed.get("input_mtok") is None:
            # The list gives no rates both for a free model and for one that is paid for in another way.
            return Rates(0, 0, 0, 0, 0, 0) if self._listing.id.endswith("free") else None
        return _rates({name: _for_size(price, input_tokens) for name, price in listed.items()})

    def is_even(self, times: range, input_tokens: range) -> bool:
        """Whether all requests of these times and sizes have the same rates, and can be priced as a sum."""
        starts = [_midnight(price.since) for price in self._own if price.since]
        sizes = [_smallest(price) for price in self._own]
        for constraint, listed in self._listed():
            if day := getattr(constraint, "start_date", None):
                starts.append(_midnight(day))
            elif constraint is not None:
                starts += (_next_at(each, times[0]) for each in (constraint.start_time, constraint.end_time))
            sizes += (tier.start + 1 for price in vars(listed).values() for tier in _tiers(price))
        return not (any(at in times[1:] for at in starts) or any(size in input_tokens[1:] for size in sizes))

    def _listed(self) -> Iterator[tuple[Any, Any]]:
        prices = self._listing.prices if self._listing else []
        if isinstance(prices, list):
            yield from ((each.constraint, each.prices) for each in prices)
        else:
            yield None, prices


def cost_of(used: Tokens, tariff: Tariff, at: int) -> int | None:
    """Of one request, as a budget counts it. None without a price or a usage, which is never zero."""
    rates = tariff.rates(at, used.input) if any(used) else None
    return None if rates is None else rates.cost(used) * PER_DOLLAR // FINE_PER_DOLLAR


@lru_cache(maxsize=1024)
def _listing(provider: str | None, model: str) -> ModelInfo | None:
    import genai_prices  # a quarter of a second, which only those who ask for a cost need pay

    # An OpenAI client may talk to any provider, so the model's name alone is tried as well.
    for provider_id in dict.fromkeys((provider, None)):
        try:
            return genai_prices.calc_price(genai_prices.Usage(), model, provider_id=provider_id).model
        except LookupError:
            continue
    return None


def _rates(dollars: Mapping[str, Any]) -> Rates:
    """From genai-prices' names. Tokens without a rate of their own have that of the sort that holds them."""

    def rate(name: str, otherwise: int, per: int = _MILLION) -> int:
        given = dollars.get(name)
        return otherwise if given is None else int(Decimal(str(given)) * FINE_PER_DOLLAR / per)

    plain = rate("input_mtok", 0)
    written = rate("cache_write_mtok", plain)
    return Rates(
        input=plain,
        output=rate("output_mtok", 0),
        cache_read=rate("cache_read_mtok", plain),
        cache_write=written,
        cache_write_1h=rate("cache_write_1h_mtok", written),
        request=rate("requests_kcount", 0, per=1000),
    )


def _tiers(price: Any) -> list[Any]:
    return getattr(price, "tiers", [])


def _for_size(price: Any, input_tokens: int) -> Any:
    """A request that is past a tier's start pays that tier's rate for all of its tokens."""
    reached = [tier.price for tier in _tiers(price) if input_tokens > tier.start]
    return reached[-1] if reached else getattr(price, "base", price)


def _begun(price: Price, at: int) -> bool:
    return price.since is None or _midnight(price.since) <= at


def _smallest(price: Price) -> int:
    return price.over_tokens and price.over_tokens + 1


def _midnight(day: date) -> int:
    return to_micros(datetime.combine(day, time(), UTC))


def _next_at(time_of_day: time, after: int) -> int:
    once = to_micros(datetime.combine(_EPOCH, time_of_day, time_of_day.tzinfo or UTC))
    return after + ((once - after) % DAY or DAY)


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
