"""Actions, statuses and errors in plain words."""

from firstcause.api.narration.events import Tone
from firstcause.projections.causes.views import ExplainedError
from firstcause.projections.run.views import Next, NextAction, RunSummary, State

_ADVICE: dict[NextAction, str] = {
    "call_model": "ask the model",
    "run_tool": "run the tool",
    "await_decision": "a person must approve it, reject it or supply its result",
    "retry_read": "try again: it changes nothing, so a retry is safe",
    "retry_write": "send the write again, with the same operation id",
    "fix_argument": "correct the arguments: the same ones will fail again",
    "request_access": "get access or new credentials, then try again",
    "query_receipt": "check with the service whether it took effect: do not send it again before that",
    "try_other_source": "look for the data elsewhere",
    "regenerate_with_schema": "ask again for output that fits the schema",
    "reduce_context": "shorten the context, then ask again",
    "human": "a person must look at this: no automatic step is safe",
    "stop": "nothing: it was stopped on purpose",
}
_TONES: dict[str, Tone] = {"completed": "good", "failed": "bad", "waiting": "warn", "cancelled": "warn"}
_RUN_ERRORS = {
    "run.failed": "the run failed",
    "run.cancelled": "the run was cancelled",
    "run.halted": "the run was halted",
    "resume.refused": "a resume was refused",
}


def advice(action: NextAction) -> str:
    return _ADVICE[action]


def next_words(next: Next) -> str:
    if next.tool_call_id is None:
        return f"{advice(next.action)} (step {next.step})"
    return f"{next.tool or 'a tool'} (step {next.step}, call {next.tool_call_id}): {advice(next.action)}"


def status_words(run: RunSummary | State) -> str:
    """The status, with what a person should know beside it."""
    # The store cannot tell whether a run that it only observes still goes on, and most have long ended.
    status = "no end recorded" if (run.mode, run.status) == ("observed", "running") else run.status
    notes = []
    if isinstance(run, RunSummary):
        if run.abandoned:
            notes.append("worker died")
        if run.undecided and run.status != "cancelled":
            notes.append(f"{counted(run.undecided, 'call')} to decide")
        elif run.status == "waiting":
            notes.append("halted")
        elif run.needs_person and not (run.held or run.undecided):
            notes.append("write to settle")
        if run.needs_adoption:
            notes.append("needs adoption")
    elif run.halted:
        notes.append("halted")
    elif run.stop_reason:
        notes.append(run.stop_reason)
    if isinstance(run, State) and run.newer_event:
        notes.append("has events of a newer release")
    if run.erased:
        notes.append("erased")
    if run.legal_hold:
        notes.append("legal hold")
    return f"{status} ({', '.join(notes)})" if notes else status


def status_tone(run: RunSummary | State) -> Tone:
    return "bad" if isinstance(run, RunSummary) and run.abandoned else _TONES.get(run.status, "plain")


def error_title(error: ExplainedError) -> str:
    if error.type in _RUN_ERRORS:
        return _RUN_ERRORS[error.type]
    if error.type == "write.repeated":
        return f"{error.tool or 'a write'} took effect twice at step {error.step}"
    what = (error.tool or "a tool") if error.type == "tool.failed" else "the model call"
    if error.inner_tool:
        what = f"{error.inner_tool} (through {what})"
    return f"{what} failed" + ("" if error.step is None else f" at step {error.step}")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
