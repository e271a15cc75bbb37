"""Puts evidence into words. A value is quoted only where redaction would leave it alone."""

from firstcause.projections.causes.failures import CallContent, Failure, Reason
from firstcause.projections.causes.identifiers import values_used
from firstcause.projections.causes.views import Link
from firstcause.projections.secrets.redaction import REDACTED, redact, redact_text

_MAX_SHOWN = 120

REASONS: dict[Reason, tuple[Link, str]] = {
    "declared": ("declared", "it was recorded with {cause} as its cause"),
    "run_cancelled": ("cancellation", "it only reports being cancelled, and the run was cancelled"),
    "torn_down": ("cancellation", "it only reports being cancelled, and {cause} came in the same step"),
    "same_call": ("repeat", "a repeat: the same call failed before, with no success between"),
    "same_arguments": ("repeat", "a repeat: the same tool and arguments as {cause}, with no success between"),
    "same_error": ("repeat", "a repeat: the same error as {cause}, with no success between"),
    "same_refusal": ("repeat", "a repeat: the same call still lacks its decision"),
    "bad_value": ("bad_value", "it uses {value}, carried on from {cause}"),
    "same_signal": ("run_end", "the run failed with the same signal as {cause}"),
    "fail_run": ("run_end", "{cause} was not recovered, and that tool's errors fail the run"),
    "newest": (
        "run_end",
        "{cause} was the newest unrecovered error when the run failed; nothing else links them",
    ),
}


class Wording:
    def __init__(self) -> None:
        self._harmless: dict[CallContent, set[str]] = {}

    def evidence(self, failure: Failure, cause: Failure, reason: Reason) -> str:
        value = "an identifier"
        if failure.carried is not None and failure.call and cause.call:
            if name := cause.call.blank_ids.get(failure.carried):
                return f"it still has no real {_short(name)}, which was lacking in {_named(cause)}"
            value = self._shown(failure.carried, cause.call, failure.call)
            if failure.call.operation == cause.call.operation:
                return f"another try with {value}, after {_named(cause)}"
        return REASONS[reason][1].format(cause=_named(cause), value=value)

    def note(self, failure: Failure) -> str:
        used = "an identifier"
        if failure.call and failure.unsourced:
            used = ", ".join(self._shown(value, failure.call) for value in failure.unsourced[:3])
        verb = "appear" if len(failure.unsourced) > 1 else "appears"
        return f"{used} {verb} nowhere earlier in the run: the plan rested on data that was never fetched"

    def _shown(self, value: str, source: CallContent, *users: CallContent) -> str:
        harmless = all(value in self._harmless_values(call) for call in (source, *users))
        return f'{_short(source.identifiers[value])} "{_short(value) if harmless else REDACTED}"'.lstrip()

    def _harmless_values(self, call: CallContent) -> set[str]:
        # Whether a value is a credential may rest on the name it goes under, at any depth.
        if call not in self._harmless:
            redacted = redact(call.arguments)
            self._harmless[call] = values_used(redacted)
        return self._harmless[call]


def inner_tool_of(failure: Failure) -> str | None:
    inner = failure.call.operation[1] if failure.call else None
    return inner and _short(inner)


def _short(text: str) -> str:
    text = redact_text(text)
    return text if len(text) <= _MAX_SHOWN else text[: _MAX_SHOWN - 1] + "…"


def _named(failure: Failure) -> str:
    event = failure.event
    where = "" if event.step is None else f" at step {event.step}"
    match event.type:
        case "tool.failed":
            return f"the failure of {inner_tool_of(failure) or _short(event.tool or 'a tool')}{where}"
        case "model.failed":
            return f"the failure of {_short(event.provider or 'the model')}{where}"
        case "run.failed":
            return "the run's failure"
        case "run.cancelled":
            return "the run's cancellation"
    return "the refused resume"
