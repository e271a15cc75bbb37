"""The words in which the gate tells a model why its call was not forwarded, and what to do."""

from firstcause.integrations.mcp.calls import Call
from firstcause.integrations.mcp.replies import Answer, as_text, is_question, is_tool_result
from firstcause.integrations.mcp.runs import Runs, Standing

_NOT_MADE = "This call has not been made."


def overtaken() -> Answer:
    return Answer("busy", f"{_NOT_MADE} Equal calls keep coming before it. Try again in a while.")


def still_running(run_id: str) -> Answer:
    text = f"{_NOT_MADE} An earlier call of this tool, run {run_id}, has not ended. Try again in a while."
    return Answer("busy", text, run_id)


def outcome_unknown(run_id: str) -> Answer:
    text = (
        f"{_NOT_MADE} An earlier call of this tool, run {run_id}, may or may not have taken effect. "
        "No call of it goes through until a receipt or a person has settled that. Do not work around this."
    )
    return Answer("outcome_unknown", text, run_id)


def waiting(run_id: str) -> Answer:
    text = (
        f"{_NOT_MADE} It waits for a person's approval, as run {run_id}. "
        "Once that is given, make the same call again, and it will run once."
    )
    return Answer("waiting", text, run_id)


def rejected(run_id: str, reason: str | None) -> Answer:
    text = f"A person rejected this call{f': {reason}' if reason else ''}. It has not been made."
    return Answer("rejected", text, run_id)


def how_to_allow(run_id: str) -> str:
    return (
        "Do not reword it or work around this. "
        f"If it is meant to happen again, a person must approve run {run_id}. Then make the same call again."
    )


def from_earlier(
    runs: Runs, earlier: Standing, call: Call, advice: str, overwriter: str | None = None
) -> Answer:
    """Answers a call with what became of an equal one. After an `overwriter`, that is no success."""
    data = runs.answer(earlier)
    result, why = data.get("result"), "repeat"
    text = f"This call was not sent again. It equals run {earlier.run_id}, "
    text += f"which {fate(earlier, result, overwriter)}."
    if earlier.call.settled == "supplied":
        why, text = "supplied", "This call was not made. A person has answered it instead."
    else:
        text += f" {_what_is_left_undone(runs, earlier, call)}"
    text = f"{text} {advice}".rstrip()
    by_receipt = "outcome" in data
    if is_tool_result(result) and not (by_receipt or overwriter):
        return Answer(why, f"{text} That result follows.", earlier.run_id, result)
    said = data.get("error", {}).get("message") or (None if is_question(result) else result)
    if said is not None:
        text += (
            " The answer was too large to keep, and began:" if data.get("truncated") else " The answer was:"
        )
        text += f" {as_text(said['content'] if is_tool_result(said) else said)}"
    is_result = earlier.call.settled and not (overwriter or is_question(result) or call.tool.output_schema)
    return Answer(why, text, earlier.run_id, is_error=not is_result)


def waiting_as_a_repeat(runs: Runs, earlier: Standing, call: Call, run_id: str, overwriter: str) -> Answer:
    advice = f"This repeat waits for a person. {how_to_allow(run_id)}"
    return Answer("waiting", from_earlier(runs, earlier, call, advice, overwriter).text, run_id)


def fate(earlier: Standing, result: object, overwriter: str | None) -> str:
    if is_question(result):
        return "asked for input, and may have done part of its work"
    if not earlier.call.settled:
        return "failed, and may have taken effect all the same"
    if overwriter:
        return f"has already taken effect, though what it did may no longer hold after run {overwriter}"
    return "has already taken effect"


def _what_is_left_undone(runs: Runs, earlier: Standing, call: Call) -> str:
    """Equal calls may differ in a credential, or outside their key."""
    others = [] if earlier.run.erased else call.differences_from(runs.arguments(earlier))
    if others:
        return f"That run had other values of {', '.join(others)}, and this call's have not been applied."
    return "If anything has undone it since, it is still undone."
