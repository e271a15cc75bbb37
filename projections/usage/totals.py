"""Adds charges up and prices them.

Prices are applied when a total is asked for, so no stored sum depends on a policy or on a list of prices.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from firstcause.projections.policy import Price
from firstcause.projections.prices import FINE_PER_DOLLAR, PER_DOLLAR, Tariff
from firstcause.projections.providers.provider import Tokens
from firstcause.projections.usage.charges import COUNTS, Charge

SUMS = ("requests", "failed", *COUNTS, "cost")

# Requests are summed apart on each side of the sizes at which listed prices change. A price that changes
# at another size is still right, but is worked out request by request. These are stored: to change them,
# give the index a new name.
_TIERS = (32_000, 100_000, 128_000, 199_999, 200_000, 256_000, 272_000, 512_000, 524_288)
_SMALLEST = (0, *(tier + 1 for tier in _TIERS), 2**62)
NO_USAGE = -1
CHARGED = -2


class Kind(NamedTuple):
    """Requests of one kind have the same rates at any one time."""

    agent: str
    provider: str
    model: str
    size: int
    """The fewest input tokens of their tier, or `NO_USAGE`, or `CHARGED` if a budget has fixed the cost."""


class Lot(NamedTuple):
    """Requests of one kind, added up."""

    kind: Kind
    times: range
    input_tokens: range
    """Every request's time and size lie within these."""
    sums: dict[str, int]


def lot_of(charge: Charge) -> Lot:
    if charge.cost:
        size = CHARGED
    elif charge.input or charge.output:
        size = _SMALLEST[bisect_right(_SMALLEST, charge.input) - 1]
    else:
        size = NO_USAGE
    return Lot(
        Kind(charge.agent, charge.provider, charge.model, size),
        range(charge.at, charge.at + 1),
        range(charge.input, charge.input + 1),
        {"requests": 1} | {name: getattr(charge, name) for name in SUMS[1:]},
    )


def sizes_of(kind: Kind) -> range:
    return range(kind.size, _SMALLEST[bisect_right(_SMALLEST, kind.size)]) if kind.size >= 0 else range(1)


class Pricer:
    def __init__(self, prices: Sequence[Price]) -> None:
        self._prices = prices
        self._tariffs: dict[tuple[str, str], Tariff] = {}

    def is_even(self, lot: Lot) -> bool:
        return lot.kind.size == CHARGED or self._tariff(lot.kind).is_even(lot.times, lot.input_tokens)

    def priced(self, lot: Lot) -> dict[str, int]:
        """An even lot's sums, with `cost` in the unit of a rate, and how many are `priced` and `unpriced`."""
        kind, sums = lot.kind, lot.sums
        requests = sums["requests"]
        if kind.size == CHARGED:
            return sums | {"cost": sums["cost"] * (FINE_PER_DOLLAR // PER_DOLLAR), "priced": requests}
        rates = self._tariff(kind).rates(lot.times.start, lot.input_tokens.start)
        if kind.size == NO_USAGE:
            # A request that failed before any token is not paid for. One that was answered is.
            return sums | {"priced": sums["failed"] if rates else 0, "unpriced": requests - sums["failed"]}
        if rates is None:
            return sums | {"unpriced": requests}
        used = Tokens(**{name: sums[name] for name in COUNTS})
        return sums | {"cost": rates.cost(used, requests), "priced": requests}

    def _tariff(self, kind: Kind) -> Tariff:
        names = kind.provider, kind.model
        if names not in self._tariffs:
            self._tariffs[names] = Tariff(self._prices, kind.provider or None, kind.model or None)
        return self._tariffs[names]


def spent_fields(total: Counter[str]) -> dict[str, Any]:
    """Those of `Spent`, from the sum of priced lots."""
    dollars = total["cost"] / FINE_PER_DOLLAR
    is_known = not total["unpriced"] and (total["priced"] or not total["requests"])
    return {
        "requests": total["requests"],
        "failed_requests": total["failed"],
        "input_tokens": total["input"],
        "cached_tokens": total["cache_read"],
        "cache_write_tokens": total["cache_write"],
        "output_tokens": total["output"],
        "reasoning_tokens": total["reasoning"],
        "usd": dollars if is_known else None,
        "known_usd": dollars,
        "unpriced_requests": total["unpriced"],
    }
