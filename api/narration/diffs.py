"""How the calls of two runs differ, in words."""

from firstcause.projections.diff.views import CallOutcome, CallPair, Diff

_OUTCOMES: dict[CallOutcome, str] = {
    "succeeded": "succeeded",
    "failed": "failed",
    "rejected": "was rejected",
    "supplied": "was answered by a person",
    "unknown": "has no known outcome",
    "not_run": "did not run",
}
NO_DIVERGENCE = "The two runs make the same calls, apart from wording and ids."
NO_LONE_WRITE = "No write took effect in one run alone."


def caveat_of(diff: Diff) -> str | None:
    """An import knows no tool for a read unless the policy names it."""
    tools = {call.tool: call.effect for pair in diff.pairs for call in (pair.call, pair.other) if call}
    if diff.first_write is None or len(tools) < 2 or "read" in tools.values():
        return None
    return "Every tool here counts as a write. Declare the reads, in the policy if the runs are imported."


def outcome_words(outcome: CallOutcome) -> str:
    return _OUTCOMES[outcome]


def pair_words(diff: Diff, pair: CallPair) -> str:
    call, other = pair.call, pair.other
    if call is None or other is None:
        run_id, lone = (diff.run_id, call) if call else (diff.other_id, other)
        assert lone
        return f"only {run_id} calls {lone.tool} here, at its step {lone.step}"
    which = f"{call.tool} at step {call.step}"
    match pair.relation:
        case "arguments":
            return f"{which} differs in {', '.join(pair.fields) or 'its arguments'}"
        case "outcome":
            return f"{which} {_OUTCOMES[call.outcome]}, and in {diff.other_id} it {_OUTCOMES[other.outcome]}"
        case "moved":
            return f"{which} comes in another order in {diff.other_id}, at its step {other.step}"
    return f"{which} is made more often in one run"
