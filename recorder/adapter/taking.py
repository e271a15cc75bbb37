"""Takes a run for one invocation, with that invocation's message or decisions."""

import time
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

from firstcause.eventstore.errors import Refused
from firstcause.eventstore.events import new_event_id
from firstcause.projections.drafts import message_event
from firstcause.projections.run.views import Next, State
from firstcause.recorder import assignment
from firstcause.recorder.adapter.adapter import Adapter
from firstcause.recorder.adapter.invocation import Invocation
from firstcause.recorder.adapter.pauses import children_of
from firstcause.recorder.adapter.recording import Recording
from firstcause.recorder.adapter.run_log import EARLIER, WITH_DECISION, RunLog
from firstcause.recorder.adapter.sub_agents import ParentCall
from firstcause.recorder.awaiting import to_the_end
from firstcause.recorder.calls import RUNNABLE
from firstcause.recorder.keeper import POLL_S
from firstcause.recorder.opening import Opener, Options
from firstcause.recorder.outcomes import Paused
from firstcause.recorder.run import Run

_SHORT_RUN = 50
"""In events. A replica spares a worker reads, but making one begins by reading the whole run."""


async def take_run_async(adapter: Adapter, run_id: str | ParentCall, invocation: Invocation) -> Recording:
    return await to_the_end(
        partial(take_run, adapter, run_id, invocation), undo=lambda recording: recording.let_go()
    )


def take_run(adapter: Adapter, run_id: str | ParentCall, invocation: Invocation) -> Recording:
    """Starts the run or goes on with it. For a `ParentCall`, that is the call's next child run.

    A run that waits for a person, or has completed, is only read. Raises `Cancelled` or `Refused`, and
    `Paused` if the run is halted.
    """
    adapter.join_a_replay()
    options = {
        "agent": invocation.agent,
        **adapter.options,
        "tools": invocation.tools,
        "system": invocation.system,
    }
    give_up_at = time.monotonic() + options.pop("wait_s", 0)
    while True:
        try:
            if not isinstance(run_id, ParentCall):
                return _open(adapter, run_id, invocation, options)
            inherited = {key: options[key] for key in options.keys() - {"parent", "deadline"}}
            inherited["agent"] = invocation.agent
            if adapter is run_id.adapter:  # it is the parent's, which covers the child
                inherited.pop("budget", None)
            child = run_id.call.child(run_id.name_for(invocation.agent), **inherited)
            return _prepared(adapter, child, invocation, known=None, is_retry=None)
        except Refused as refusal:
            # The invocation is judged afresh each time: the holder may have been granting the same one.
            if refusal.code != "run_held" or time.monotonic() >= give_up_at:
                raise
            time.sleep(POLL_S)


def _open(adapter: Adapter, run_id: str, invocation: Invocation, options: dict[str, Any]) -> Recording:
    job = assignment.current.get()
    if job and job.run_id == run_id and (ignored := job.options.keys() & {"tools", "system"}):
        raise Refused("invalid_request", f"{min(ignored)}: give it to the recorded agent, not to the worker")
    log = adapter.log_of(run_id, invocation.known_log)
    if log.message is None and invocation.message is None:
        raise Refused("not_found", f"there is no run {run_id} to go on with, and no message to start it")
    if invocation.message_id is None:
        invocation = replace(invocation, message_id=invocation.implied_id(log))
    decisions = invocation.decisions(log)
    is_other = invocation.message is not None and not log.may_hold(invocation.message, invocation.message_id)
    if log.events and (decisions or is_other) and not _is_cancelled(state := _state_of(adapter, log)):
        due = [each for each in state.next if each.tool_call_id]
        if is_other and state.next_message and state.status != "running":
            pass  # the store drops what the stopped turn left undone
        elif is_other:
            _check_nothing_is_dropped(adapter, run_id, due, decisions)
        else:
            _check_no_withdrawal_is_undone(log, due, decisions)
            _decide_all(adapter, run_id, due, decisions, invocation.with_decisions, options)
    # Decisions go with the turn that asked for them, whatever message is sent along.
    delivers = invocation.message is not None and (is_other or not decisions)
    said = {"message": invocation.message, "message_id": invocation.message_id} if delivers else {}
    opener = Opener(adapter.store, run_id, options | said)
    opener.takes_queued = False  # a framework must be given its message
    opener.own_instructions = adapter.sends_own_instructions
    opener.is_known_to_exist = bool(log.events)
    opener.with_message = _before_the_message(invocation, log)
    try:
        run = Run(opener.start_or_resume((), take_over=False, delivers=True))
    except Paused as paused:
        if paused.halted:
            raise
        return Recording(
            adapter,
            run_id,
            None,
            adapter.log_of(run_id, log),
            paused.calls,
            is_retry=invocation.message is not None,
        )
    return _prepared(
        adapter, run, invocation, log, opener.is_retry or (invocation.message is not None and not delivers)
    )


def _state_of(adapter: Adapter, log: RunLog) -> State:
    last = log.events[-1]
    return log._spare.state_at(last.hash) or adapter.store.state(last.run_id)


