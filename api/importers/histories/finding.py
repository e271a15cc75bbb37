"""Finds the history in a record."""

from typing import Any

from firstcause.projections.providers import is_message
from firstcause.projections.providers.sent import SentHistory

_MAX_DEPTH = 3
# A log of one exchange keeps the request and the answer apart.
_HALVES = (("input", "output"), ("prompt", "completion"))


def find_history(record: Any) -> SentHistory | None:
    """The record itself, or its shallowest history: the one under `messages`, or else the longest."""
    if _is_history(record):
        return SentHistory(record, {}, None)
    holders = [record] if isinstance(record, dict) else []
    for _ in range(_MAX_DEPTH):
        found = [each for holder in holders for each in _histories_in(holder)]
        if found:
            return max(found, key=lambda each: (each.key == "messages", len(each.messages), each.key))
        holders = [value for holder in holders for value in holder.values() if isinstance(value, dict)]
    return None


def _histories_in(holder: dict[str, Any]) -> list[SentHistory]:
    histories = {key: value for key, value in holder.items() if _is_history(value)}
    for request, answer in _HALVES:
        asked = holder.get(request)
        if answer in histories and (request in histories or isinstance(asked, str)):
            opening = histories.get(request) or [{"role": "user", "content": asked}]
            histories[request] = opening + histories.pop(answer)
    return [SentHistory(messages, holder, key) for key, messages in histories.items()]


def _is_history(value: Any) -> bool:
    # Half is enough, so that a history with a broken message is reported as that.
    return isinstance(value, list) and 0 < len(value) <= 2 * sum(map(is_message, value))
