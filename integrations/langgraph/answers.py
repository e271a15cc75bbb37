"""How a graph words a yes and a no."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

_APPROVALS = ("approve", "approved", "accept", "yes", "y", "ok", "continue", "edit")
_REJECTIONS = ("reject", "rejected", "deny", "denied", "decline", "ignore", "no", "n", "cancel")
VERDICT_FIELDS = ("approved", "approve", "decision", "action", "type")


def approves(answer: Any) -> bool | None:
    """Reads the usual ways to say yes or no. None if the answer is none of them."""
    if isinstance(answer, Mapping):
        answer = next((answer[name] for name in VERDICT_FIELDS if name in answer), None)
    if isinstance(answer, str) and (word := answer.strip().lower()) in _APPROVALS + _REJECTIONS:
        return word in _APPROVALS
    return answer if isinstance(answer, bool) else None


@dataclass(frozen=True)
class Answers:
    """How a graph words a decision. `interrupt()` returns `approve` or `reject` for one made elsewhere."""

    approve: Any = True
    reject: Any = False
    read: Callable[[Any], bool | None] = approves

    def verdict(self, answer: Any) -> bool | None:
        return answer == self.approve if answer in (self.approve, self.reject) else self.read(answer)
