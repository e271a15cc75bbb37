"""Logs what became of the calls that an agent's middleware kept from their tools."""

from collections.abc import Sequence
from itertools import takewhile

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from firstcause import Run
from firstcause.adapter import ErrorResult, known_next
from firstcause.integrations.langgraph.reviews import NOT_ALLOWED

_DISCARDED = "The agent went on without this call. It has not run."


def newest_calls_in(messages: Sequence[BaseMessage]) -> tuple[AIMessage | None, list[ToolMessage]]:
    """The newest reply that has calls, and the answers that follow it."""
    for at in reversed(range(len(messages))):
        if isinstance(reply := messages[at], AIMessage) and reply.tool_calls:
            following = takewhile(lambda each: not isinstance(each, AIMessage), messages[at + 1 :])
            return reply, [each for each in following if isinstance(each, ToolMessage)]
    return None, []


def record_answer(run: Run, message: ToolMessage, step: int | None, *, is_error: bool = False) -> None:
    """Unless the log has its own word on that call."""
    if not any(each.tool_call_id for each in known_next(run)):
        return
    action = _not_begun(run).get((step, message.tool_call_id))
    if action not in ("run_tool", "await_decision"):
        return
    # A call that needs approval cannot succeed without it.
    if is_error or action == "await_decision" or message.status == "error" or message.text == NOT_ALLOWED:
        _record_failure(run, message.tool_call_id, step, message.text)
    else:
        call = {"step": step, "tool_call_id": message.tool_call_id}
        run.append({"type": "tool.succeeded", **call, "data": {"result": message.content}})


def stop_waiting(run: Run) -> None:
    """For calls that no decision could make the agent run."""
    for (step, call_id), action in _not_begun(run).items():
        if action == "await_decision":
            _record_failure(run, call_id, step, _DISCARDED)


def _not_begun(run: Run) -> dict[tuple[int | None, str], str]:
    """What is due for each such call."""
    due = (each for each in run.state().next if each.attempt == 1)
    return {(each.step, each.tool_call_id): each.action for each in due if each.tool_call_id}


def _record_failure(run: Run, call_id: str, step: int | None, told: str) -> None:
    # Of all failures, only one of the arguments is known to come before any attempt.
    run.refuse_arguments(call_id, ErrorResult(told), step=step)
