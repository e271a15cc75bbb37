"""Tokens and dollars in words."""

from firstcause.projections.usage.views import Spent

_LEAST_SHOWN = 0.0001


def dollars(amount: float) -> str:
    """A cost that is not zero never reads as zero."""
    if 0 < amount < _LEAST_SHOWN:
        return f"<${_LEAST_SHOWN}"
    return f"${amount:.4f}" if 0 < amount < 1 else f"${amount:,.2f}"


def rounded(count: int) -> str:
    """Short enough for a chart's margin, as in 28.5M."""
    for unit, letter in ((10**9, "B"), (10**6, "M"), (10**3, "k")):
        if count >= 10 * unit or (count >= unit and letter != "k"):
            return f"{count / unit:,.1f}{letter}"
    return f"{count:,}"


def cost_words(spent: Spent) -> str:
    if spent.usd is not None:
        return dollars(spent.usd)
    return f"{dollars(spent.known_usd)} + unknown" if spent.known_usd else "unknown"


def spent_words(spent: Spent) -> str:
    """As in "92,010 tokens in (90,000 cached), 50 out, $0.0353". Empty if no usage was reported."""
    if not (spent.input_tokens or spent.output_tokens):
        return ""
    cached = f" ({spent.cached_tokens:,} cached)" if spent.cached_tokens else ""
    reasoning = f" ({spent.reasoning_tokens:,} reasoning)" if spent.reasoning_tokens else ""
    cost = cost_words(spent) if spent.usd is not None or spent.known_usd else "cost unknown"
    return f"{spent.input_tokens:,} tokens in{cached}, {spent.output_tokens:,} out{reasoning}, {cost}"
