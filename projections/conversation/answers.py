"""The one thing that the model is told of a call: where the state says it stands, in the log's words."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from firstcause.eventstore.stored import BareEvent, Event
from firstcause.projections.providers.history import Answer, Call
from firstcause.projections.providers.parts import Text, as_text, parts_of_result, with_attachments_shown
from firstcause.projections.run.evolve import reports_success
from firstcause.projections.run.next import Standing, standing_of, standing_without_start
from firstcause.projections.run.state import RunState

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
_CUT = "[The result is cut off here, after {:,} of its {:,} characters.]"
_INTERRUPTED = {
    "not_started": _NOT_STARTED,
    "awaiting_decision": _AWAITING,
    "cut_off": _READ_CUT_OFF,
    "not_applied": _NOT_APPLIED,
}


def with_edit_noted(content: Any, arguments: Mapping[str, Any] | None) -> Any:
    """What the model is told of a call to which a person gave these arguments. With None, `content`."""
    if arguments is None:
        return content
    note = f"A person changed the arguments of this call to {as_text(arguments)}."
    if parts_of_result(content):
        return [{"type": "text", "text": note}, *content]
    return f"{note}\n{as_text(content)}"


def explain(classification: Mapping[str, Any]) -> str:
    """The safe message, and those wrong fields that it does not name itself."""
    message: str = classification.get("safe_message") or "The call failed."
    fields = classification.get("fields") or ()
    if all(name in message for name in fields):
        return message
    return f"{message}\nMissing or invalid fields: {', '.join(fields)}"


@dataclass(slots=True, eq=False)
class Reports:
    """The content that the log holds about one call, from which its answer is worded."""

    step: int
    call: Call
    place: int
    """That of its reply among the conversation's turns."""
    result: Event | BareEvent | None = None
    decision: Event | BareEvent | None = None
    """One that answers in the tool's stead."""
    edit: Event | BareEvent | None = None
    """The decision with which a person gave it other arguments."""
    used_edit: Event | BareEvent | None = None
    failure: Event | BareEvent | None = None
    classification: Mapping[str, Any] = field(default_factory=dict)
    next_with_id: "Reports | None" = None
    """A later call of the step that has the same id. The state knows them as one ambiguous call."""
    is_first_with_id: bool = True
    is_whole: bool = False
    """Its tool's `max_result_chars` does not apply."""

    def add(self, event: Event | BareEvent) -> None:
        if reports_success(event):
            # The tool's own result is worth more than what a receipt found of it.
            if self.result is None or (self.result.type, event.type) == ("receipt.checked", "tool.succeeded"):
                self.result = event
        elif event.type == "tool.failed":
            if self.failure is None or _attempt_of(event) >= _attempt_of(self.failure):
                self.failure, self.classification = event, {}
        elif event.type == "decision.recorded" and event.facts["decision"] != "approve":
            self.decision = self.decision or event
        elif "edits" in event.facts:
            self.edit = event
        elif event.type == "decision.withdrawn" and event.facts.get("of") == "approval":
            self.edit = self.used_edit
        elif event.type == "tool.started":
            self.used_edit = self.edit

    def answer(self, state: RunState) -> Answer:
        answer = self._outcome(state)
        if self.edit is None:
            return answer
        return answer._replace(content=with_edit_noted(answer.content, self.edit.data["arguments"]))

    def _outcome(self, state: RunState) -> Answer:
        """A result settles its call whatever else happened, so the state is asked only without one."""
        if self.result:
            return self._result(self.result)
        tracked = state.find(self.call.id, self.step)
        failure = self.failure
        if tracked is None or not (self.is_first_with_id or failure):
            standing = standing_without_start(state, state.effect_of(self.call.name))
        else:
            standing = standing_of(state, tracked)
            if failure and not self.next_with_id and _attempt_of(failure) < tracked.newest_attempt:
                failure = None
        # A decision or a failure before any attempt shows that an observed call never started.
        reported = standing if tracked and tracked.attempts else Standing("not_started", False)
        if self.decision and self.decision.facts["decision"] == "supply":
            return self._result(self.decision)
        if self.decision:
            return _rejected(self.decision, reported.may_have_acted)
        if failure:
            return self._failed(failure, reported, state)
        if standing.may_have_acted:
            return Answer(_WRITE_CUT_OFF, True)
        return Answer(_INTERRUPTED.get(standing.stage) or explain({}), True)

    def _result(self, event: Event | BareEvent) -> Answer:
        data = event.data
        result = data.get("result") if self.is_whole else with_attachments_shown(data.get("result"))
        if result is not None and "max_chars" in event.facts and not self.is_whole:
            result = _cut(result, event.facts["max_chars"])
        if data.get("truncated"):
            result = f"{as_text(result)}\n{_TRUNCATED}"
        elif result is None and (event.type == "receipt.checked" or data.get("result_lost")):
            result = _APPLIED
        return Answer(result, False, data.get("raw"), event.seq)

    def _failed(self, failure: Event | BareEvent, standing: Standing, state: RunState) -> Answer:
        data = failure.data
        if not state.guarded and (data.get("seen") is not None or data.get("raw") is not None):
            return Answer(data.get("seen") or "", True, data.get("raw"), failure.seq)
        if self.classification.get("outcome_unknown") and standing == ("not_applied", False):
            return Answer(_NOT_APPLIED, True)
        text = explain(self.classification)
        return Answer(f"{text}\n{_UNKNOWN}" if standing.may_have_acted and _DOUBT not in text else text, True)


def _attempt_of(event: Event | BareEvent) -> int:
    attempt: int = event.facts.get("attempt", 0)
    return attempt


def _rejected(decision: Event | BareEvent, may_have_acted: bool) -> Answer:
    reason = decision.data.get("reason")
    text = "This call was rejected" + (f": {reason}" if reason else ".")
    return Answer(f"{text}\n{_UNKNOWN}" if may_have_acted else text, True)


def _cut(result: Any, limit: int) -> Any:
    """Attachments stay whole, since a piece of one is of no use."""
    parts = parts_of_result(result)
    if parts is None:
        text = as_text(result)
        return result if len(text) <= limit else f"{text[:limit]}\n{_CUT.format(limit, len(text))}"
    length = sum(len(part.text) for part in parts if isinstance(part, Text))
    if length <= limit:
        return result
    kept, room = [], limit
    for item, part in zip(result, parts, strict=True):
        if not isinstance(part, Text):
            kept.append(item)
        elif room > 0:
            kept.append({"type": "text", "text": part.text[:room]})
            room -= len(part.text)
    return [*kept, {"type": "text", "text": _CUT.format(limit, length)}]
