"""Giving a run to a worker, with the decisions and the message that come with its claim."""

import hashlib
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import update

from firstcause.api.local.base import LocalBase
from firstcause.api.local.change import Locked
from firstcause.api.local.children import follow_ancestors, has_progressed_below
from firstcause.api.local.messages import Delivery, drafts_before, queued_drafts
from firstcause.eventstore import clock
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.events import CallRef, RunHalted, RunHaltedData, RunReopened, RunReopenedData
from firstcause.eventstore.own_events import ResumeRefused, ResumeRefusedData, RunResumed, RunResumedData
from firstcause.eventstore.tables import runs
from firstcause.projections import run_index
from firstcause.projections.drafts import Batch, Draft, check_name, draft_all, present
from firstcause.projections.run import readiness, rules
from firstcause.projections.run.views import Lease, Settling
from firstcause.recorder.store import MOST_CRASHES, Claim, LeaseTerms


@dataclass(frozen=True)
class _Family:
    """What a claim must know of the runs above and below. They are read without this run's lock."""

    parent_deadline: datetime | None = None
    has_progressed_below: bool = False


def begin(store: LocalBase, run_id: str, events: Batch, terms: LeaseTerms) -> Lease:
    check_name("run_id", run_id)
    drafts = draft_all(events)
    if not drafts or drafts[0].event.type != "run.started" or drafts[0].event.data.mode != "guarded":
        raise Refused("invalid_event", "a held run begins with a guarded run.started")
    with store.writer.locked(store.author, run_id, create=True) as locked:
        change, first = locked.change, drafts[0].event.id
        if not change.state.seq:
            change.first_lease = {"epoch": 1, "worker": terms.worker}
            _grant_lease(locked, terms)
        elif _is_own_resend(locked, first, terms):
            change.look_up([draft.event.id for draft in drafts])
        else:
            raise Refused("id_conflict", f"run {run_id} already exists: resume it", {"exists": True})
        stored = change.append(drafts, epoch=1)
        return _lease(locked, terms, events=stored)


def claim(store: LocalBase, run_id: str, claim: Claim) -> Lease:
    check_name("run_id", run_id)
    decisions = draft_all([decision.event for decision in claim.decisions])
    message = Delivery(claim) if claim.message is not None else None
    family = lease = None
    try:
        while lease is None:
            with store.writer.locked(store.author, run_id) as locked:
                if family or not _depends_on_its_family(locked, claim):
                    lease = _take(locked, claim, decisions, message, family or _Family())
                    continue
            family = _Family(
                follow_ancestors(store, run_id), claim.if_ready and has_progressed_below(store, run_id)
            )
        return lease
    except Refused as refusal:
        if message:
            refusal.data["message_seq"] = message.stored_seq
        is_new_message = message is not None and message.stored_seq is None
        # Looking in on a run that still waits is no error, so it leaves none in the log.
        is_undecided = refusal.code == "decision_required" and "halted" not in refusal.data
        if is_undecided and (claim.reopen or decisions or is_new_message):
            _note_refusal(store, run_id, claim, refusal)
        raise


def _depends_on_its_family(locked: Locked, claim: Claim) -> bool:
    state = locked.change.state
    return bool(state.parent or _has_lapsed(locked, claim) or (claim.if_ready and state.crashes))


def _has_lapsed(locked: Locked, claim: Claim) -> bool:
    """Whether a `Worker` finds that the last lease has run out."""
    return claim.if_ready and locked.change.head.leased and not locked.change.held


def _note_refusal(store: LocalBase, run_id: str, claim: Claim, refusal: Refused) -> None:
    """In a transaction of its own, so that none of an incomplete set of decisions is kept."""
    missing = ResumeRefusedData(calls=[CallRef(**call) for call in refusal.data["calls"]])
    # The same claim, sent again after a lost reply, gives the same id.
    event_id = hashlib.sha256(f"{claim.id} {missing.model_dump_json()}".encode()).hexdigest()[:16]
    with store.writer.locked(store.author, run_id) as locked:
        if not locked.change.look_up([event_id]):
            locked.change.append_own(ResumeRefused(id=event_id, data=missing))


