"""What becomes of a failure that the policy will not retry: back to the model, or the end of the run."""

from collections.abc import Sequence
from typing import Any

from firstcause.eventstore.errors import Refused
from firstcause.eventstore.signals import Signal
from firstcause.eventstore.stored import Event
from firstcause.projections.classification import signal_of
from firstcause.projections.drafts import Sent
from firstcause.projections.run.views import CallState
from firstcause.recorder.error_results import ErrorResult
from firstcause.recorder.held_run import HeldRun
from firstcause.recorder.outcomes import Failed, classification_in

Error = BaseException | Signal | dict[str, Any]

_NOT_APPLIED = "The call failed, and a check showed that it did not take effect."
_DOUBT = "may have taken effect"


def signal_for(error: Error) -> Any:
    if isinstance(error, ErrorResult):
        return error.signal
    return signal_of(error) if isinstance(error, BaseException) else error


def record_failure(
    held: HeldRun, event: dict[str, Any], error: Error, along: Sequence[Sent] = ()
) -> list[Event]:
    """The failure and its classification. One too large to store keeps its class alone."""
    data = event.get("data", {})
    try:
        return held.journal.record(*along, event | {"data": data | {"error": signal_for(error)}})
    except Refused as refusal:
        if refusal.code != "too_large":
            raise
    kind = f"{type(error).__module__}.{type(error).__qualname__}"
    small = {name: value for name, value in data.items() if name != "partial"}
    return held.journal.record(*along, event | {"data": small | {"error": {"exception": kind}}})


def failure_of(held: HeldRun, call: CallState) -> Failed:
    assert call.answer_seq
    failure = held.journal.at(call.answer_seq)
    verdict = classification_in(held.journal.at(call.answer_seq + 1))
    if verdict.action == "query_receipt" and call.action != "query_receipt":
        settled = {"action": "human", "outcome_unknown": False, "safe_message": _NOT_APPLIED}
        verdict = verdict.model_copy(update=settled)
    elif call.unsettled_attempt and _DOUBT not in verdict.safe_message:
        doubt = f"{verdict.safe_message} An attempt {_DOUBT}: do not report it as done or as failed."
        verdict = verdict.model_copy(update={"outcome_unknown": True, "safe_message": doubt})
    if _is_the_models_mistake(failure):
        if _mistaken_steps(held, call) < verdict.max_attempts:
            return Failed(held.run_id, failure.id, verdict, "invalid_arguments", to_model=True)
        return Failed(
            held.run_id, failure.id, verdict.model_copy(update={"action": "human"}), "invalid_arguments"
        )
    to_model = call.on_error == "return-to-model" or bool((failure.data.get("error") or {}).get("is_result"))
    return Failed(held.run_id, failure.id, verdict, "tool_failed", to_model)


def _is_the_models_mistake(failure: Event) -> bool:
    in_arguments = (failure.data.get("error") or {}).get("phase") == "arguments"
    return not failure.facts.get("unknown") and (
        in_arguments or failure.facts.get("action") == "regenerate_with_schema"
    )


def _mistaken_steps(held: HeldRun, call: CallState) -> int:
    """Each correction is a new call, so the budget is counted over the log, where a resume finds it too.

    It starts again when the tool succeeds in an earlier step, or a message comes. Names of no tool share one.
    """
    journal = held.journal
    same = {"tool": call.tool} if call.tool in held.tools else {}
    marks = [journal.newest("message.added"), journal.newest("tool.succeeded", **same)]
    since = max((mark.seq for mark in marks if mark), default=0)
    failures = journal.events(type="tool.failed", after_seq=since, **same)
    return len({call.step} | {each.step for each in failures if _is_the_models_mistake(each)})


def failed_event(held: HeldRun, error: Error | None, stop_reason: str | None) -> dict[str, Any]:
    if not (isinstance(error, Failed) and error.run_id == held.run_id):
        data = {"error": error and signal_for(error), "stop_reason": stop_reason or "error"}
        return {"type": "run.failed", "data": data}
    kind = "model.failed" if error.stop_reason == "model_failed" else "tool.failed"
    recent = held.journal.events(type=kind, last=100)
    signal = next((each.data.get("error") for each in recent if each.id == error.event_id), None)
    data = {"error": signal or signal_of(error), "stop_reason": stop_reason or error.stop_reason}
    return {"type": "run.failed", "caused_by": error.event_id, "data": data}
