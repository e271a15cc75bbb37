"""The ways in which a worker ends its part of a run."""

from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from firstcause.eventstore.errors import Refused, Unavailable
from firstcause.projections.drafts import plain
from firstcause.projections.providers.finishes import is_complete
from firstcause.projections.run.views import Next
from firstcause.recorder.answers import check_answered, check_finished, newest_reply
from firstcause.recorder.failures import Error, failed_event
from firstcause.recorder.held_run import HeldRun
from firstcause.recorder.outcomes import Cancelled, Paused, could_not_go_on
from firstcause.recorder.receipts import settle, waiting_calls
from firstcause.recorder.replies import Reply
from firstcause.recorder.steps import Plan
from firstcause.recorder.tool_calls import not_run
from firstcause.recorder.turns import response_event

_LAST_ANSWER: Any = object()


def complete(held: HeldRun, output: Any = _LAST_ANSWER, *, stop_reason: str | None = None) -> Plan[Any]:
    """Ends the run, and returns its output: by default the model's last answer.

    Raises `Paused` rather than drop a call that waits or a write of unknown outcome, and `Refused` rather
    than drop a write that `run_tools` would make. Without a `stop_reason`, it raises `Failed` after a reply
    that is still to be continued.
    """
    if held.was_complete:
        # A message that is delivered again gets its own answer, whatever has been said since.
        since: dict[str, Any] = {"after_seq": held.retried_seq} if held.retried_seq else {"last": 1}
        ends = partial(held.store.events, held.run_id, type="run.completed", exact=True, **since)
        answers = held.journal.retrying(lambda: [each.data.get("output") for each in islice(ends(), 1)])
        return next(iter(answers), None)
    with held.ending_on_a_stop():
        if completed := (yield from complete_at_once(held, output, stop_reason)):
            return completed["output"]
        held.refresh()
        if waiting := (yield from settle(held)):
            raise Paused(held.run_id, waiting)
        held.check()
        if due := _writes_due(held):
            raise not_run(due[0])
        reply = None
        if output is _LAST_ANSWER or stop_reason is None:
            reply = newest_reply(held)
            if stop_reason is None:
                check_finished(held, reply)
                if output is _LAST_ANSWER:
                    check_answered(held, reply)
        event = _completion(reply.data if reply else {}, output, stop_reason)
        held.close(event)
        if held.lost:
            held.check()
        return event["data"]["output"]


def complete_at_once(
    held: HeldRun,
    output: Any = _LAST_ANSWER,
    stop_reason: str | None = None,
    *,
    unstored: Reply | None = None,
) -> Plan[dict[str, Any] | None]:
    """`complete` with no read, where the model has just answered. Returns what it stored, if anything.

    An answer that is still `unstored` shares the commit. After None, it is still not stored.
    """
    if unstored is None:
        reply, seen_seq = held.journal.final_reply() or (None, None)
        response, answer = None, reply.data if reply else {}
    elif unstored.tool_calls:
        return None
    else:
        response = plain(response_event(unstored))
        answer, seen_seq = response["data"], held.journal.seq_of_open_request(unstored.step)
    if seen_seq is None or not is_complete(answer.get("finish_reason")):
        return None
    event = _completion(answer, output, stop_reason)
    return event["data"] if (yield from held.close_unless_moved(event, seen_seq, response)) else None


def _completion(last: dict[str, Any], output: Any, stop_reason: str | None) -> dict[str, Any]:
    """`last` is the data of the model's last reply."""
    output = last.get("content") if output is _LAST_ANSWER else output
    stop_reason = stop_reason or last.get("finish_reason") or "completed"
    return {"type": "run.completed", "data": {"output": output, "stop_reason": stop_reason}}


def _writes_due(held: HeldRun) -> list[Next]:
    """A tool without a function is a framework's to run, and a framework may mean to drop its call."""
    own = {name for name, tool in held.tools.items() if tool.function}
    return [
        each
        for each in (held.journal.state().next if own else ())
        if each.tool in own
        and each.action in ("run_tool", "retry_write")
        and held.journal.call(each.tool_call_id or "", each.step).effect != "read"
    ]


def fail(held: HeldRun, error: Error | None = None, *, stop_reason: str | None = None) -> None:
    """Ends the run as failed, unless it was cancelled first. It can be resumed."""
    if not held.closed:
        held.close(None if held.is_cancelled() else failed_event(held, error, stop_reason))


def cancel(held: HeldRun, reason: str = "user", *, actor: str | None = None) -> None:
    """Stops the run and its children, and lets go once no write is in flight."""
    held.cancel(reason, actor)
    held.close()


def pause(held: HeldRun) -> list[Next]:
    """Lets go of the run, and returns the calls that need a person."""
    held.close()
    return waiting_calls(held)


def close(held: HeldRun) -> None:
    """Lets go of the run, as it stands."""
    held.close()


def leave(held: HeldRun, error: BaseException | None) -> None:
    """Ends a `with` block: records its exception, if any, and lets go.

    An exception that the log has, or that came from the store itself, is not recorded.
    """
    try:
        with suppress(Unavailable):  # logged, and the block's own exception says more
            if held.closed or error is None or could_not_go_on(error):
                return
            if isinstance(error, Unavailable):
                held.stays_ready = True
                return
            # The next worker would be refused in the same way, so a person must hear of it.
            if isinstance(error, Refused) and (held.assignment is None or held.parent or held.lost):
                return
            if isinstance(error, Cancelled):
                held.cancel(error.reason)
            elif not isinstance(error, Exception):
                if not (isinstance(error, SystemExit) and not error.code):
                    held.cancel("interrupt")
            else:
                fail(held, error)
    finally:
        held.close()