def _take(
    locked: Locked, claim: Claim, decisions: list[Draft], message: Delivery | None, family: _Family
) -> Lease | None:
    """None after a change that must be kept even if the claim is then refused: commit, and try again."""
    change, state = locked.change, locked.change.state
    if _is_own_resend(locked, claim.id, claim):
        return _lease(locked, claim, parent_deadline=family.parent_deadline)
    change.check_seq(claim.expected_seq)
    after_crash = _has_lapsed(locked, claim) and not family.has_progressed_below
    is_cleared = bool(state.crashes) and family.has_progressed_below
    rules.check_resumable(state)
    change.check_adopted()
    if change.enforce_deadline() or change.enforce_expiries():
        return None
    if claim.if_ready and not _check_ready(locked, claim, after_crash, is_cleared):
        return None
    said = message.drafts_for(change) if message else []
    is_retry = message is not None and not said
    said = said or queued_drafts(change, claim)
    if not said and (is_retry or not claim.reopen):
        rules.check_not_cancelled(state)
    rules.check_not_halted(state)
    if not (said or decisions or claim.reopen):
        rules.check_all_decided(state)
    if change.held and not claim.take_over:
        raise rules.run_held(state)
    if not said and any(call.voided for call in state.calls.current.values()):
        change.append_own(RunReopened(data=RunReopenedData(deadline=claim.deadline)))
        return None
    change.append([*decisions, *(drafts_before(change, claim, said) if said else ()), *said])
    rules.check_has_next_turn(state)
    rules.check_all_decided(state)
    decider = change.decider()
    all_tools = bool(claim.tools) and decider.wording_of(claim.tools) != state.tools_wording
    changed = [tool for tool in claim.tools if all_tools or decider.stricter([tool])]
    # A `Worker` claims a run many times in one turn, and its deadline is for the whole turn.
    deadline = None if claim.if_ready and not said else claim.deadline
    budget = None if state.budget else claim.budget
    more = present(budget=budget, assigned=claim.if_ready or None, after_crash=after_crash or None)
    more |= present(after_progress_below=is_cleared or None, all_tools=all_tools or None)
    more |= present(own_instructions=claim.own_instructions or None)
    data = RunResumedData(
        epoch=state.epoch + 1, worker=claim.worker, deadline=deadline, tools=changed, **more
    )
    change.append_own(RunResumed(id=claim.id, data=data))
    _grant_lease(locked, claim)
    if claim.start:
        change.append(draft_all([claim.start.event]), epoch=state.epoch)
    events = change.all_events() if claim.if_ready else []
    return _lease(locked, claim, parent_deadline=family.parent_deadline, is_retry=is_retry, events=events)


def _check_ready(locked: Locked, claim: Claim, after_crash: bool, is_cleared: bool) -> bool:
    """Refuses a run that has no work now. False after a change, as in `_take`."""
    change, state, row = locked.change, locked.change.state, locked.row
    if change.held:
        raise rules.run_held(state)
    listed_at = run_index.run_columns(state)["ready_at"]
    if row.ready_at != listed_at:  # a migration's guess
        same_run = (runs.c.run_id == row.run_id, runs.c.run_no == row.run_no)
        locked.connection.execute(update(runs).where(*same_run).values(ready_at=listed_at))
        return False
    ready_at = readiness.ready_at(state)
    if ready_at is None or (ready_at != state.ready_since and ready_at > max(row.now, clock.now())):
        raise Refused("not_pending", f"run {state.run_id} has no work for a worker now", {"not_ready": True})
    if after_crash and state.phase == "running" and state.crashes + 1 >= MOST_CRASHES:
        change.append_own(RunHalted(data=RunHaltedData(reason="crashes")))
        change.set_lease(None)
        return False
    # Before any lease, since a worker that died with one would count against the run.
    if claim.shares_worker and not is_cleared and state.crashes + after_crash + 1 >= MOST_CRASHES:
        detail = f"run {state.run_id} has lost two workers, so it must have the next to itself"
        raise Refused("not_pending", detail, {"not_ready": True, "must_be_alone": True})
    return True


def _is_own_resend(locked: Locked, event_id: str, terms: LeaseTerms) -> bool:
    """Whether this worker was given the run before and only lost the reply."""
    change = locked.change
    earlier = change.look_up([event_id]).get(event_id)
    if earlier is None:
        return False
    if earlier.type not in ("run.started", "run.resumed") or earlier.facts.get("worker") != terms.worker:
        raise Refused("id_conflict", f"event {event_id} is already stored, with other content")
    rules.check_epoch(change.state, earlier.facts.get("epoch", -1))
    return True


def _grant_lease(locked: Locked, terms: LeaseTerms) -> None:
    locked.change.set_lease(locked.row.now + int(terms.lease_s * 1e6))


def _lease(locked: Locked, terms: LeaseTerms, **more: Any) -> Lease:
    state = locked.change.state
    settling = [
        Settling(
            step=call.step,
            tool_call_id=call.id,
            attempt=call.unsettled_attempt,
            seconds=(locked.row.now - call.parked_at) / 1e6,
        )
        for call in state.calls.open()
        if call.parked_at and call.unsettled_attempt
    ]
    return Lease(
        run_id=state.run_id,
        epoch=state.epoch,
        status=state.status,
        seq=state.seq,
        lease_s=terms.lease_s,
        crashes=state.crashes,
        settling=settling,
        in_fork=state.fork_id is not None,
        deadline=None if state.deadline is None else clock.to_time(state.deadline),
        **more,
    )
