"""One worker at a time: a lease on the database's clock, and an epoch that fences whoever lost it."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

from sqlalchemy import bindparam, select, update

from firstcause.api.local.base import LocalBase
from firstcause.api.local.children import follow_ancestors
from firstcause.api.local.messages import Delivery
from firstcause.api.local.writer import Locked
from firstcause.eventstore.audit import unindexed
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.events import CallRef, RunReopened, RunReopenedData
from firstcause.eventstore.own_events import ResumeRefused, ResumeRefusedData, RunResumed, RunResumedData
from firstcause.eventstore.queries import checked
from firstcause.eventstore.tables import runs
from firstcause.projections.drafts import Batch, Draft, check_name, draft_all
from firstcause.projections.run import rules
from firstcause.projections.run.views import Heartbeats, Lease
from firstcause.recorder.store import LEASE_S, Claim, Hold

_RUNS_A_STATEMENT = 1000
_NAMED = runs.c.run_id.in_(bindparam("ids", expanding=True))
_LOOK = select(runs.c.run_id, runs.c.epoch, runs.c.status).where(_NAMED, runs.c.tenant == bindparam("tenant"))
_RENEW = (
    update(runs)
    .where(_NAMED, runs.c.tenant == bindparam("of_tenant"), runs.c.epoch == bindparam("at_epoch"))
    .where(unindexed(runs.c.lease_until).is_not(None))
    .values(lease_until=bindparam("until"))
)


def begin(store: LocalBase, run_id: str, events: Batch, hold: Hold) -> Lease:
    check_name("run_id", run_id)
    drafts = draft_all(events)
    if not drafts or drafts[0].event.type != "run.started" or drafts[0].event.data.mode != "guarded":
        raise Refused("invalid_event", "a held run begins with a guarded run.started")
    with store.writer.locked(store.author, run_id, create=True) as locked:
        change, first = locked.change, drafts[0].event.id
        if not change.state.seq:
            change.first_lease = {"epoch": 1, "worker": hold.worker}
            _hold(locked, hold)
        elif _is_own_resend(locked, first, hold):
            change.look_up([draft.event.id for draft in drafts])
        else:
            raise Refused("id_conflict", f"run {run_id} already exists: resume it", {"exists": True})
        stored = change.append(drafts, epoch=1)
        return _lease(locked, hold).model_copy(update={"events": stored})


def claim(store: LocalBase, run_id: str, claim: Claim) -> Lease:
    check_name("run_id", run_id)
    decisions = draft_all([decision.event for decision in claim.decisions])
    message = Delivery(claim) if claim.message is not None else None
    parent_deadline = follow_ancestors(store, run_id)
    try:
        while True:
            with store.writer.locked(store.author, run_id) as locked:
                if lease := _take(locked, claim, decisions, message):
                    return lease.model_copy(update={"parent_deadline": parent_deadline})
    except Refused as refusal:
        if message:
            refusal.data["message_seq"] = message.stored_seq
        is_new_message = message is not None and message.stored_seq is None
        # Looking in on a run that still waits is no error, so it leaves none in the log.
        if refusal.code == "decision_required" and (claim.reopen or decisions or is_new_message):
            _note_refusal(store, run_id, claim, refusal)
        raise


def _note_refusal(store: LocalBase, run_id: str, claim: Claim, refusal: Refused) -> None:
    """In a transaction of its own, so that none of an incomplete set of decisions is kept."""
    missing = ResumeRefusedData(calls=[CallRef(**call) for call in refusal.data["calls"]])
    # The same claim, sent again after a lost reply, gives the same id.
    event_id = hashlib.sha256(f"{claim.id} {missing.model_dump_json()}".encode()).hexdigest()[:16]
    with store.writer.locked(store.author, run_id) as locked:
        if not locked.change.look_up([event_id]):
            locked.change.append_own(ResumeRefused(id=event_id, data=missing))


def heartbeat(store: LocalBase, run_id: str, epoch: int, lease_s: float = LEASE_S) -> Lease:
    lease_s = checked(Hold, lease_s=lease_s).lease_s
    row = _set_lease(store, run_id, epoch, lease_s)
    if row.epoch != epoch:
        raise rules.stale_epoch(run_id, epoch, row.epoch)
    return Lease(run_id=run_id, epoch=epoch, lease_s=lease_s, status=row.status, seq=row.seq)


def heartbeats(store: LocalBase, epochs: Mapping[str, int], lease_s: float | None = None) -> Heartbeats:
    lease_s = None if lease_s is None else checked(Hold, lease_s=lease_s).lease_s
    held: dict[int, list[str]] = {}
    changed = set(epochs)
    with store.database.reading() as connection:
        now = connection.scalar(select(store.database.now)) if lease_s else None
        for some in _in_batches(list(epochs)):
            for run_id, epoch, status in connection.execute(_LOOK, {"tenant": store.tenant, "ids": some}):
                if epoch == epochs[run_id]:
                    held.setdefault(epoch, []).append(run_id)
                    if status != "cancelled":
                        changed.discard(run_id)
    not_renewed = []
    if now and lease_s:
        for epoch, run_ids in held.items():
            for some in _in_batches(run_ids):
                not_renewed += _renew(store, some, epoch, now + int(lease_s * 1e6))
    return Heartbeats(changed=sorted(changed), not_renewed=not_renewed)


def _renew(store: LocalBase, run_ids: list[str], epoch: int, until: int) -> list[str]:
    """Returns the runs that were locked. A writer that froze with one must not cost the others theirs."""
    values = {"of_tenant": store.tenant, "ids": run_ids, "at_epoch": epoch, "until": until}
    if store.database.try_update(_RENEW, values):
        return []
    if len(run_ids) == 1:
        return run_ids
    half = len(run_ids) // 2
    return _renew(store, run_ids[:half], epoch, until) + _renew(store, run_ids[half:], epoch, until)


def release(store: LocalBase, run_id: str, epoch: int) -> None:
    _set_lease(store, run_id, epoch, None)


def _set_lease(store: LocalBase, run_id: str, epoch: int, lease_s: float | None) -> Any:
    with store.database.writing() as connection:
        row = store.run_row(connection, run_id)
        if row.epoch == epoch:
            until = None if lease_s is None else row.now + int(lease_s * 1e6)
            mine = (runs.c.run_id == run_id, runs.c.run_no == row.run_no, runs.c.epoch == epoch)
            connection.execute(
                update(runs).where(*mine, runs.c.lease_until.is_not(None)).values(lease_until=until)
            )
        return row


def _in_batches(run_ids: list[str]) -> Iterator[list[str]]:
    return (run_ids[start : start + _RUNS_A_STATEMENT] for start in range(0, len(run_ids), _RUNS_A_STATEMENT))


def _take(locked: Locked, claim: Claim, decisions: list[Draft], message: Delivery | None) -> Lease | None:
    """None after a change that must be kept even if the claim is then refused: commit, and try again."""
    change, state = locked.change, locked.change.state
    if _is_own_resend(locked, claim.id, claim):
        return _lease(locked, claim)
    rules.check_resumable(state)
    change.check_adopted()
    if change.enforce_deadline():
        return None
    said = message.drafts_for(change) if message else []
    is_retry = message is not None and not said
    if not said and (is_retry or not claim.reopen):
        rules.check_not_cancelled(state)
    if not (said or decisions or claim.reopen):
        rules.check_all_decided(state)
    if change.held and not claim.take_over:
        raise rules.run_held(state)
    if not said and any(call.voided for call in state.calls.current.values()):
        change.append_own(RunReopened(data=RunReopenedData(deadline=claim.deadline)))
        return None
    change.append([*decisions, *said])
    rules.check_has_next_turn(state)
    rules.check_all_decided(state)
    changed = [tool for tool in claim.tools if change.decider().stricter([tool])]
    data = RunResumedData(epoch=state.epoch + 1, worker=claim.worker, deadline=claim.deadline, tools=changed)
    change.append_own(RunResumed(id=claim.id, data=data))
    _hold(locked, claim)
    return _lease(locked, claim).model_copy(update={"is_retry": is_retry})


def _is_own_resend(locked: Locked, event_id: str, hold: Hold) -> bool:
    """Whether this worker was given the run before and only lost the reply."""
    change = locked.change
    earlier = change.look_up([event_id]).get(event_id)
    if earlier is None:
        return False
    if earlier.type not in ("run.started", "run.resumed") or earlier.facts.get("worker") != hold.worker:
        raise Refused("id_conflict", f"event {event_id} is already stored, with other content")
    rules.check_epoch(change.state, earlier.facts.get("epoch", -1))
    return True


def _hold(locked: Locked, hold: Hold) -> None:
    locked.change.set_lease(locked.row.now + int(hold.lease_s * 1e6))


def _lease(locked: Locked, hold: Hold) -> Lease:
    state = locked.change.state
    return Lease(
        run_id=state.run_id, epoch=state.epoch, lease_s=hold.lease_s, status=state.status, seq=state.seq
    )