def _check_no_withdrawal_is_undone(log: RunLog, due: list[Next], decisions: list[Any]) -> None:
    """A framework's saved state says "approved" for ever, and does not show when it was said."""
    withdrawn = {
        (each.step, each.tool_call_id)
        for each in log.of_type("decision.withdrawn")
        if each.facts.get("of") == "approval"
    }
    waiting = {(each.step, each.tool_call_id) for each in due if each.action == "await_decision"}
    for each in decisions:
        if each["decision"] == "approve" and (each["step"], each["tool_call_id"]) in withdrawn & waiting:
            detail = f"the approval of call {each['tool_call_id']} was withdrawn"
            raise Refused("not_pending", f"{detail}: to approve it again, use store.decide")


def _decide_all(
    adapter: Adapter,
    run_id: str,
    due: list[Next],
    decisions: list[Any],
    along: list[Any],
    options: dict[str, Any],
) -> None:
    decided = {(each["step"], each["tool_call_id"]) for each in decisions}
    waiting = {(each.step, each.tool_call_id) for each in due if each.action == "await_decision"}
    if waiting - decided:
        resuming: Any = {key: options[key] for key in options.keys() & Options.__annotations__.keys()}
        opener = Opener(adapter.store, run_id, resuming, known=Options)
        opener.resume((), take_over=False).close()  # which refuses, and logs that it did
    new = next((each for each in decisions if (each["step"], each["tool_call_id"]) in waiting), None)
    if along and new:
        # An approver may store nothing but decisions. So these go first, and count once theirs follows.
        link = {WITH_DECISION: new.setdefault("id", new_event_id())}
        adapter.store.append(run_id, [each | {"data": each["data"] | link} for each in along])
    adapter.decide(run_id, decisions)


def _check_nothing_is_dropped(adapter: Adapter, run_id: str, due: list[Next], decisions: list[Any]) -> None:
    """The model would move on, past a call that a person has allowed or has yet to decide."""
    if not (dropped := due[0] if due and decisions else _dropped_from(adapter, run_id, due)):
        return
    if adapter.store.run(run_id).held:
        raise Refused("run_held", f"another worker has run {run_id}")
    call = f"call {dropped.tool_call_id} ({dropped.tool})"
    if dropped.action == "await_decision" and not decisions:
        raise Refused("decision_required", f"{call} of a sub-agent of run {run_id} waits for a decision")
    raise Refused("invalid_request", f"{call} is not done: go on with run {run_id} without a message first")


def _dropped_from(adapter: Adapter, run_id: str, due: list[Next]) -> Next | None:
    """The store itself refuses a message while one of the run's own calls waits for a decision."""
    for each in due:
        call = adapter.store.call(run_id, each.tool_call_id or "", each.step)
        if call.decision == "approve" and (each.action in RUNNABLE or call.outcome_unknown):
            return each
    for child in children_of(adapter.store, run_id, due):
        below = [each for each in adapter.store.state(child).next if each.tool_call_id]
        waiting = next((each for each in below if each.action == "await_decision"), None)
        if dropped := waiting or _dropped_from(adapter, child, below):
            return dropped
    return None


def _prepared(
    adapter: Adapter, run: Run, invocation: Invocation, known: RunLog | None, is_retry: bool | None
) -> Recording:
    """`is_retry` is None for a child run, which gets its message here."""
    store = run.store
    try:
        if not run.was_complete:
            if known:
                _fold_its_appends(run, known)
            if waiting := run.settle():
                raise Paused(run.run_id, waiting)
        log = RunLog.read(store, run.run_id, known)
        is_retry = log.message is not None if is_retry is None else is_retry
        if log.message is None:
            # In one batch, so that no crash leaves the message without what came before it.
            run.append([*_before_the_message(invocation, log), message_event(invocation.message)])
            log = RunLog.read(store, run.run_id, log)
        if not (run.was_complete or known):
            _fold_its_appends(run, log)
    except BaseException as error:
        run.leave(error)
        raise
    return Recording(adapter, run.run_id, None if run.was_complete else run.aio, log, is_retry=is_retry)


def _fold_its_appends(run: Run, log: RunLog) -> None:
    """Gives the worker a replica, unless the whole of a long run would be read for this invocation alone."""
    journal, spare = run._held.journal, log._spare
    journal.hand_on = spare.keep
    if replica := spare.take(log._has):
        journal.fold_on(replica)
    if spare.is_reused or log.seq <= _SHORT_RUN:
        with journal.replica():
            pass


def _before_the_message(invocation: Invocation, log: RunLog) -> list[dict[str, Any]]:
    is_first = log.message is None and invocation.earlier
    return [
        *([{"type": EARLIER, "data": {"items": invocation.earlier}}] if is_first else []),
        *invocation.with_message,
    ]


def _is_cancelled(state: State) -> bool:
    is_late = (
        state.status != "completed" and state.deadline is not None and state.deadline <= datetime.now(UTC)
    )
    return is_late or state.cancellation is not None
