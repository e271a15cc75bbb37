"""The one thing that the model is told of a call, from all that the log holds about it."""

from collections.abc import Mapping
from typing import Any

from firstcause.projections.providers.history import Answer, Call, Told
from firstcause.projections.providers.parts import as_text
from firstcause.projections.run.calls import AttemptStatus

_DOUBT = "may have taken effect"
_UNKNOWN = (
    f"The outcome is unknown: this call {_DOUBT}. "
    "Do not repeat it, and do not report it as done or as failed, until that has been checked."
)
_AWAITING = "The run was interrupted while this call was awaiting a decision. It has not run."
_NOT_STARTED = "The run was interrupted before this call started. It has not run."
_READ_CUT_OFF = "This call was interrupted before it returned. It only reads, so it can be made again."
_WRITE_CUT_OFF = f"This call was interrupted before it returned. {_UNKNOWN}"
_NOT_APPLIED = "This call was interrupted, and a check showed that it did not take effect."
_APPLIED = "This call took effect, as a check showed. Its own result was lost."
_TRUNCATED = "[The call succeeded. Its result was too large, and is cut off here.]"

# What settles a call, weakest first. The first of the strongest kind stands.
_DECIDED, _RECEIPT, _SUCCESS = 1, 2, 3


def explain(classification: Mapping[str, Any]) -> str:
    """The safe message, and those wrong fields that it does not name itself."""
    message: str = classification.get("safe_message") or "The call failed."
    fields = classification.get("fields") or ()
    if all(name in message for name in fields):
        return message
    return f"{message}\nMissing or invalid fields: {', '.join(fields)}"


class Outcome:
    """Gathers the events of one call."""

    __slots__ = (
        "asked",
        "attempts",
        "call",
        "classification",
        "decided",
        "failure",
        "rank",
        "settlement",
        "statuses",
        "twin",
    )

    def __init__(self, call: Call) -> None:
        self.call = call
        self.twin: Outcome | None = None  # the next call of this step that has the same id
        self.asked = self.decided = False
        self.attempts = self.rank = 0
        self.statuses: dict[int, AttemptStatus] = {}  # by attempt, and by the same rules as in the state
        self.settlement: Told | None = None
        self.failure: Told | None = None
        self.classification: Mapping[str, Any] = {}

    def started(self, event: Told) -> None:
        self.attempts = event.facts.get("attempt") or self.attempts + 1
        self.statuses[self.attempts] = "open"
        self.failure = None

    def succeeded(self, event: Told) -> None:
        self._settle(event, _SUCCESS)

    def failed(self, event: Told) -> None:
        if self._attempt_of(event) >= self.attempts:
            self.failure, self.classification = event, {}

    def classified(self, failure: Told, classification: Mapping[str, Any]) -> None:
        if failure is self.failure:
            self.classification = classification
        attempt = self._attempt_of(failure)
        # Only a receipt ends a doubt, and no report of a failure undoes a receipt.
        if self.statuses.get(attempt) not in ("doubtful", "not_applied"):
            self.statuses[attempt] = "doubtful" if classification.get("outcome_unknown") else "failed"

    def checked(self, event: Told) -> None:
        if event.data.get("outcome") == "applied":
            self._settle(event, _RECEIPT)
        elif not event.late and (attempt := self._attempt_of(event)) in self.statuses:
            self.statuses[attempt] = "not_applied"

    def _is_unresolved(self, effect: str | None) -> bool:
        """Whether some attempt has no known end."""
        cleared = 0
        if effect == "idempotent_write":  # its attempts share one id, so a receipt speaks for those before
            cleared = max((n for n, status in self.statuses.items() if status == "not_applied"), default=0)
        return any(n > cleared and status in ("open", "doubtful") for n, status in self.statuses.items())

    def approval_requested(self, event: Told) -> None:
        self.asked = True

    def decision_recorded(self, event: Told) -> None:
        self.decided = True
        if event.data.get("decision") != "approve":
            self._settle(event, _DECIDED)

    def _settle(self, event: Told, rank: int) -> None:
        if rank > self.rank:
            self.settlement, self.rank = event, rank

    def _attempt_of(self, event: Told) -> int:
        return event.facts.get("attempt") or event.data.get("attempt") or self.attempts or 1

    def answer(self, tool: Mapping[str, Any], observed: bool) -> Answer:
        unresolved = self._is_unresolved(tool.get("effect"))
        unknown = unresolved and tool.get("effect") != "read"
        if self.settlement:
            return self._settled(self.settlement, unknown)
        if self.failure:
            return self._failed(self.failure, unknown, observed)
        if unknown:
            return Answer(_WRITE_CUT_OFF, True)
        if self.attempts:
            return Answer(_READ_CUT_OFF if unresolved else _NOT_APPLIED, True)
        if (self.asked or tool.get("needs_approval")) and not self.decided:
            return Answer(_AWAITING, True)
        # An observed run need not record its starts, so a missing one proves nothing.
        if observed:
            return Answer(_READ_CUT_OFF if tool.get("effect") == "read" else _WRITE_CUT_OFF, True)
        return Answer(_NOT_STARTED, True)

    def _settled(self, event: Told, unknown: bool) -> Answer:
        data = event.data
        if data.get("decision") == "reject":
            text = "This call was rejected" + (f": {data['reason']}" if data.get("reason") else ".")
            return Answer(f"{text}\n{_UNKNOWN}" if unknown else text, True)
        result = data.get("result")
        if data.get("truncated"):
            result = f"{as_text(result)}\n{_TRUNCATED}"
        elif result is None and self.rank == _RECEIPT:
            result = _APPLIED
        return Answer(result, False, data.get("raw"), event.seq)

    def _failed(self, event: Told, unknown: bool, observed: bool) -> Answer:
        data = event.data
        if observed and (data.get("seen") is not None or data.get("raw") is not None):
            return Answer(data.get("seen") or "", True, data.get("raw"), event.seq)
        is_cleared = self.statuses.get(self._attempt_of(event)) == "not_applied"
        if self.classification.get("outcome_unknown") and is_cleared and not unknown:
            return Answer(_NOT_APPLIED, True)
        text = explain(self.classification)
        return Answer(f"{text}\n{_UNKNOWN}" if unknown and _DOUBT not in text else text, True)
