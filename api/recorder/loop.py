"""The rest of an agent's loop: running what the model asked for, and ending the run."""

from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from firstcause.api.drafts import Batch, each_of, message_event, plain
from firstcause.api.recorder.answers import check_answered, check_finished, is_turn_paused, newest_reply
from firstcause.api.recorder.calls import RUNNABLE, run_call
from firstcause.api.recorder.context import named_in
from firstcause.api.recorder.failures import Error, failed_event
from firstcause.api.recorder.hold import HeldRun
from firstcause.api.recorder.outcomes import Cancelled, Failed, Paused, Rejected, Stopped, could_not_go_on
from firstcause.api.recorder.receipts import needing_a_person, settle, settle_call, waiting_calls
from firstcause.api.recorder.screening import screen
from firstcause.api.recorder.steps import Plan, Together
from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused, Unavailable
from firstcause.eventstore.stored import Event
from firstcause.projections.decide import INTENTS
from firstcause.projections.views import Next, State

_LAST_ANSWER: Any = object()
_MESSAGES_LOOKED_AT = 20
_NOTHING_TO_RUN = {
    "code": "unknown_method",
    "not_applied": True,
    "message": "The call was approved, but its tool has no function: supply its result, or reject it.",
}


def run_tools(held: HeldRun, *, parallel: bool = False) -> Plan[bool]:
    """Does all that the log leaves open but asking the model. True if it is then the model's turn.

    Raises `Paused`, `Cancelled` or `Failed` after letting go of the run.
    """
    if held.was_complete:
        return False
    with held.ending_on_a_stop():
        held.check()
        state = held.journal.state()
        if not state.next:
            return is_turn_paused(held)
        while calls := [each for each in state.next if each.tool_call_id]:
            stops = yield from _run_all(held, calls, parallel)
            for stop in stops:
                if isinstance(stop, Failed):
                    if held.is_cancelled():
                        held.check()
                    held.close(failed_event(held, stop, None))
                    raise stop
            held.check()
            for stop in stops:
                if isinstance(stop, Paused) and stop.run_id != held.run_id:
                    raise stop
            if not stops:
                break
            before, state = state, held.journal.state()
            if waiting := needing_a_person(held, state.next):
                raise Paused(held.run_id, waiting)
            # A person may have answered while the other calls ran. If nothing happened, nothing will.
            if state.seq == before.seq:
                raise stops[0]
        return True


def _run_all(held: HeldRun, calls: list[Next], parallel: bool) -> Plan[list[Stopped]]:
    stops = []
    if parallel and len(calls) > 1:
        plans = [_run_one(held, call) for call in calls]
        together = (yield Together(plans, lambda: held.cancel("interrupt"))).result()
        for ended in together:
            ended.raise_interruption()
        stops = [ended.result() for ended in together]
    else:
        for call in calls:
            stops.append((yield from _run_one(held, call)))
            if isinstance(stops[-1], Failed):
                break
    return [stop for stop in stops if stop]


def _run_one(held: HeldRun, due: Next) -> Plan[Stopped | None]:
    """None if the model can be told how the call ended."""
    call_id, name = due.tool_call_id or "", due.tool or ""
    tool = held.tools.get(name)
    if due.action == "query_receipt" and not (yield from settle_call(held, call_id, due.step)):
        return Paused(held.run_id, [due])
    call = held.journal.call(call_id, due.step)
    if not (call.attempts or call.answer_seq or call.ambiguous):
        arguments = named_in(held, call.named_seq, call_id)[0].get("arguments")
        event = screen(held, call.step, call_id, name, arguments)
        if event and (event["type"] == "tool.failed" or (call.action == "run_tool" and not call.decision)):
            held.tell(event)
            call = held.journal.call(call_id, due.step)
    if call.action in RUNNABLE and not (tool and tool.function):
        if tool is None or call.started_at:
            detail = f"call {call_id} is due, and this worker has no function for {name}"
            raise Refused("invalid_request", detail)
        # An approved call takes no other decision, and a failed one does.
        failure = {"type": "tool.failed", "step": call.step, "tool_call_id": call_id}
        held.tell(failure | {"data": {"error": _NOTHING_TO_RUN}})
        call = held.journal.call(call_id, due.step)
    try:
        yield from run_call(held, call, _function_of(tool))
    except Rejected:
        return None
    except Failed as failed:
        return None if failed.to_model else failed
    except Paused as paused:
        return paused
    return None


def _function_of(tool: Any) -> Any:
    return lambda call: tool.call(call.arguments, call.operation_id)


def say(held: HeldRun, content: Any, *, role: str = "user", message_id: str | None = None) -> Event:
    """Adds a message, unless it is a retry of one in the log. It decides nothing."""
    repeats = False
    if role == "user" and message_id is None:
        said = held.journal.events(type="message.added", last=_MESSAGES_LOOKED_AT)
        newest = next((each for each in reversed(said) if each.data.get("role") == "user"), None)
        if newest and codec.canonical(newest.data.get("content")) == codec.canonical(
            codec.json_safe(content)
        ):
            if held.journal.state().next:
                return newest
            repeats = True
    return held.tell(message_event(content, role, message_id, repeats=repeats))[0]


def append(held: HeldRun, events: Batch) -> list[Event]:
    """Appends any events, such as your own `x.*`, with this worker's epoch."""
    batch = [plain(event) for event in each_of(events)]
    for event in batch:
        if event.get("type") in ("receipt.checked", "tool.failed") and held.is_running(
            event.get("tool_call_id")
        ):
            raise Refused("run_held", f"this worker is still running call {event['tool_call_id']}")
    if not batch:
        return []
    asks_leave = any(event.get("type") in INTENTS for event in batch)
    return held.intend(*batch) if asks_leave else held.journal.tell(*batch)


def state(held: HeldRun) -> State:
    return held.journal.state()


def transcript(held: HeldRun, format: str = "openai", *, last_steps: int | None = None) -> dict[str, Any]:
    return held.journal.ask(lambda: held.store.transcript(held.run_id, format, last_steps=last_steps))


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
        answers = held.journal.ask(lambda: [each.data.get("output") for each in islice(ends(), 1)])
        return next(iter(answers), None)
    with held.ending_on_a_stop():
        held.refresh()
        if waiting := (yield from settle(held)):
            raise Paused(held.run_id, waiting)
        held.check()
        if due := _writes_due(held):
            raise not_run(due[0])
        if output is _LAST_ANSWER or stop_reason is None:
            reply = newest_reply(held)
            if stop_reason is None:
                check_finished(held, reply)
                if output is _LAST_ANSWER:
                    check_answered(held, reply)
            last = reply.data if reply else {}
            output = last.get("content") if output is _LAST_ANSWER else output
            stop_reason = stop_reason or last.get("finish_reason") or "completed"
        held.close({"type": "run.completed", "data": {"output": output, "stop_reason": stop_reason}})
        if held.lost:
            held.check()
        return output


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


def not_run(due: Next) -> Refused:
    return Refused("invalid_request", f"call {due.tool_call_id} has not run: call run_tools first")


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
    """Records why a `with` block ended, unless the log has it or the store itself said no."""
    try:
        with suppress(Unavailable):  # logged, and the block's own exception says more
            if (
                held.closed
                or error is None
                or could_not_go_on(error)
                or isinstance(error, Refused | Unavailable)
            ):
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
