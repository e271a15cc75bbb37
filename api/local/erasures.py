"""Removing runs' content, and the legal holds that forbid it."""

from typing import Any

from sqlalchemy import Connection

from firstcause.api.local.base import LocalBase
from firstcause.api.local.change import Locked
from firstcause.api.local.erasure_plan import Plan, spared_for_its_write, why_spared
from firstcause.api.local.families import next_fork
from firstcause.eventstore import bodies, log
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.own_events import (
    AdminData,
    CauseLink,
    HoldLifted,
    HoldPlaced,
    RunErased,
    RunErasedData,
)
from firstcause.eventstore.queries import checked
from firstcause.eventstore.records import NO_HASH, Record, read_event
from firstcause.projections.causes import links_to_keep
from firstcause.projections.indexes import upkeep
from firstcause.projections.indexes.usage.reading import recounts_to_keep
from firstcause.projections.proof.views import ErasedRun, EraseRequest, Erasure, Justified, SparedRun
from firstcause.projections.refold import drop_labels
from firstcause.projections.run.next import state_view
from firstcause.projections.run.views import RunSummary
from firstcause.projections.secrets.redaction import redact_text

_AT_ONCE = 200


def erasure(store: LocalBase, request: EraseRequest) -> Erasure:
    plan = Plan(store, request)
    if not request.dry_run and plan.spared and plan.spared[0].run_id == request.run_id:
        raise _refusal(plan.spared[0])
    erased, spared, already = plan.to_erase, plan.spared, plan.already_erased
    if request.dry_run:
        return Erasure(dry_run=True, erased=erased, spared=spared, already_erased=already)
    data = admin_data(request.reason, request.actor or store.author.name)
    erased = []
    # Children first: once a parent's labels are gone, a second try after a crash would not find them.
    for run in reversed(plan.to_erase):
        outcome = plan.spared_since(run) or _erase_run(store, run, data)
        if isinstance(outcome, SparedRun):
            spared.append(outcome)
        elif outcome:
            erased.append(outcome)
        else:
            already += 1
    warning = None
    # Also when nothing is new, so that a second try finishes a first. Its labels match no run by then.
    if erased or already or request.labels:
        obstacle = upkeep.scrub_files(store.database, vacuum=request.vacuum)
        warning = obstacle and f"erased text may still be in the store's files ({obstacle}): erase again"
    return Erasure(dry_run=False, erased=erased[::-1], spared=spared, already_erased=already, warning=warning)


def _erase_run(store: LocalBase, run: ErasedRun, data: AdminData) -> ErasedRun | SparedRun | None:
    # The analysis of a long run takes a while, so it is done before the lock, and again only if need be.
    with store.database.snapshot() as connection:
        row = store.run_row(connection, run.run_id)
        key = RunKey(row.run_no, row.run_id)
        kept = _to_keep(connection, key, row)
    with store.writer.locked(store.author, run.run_id) as locked:
        change = locked.change
        if change.state.erased:
            return None
        if spared := (
            why_spared(change.state)
            or (locked.row.needs_person and spared_for_its_write(state_view(change.state)))
            or _spared_by_its_fork(locked)
        ):
            return spared
        if locked.row.seq != row.seq:
            kept = _to_keep(locked.connection, key, locked.row)
        remove_content(locked.connection, store.tenant, key, until=locked.row.seq)
        drop_labels(locked.connection, key)
        change.append_own(RunErased(data=RunErasedData(actor=data.actor, reason=data.reason, **kept)))
        change.columns["salt"] = None
        change.head.salt = b""
    return run


def _spared_by_its_fork(locked: Locked) -> SparedRun | None:
    """A run goes only after its fork, which may have been made, or spared, since the plan was."""
    row = locked.row
    fork = next_fork(locked.connection, row) if row.forked_to or row.needs_adoption else None
    if fork is None or fork.erased:
        return None
    detail = f"its fork {fork.run_id} has a copy, and was not erased"
    return SparedRun(run_id=locked.row.run_id, why="legal_hold" if fork.legal_hold else "open", detail=detail)


def place_hold(store: LocalBase, run_id: str, *, reason: str, actor: str | None = None) -> RunSummary:
    return _set_hold(store, run_id, reason, actor, lift=False)


def lift_hold(store: LocalBase, run_id: str, *, reason: str, actor: str | None = None) -> RunSummary:
    return _set_hold(store, run_id, reason, actor, lift=True)


def _set_hold(store: LocalBase, run_id: str, reason: str, actor: str | None, *, lift: bool) -> RunSummary:
    data = admin_data(reason, actor or store.author.name)
    store.run(run_id)
    with store.writer.locked(store.author, run_id) as locked:
        if locked.change.state.legal_hold == lift:
            locked.change.append_own(HoldLifted(data=data) if lift else HoldPlaced(data=data))
    return store.run(run_id)


def admin_data(reason: str, actor: str) -> AdminData:
    given = checked(Justified, reason=reason, actor=actor)
    return AdminData(actor=given.actor and redact_text(given.actor), reason=redact_text(given.reason))


def remove_content(connection: Connection, tenant: str, run: RunKey, *, until: int) -> None:
    """Leaves of each body only its digest. The salt goes with the text."""
    for after in range(0, until, _AT_ONCE):
        records = log.read_run(connection, run, after=after, until=min(after + _AT_ONCE, until))
        log.replace_bodies(connection, run, map(_emptied, records))
    upkeep.forget(connection, tenant, run)


def _emptied(record: Record) -> Record:
    record.content = _digest_alone(record.content)
    record.restricted = record.restricted and _digest_alone(record.restricted)
    return record


def _digest_alone(body: bytes) -> bytes:
    try:
        return bodies.withheld(bodies.digest_of(body)).stored
    except ValueError:
        # A damaged body may still hold text, so it goes too. `verify` goes on naming its event.
        return bodies.withheld(NO_HASH).stored


def _to_keep(connection: Connection, run: RunKey, row: Any) -> dict[str, Any]:
    """What was read from the content, and is no content itself."""
    return {"links": _links(connection, run, row), "recounts": recounts_to_keep(connection, row.tenant, run)}


def _links(connection: Connection, run: RunKey, row: Any) -> list[CauseLink]:
    if not row.errors or row.erased:
        return []
    try:
        return links_to_keep([read_event(record) for record in log.read_run(connection, run)])
    except Refused:  # a damaged body
        return []


def _refusal(spared: SparedRun) -> Refused:
    return Refused("not_erasable", f"run {spared.run_id} is spared: {spared.detail}", {"why": spared.why})
