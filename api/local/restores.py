"""Putting an exported run into a store with the hashes that it had, and adopting it."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from sqlalchemy import ColumnElement, Connection

from firstcause.api.local import families, known_children
from firstcause.api.local.base import LocalBase
from firstcause.api.local.change import Locked
from firstcause.api.local.digest_keys import restore_keys
from firstcause.api.local.erasures import admin_data, remove_content
from firstcause.eventstore import bodies, codec, log
from firstcause.eventstore.database import Commit
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.events import RunStartedData
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.own_events import RunAdopted
from firstcause.eventstore.records import MAX_SEQ, Record
from firstcause.eventstore.tables import restores, runs
from firstcause.projections.indexes import upkeep
from firstcause.projections.proof import lines
from firstcause.projections.proof.chain import MALFORMED, Damaged
from firstcause.projections.proof.views import Restored
from firstcause.projections.refold import Refold
from firstcause.projections.run import rules
from firstcause.projections.run.next import state_view
from firstcause.projections.run.state import RunState
from firstcause.projections.run.views import RunSummary
from firstcause.recorder.store import LeaseTerms

_BATCH = 200
_BATCH_BYTES = 4 * 2**20


def restore(store: LocalBase, run_lines: Iterable[str | bytes]) -> Restored:
    values = _values(run_lines)
    try:
        first: Any = next(values, None)
        record, _ = lines.from_line(first)
        if record.tenant != store.tenant:
            # The tenant is in every hash, so the run cannot become another's.
            detail = f"run {record.run_id} is of tenant {record.tenant}, and can be restored only there"
            raise Refused("forbidden", detail)
        with store.writer.locked(store.author, record.run_id, create=True) as locked:
            _take_keys(locked, first.get("digest_keys") or ())
            restored, erased_now = _restore(
                store, locked, itertools.chain([first], values), first.get("children")
            )
    except Damaged as damage:
        raise Refused("invalid_event", str(damage), damage.problem.model_dump()) from None
    # Also if nothing was added, so that a second try finishes a first.
    if restored.run_id in _hold_back_the_replaced(store, restored.run_id):
        restored = restored.model_copy(update={"needs_adoption": True})
    if erased_now:
        upkeep.scrub_files(store.database)
    return restored


def _hold_back_the_replaced(store: LocalBase, run_id: str) -> list[str]:
    """Keeps work from the runs that are older than a fork of theirs, and returns their ids.

    No event closes them, since their newer exports could then never be restored. Each is locked by itself,
    after the restore, since a run is locked before its fork.
    """
    with store.database.snapshot() as connection:
        found = families.left_open(connection, store.run_row(connection, run_id))
        names = [row.run_id for row in found if not (row.needs_adoption or row.erased)]
    for name in names:
        with store.writer.locked(store.author, name) as locked:
            connection, row = locked.connection, locked.row
            if not row.forked_to:
                _note_restore(locked, row.seq, known_children.listed(connection, row), was_open=True)
                this = (runs.c.run_id == name, runs.c.run_no == row.run_no)
                connection.execute(runs.update().where(*this).values(needs_adoption=True))
    return names


def _note_restore(locked: Locked, seq: int, children: list[str] | None, *, was_open: bool) -> None:
    run = locked.change.head.run
    noted = {
        "seq": seq,
        "was_open": was_open,
        "children": None if children is None else codec.dumps(children),
    }
    locked.connection.execute(restores.delete().where(*_restore_of(run)))
    locked.connection.execute(restores.insert(), run._asdict() | noted)


def _restore_of(run: RunKey) -> tuple[ColumnElement[bool], ...]:
    return restores.c.run_id == run.run_id, restores.c.run_no == run.run_no


def _take_keys(locked: Locked, keys: Any) -> None:
    """Without them, a proxy would not know the run's write again, and would forward an equal one."""
    if keys != "withheld":
        restore_keys(locked.connection, locked.row.tenant, keys)
    elif not locked.row.seq:
        detail = f"the export leaves out the key of proxied run {locked.row.run_id}"
        raise Refused("invalid_event", f"{detail}: restore from an admin's export")


def _restore(
    store: LocalBase, locked: Locked, values: Iterable[Any], children: list[str] | None
) -> tuple[Restored, bool]:
    connection, row, run = locked.connection, locked.row, locked.change.head.run
    refold = Refold(store.tenant, run, restored_seq=MAX_SEQ)
    reader = lines.RunLines(refold.chain)
    for batch in _batches(map(reader.read, values)):
        if refold.chain.withheld_content:
            detail = f"the export leaves out content of run {run.run_id}: restore from an admin's export"
            raise Refused("invalid_event", detail)
        for record in batch:
            refold.add(record)
        _check_known(connection, run, [each for each in batch if each.seq <= row.seq])
        if new := [each for each in batch if each.seq > row.seq]:
            if locked.change.held:
                raise rules.run_held(locked.change.state)
            _check_ids(connection, run, new)
            rows = log.rows_for(run.run_no, new)
            store.database.apply(connection, Commit(*run, row.hash, new[-1].seq, {}, rows))
    reader.finish()
    state = refold.state
    if state.seq <= row.seq:
        return Restored(run_id=run.run_id, seq=row.seq, added=0, needs_adoption=row.needs_adoption), False

    _check_readable(state)
    _check_has_no_rival(connection, store.tenant, state)
    refold.needs_adoption = _may_have_gone_on(state)
    if erased_now := bool(row.seq and state.erased and not row.erased):
        remove_content(connection, store.tenant, run, until=row.seq)
    refold.save(store.database, connection, row.hash)
    _note_restore(locked, state.seq, children, was_open=refold.needs_adoption)
    added = state.seq - row.seq
    return Restored(
        run_id=run.run_id, seq=state.seq, added=added, needs_adoption=refold.needs_adoption
    ), erased_now


def adopt(store: LocalBase, run_id: str, *, reason: str, actor: str | None = None) -> RunSummary:
    data = admin_data(reason, actor or store.author.name)
    store.run(run_id)
    with store.writer.locked(store.author, run_id) as locked:
        connection, row, change = locked.connection, locked.row, locked.change
        lacks_a_list = change.state.guarded and known_children.listed(connection, row) is None
        if row.needs_adoption:
            _check_can_go_on(locked)
        if row.needs_adoption or lacks_a_list:
            change.append_own(RunAdopted(data=data))
            change.columns["needs_adoption"] = False
        if lacks_a_list:  # the admin vouches that its children are here
            vouched = restores.update().where(*_restore_of(change.head.run)).values(children=codec.dumps([]))
            connection.execute(vouched)
    return store.run(run_id)


def _check_can_go_on(locked: Locked) -> None:
    if fork := families.next_fork(locked.connection, locked.row):
        raise rules.forked(locked.row.run_id, fork.run_id)
    # Such a call may start its child run again, from nothing.
    if any(call.attempts for call in locked.change.state.calls.open()):
        known_children.check_none_is_missing(locked.connection, locked.row)


def _check_has_no_rival(connection: Connection, tenant: str, state: RunState) -> None:
    """A family is one line of forks. An erasure follows that line, and each fork knows the writes on it."""
    if not (state.family_id and state.generation):
        return
    rival = families.fork_in_place(connection, tenant, state.family_id, state.generation)
    if rival and rival.run_id != state.run_id:
        detail = f"the store holds another history of run {state.family_id}: its fork {rival.run_id}"
        raise Refused("id_conflict", f"{detail} stands where {state.run_id} would")


def _may_have_gone_on(state: RunState) -> bool:
    """A failed or cancelled run can be resumed, so elsewhere it may have been, and its writes be done."""
    finished = state.phase == "completed" and not (state.next_turn or state.queued or state.calls.open())
    return state.guarded and not (state.erased or state.forked_to or finished)


def _check_readable(state: RunState) -> None:
    """Anyone can compute hashes, and one run that readers cannot show would break every list that has it."""
    try:
        state_view(state)
        LeaseTerms(worker=state.worker)
        RunStartedData.model_validate({"agent": state.agent, "parent": state.parent})
    except MALFORMED:
        raise Damaged(state.run_id, state.seq, "the run is not one that a store writes") from None


def _values(run_lines: Iterable[str | bytes]) -> Iterator[Any]:
    for number, line in enumerate(run_lines, 1):
        try:
            text = line if isinstance(line, str) else line.decode("utf-8-sig", "surrogatepass")
            if not text.strip():
                continue
            value = codec.parse(text, any_density=lines.is_within_event_size(text))
        except ValueError:
            raise Refused("invalid_event", f"line {number}: not valid JSON") from None
        if not lines.is_end_line(value):
            yield value


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch: list[Record] = []
    size = 0
    for record in records:
        batch.append(record)
        size += len(record.content)
        if len(batch) == _BATCH or size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def _check_known(connection: Connection, run: RunKey, given: list[Record]) -> None:
    """The store's events must be the same. Of their content, it takes only restricted parts that it lacks."""
    if not given:
        return
    stored = {
        each.seq: each for each in log.read_run(connection, run, after=given[0].seq - 1, until=given[-1].seq)
    }
    completed = []
    for record in given:
        own = stored.get(record.seq)
        if own is None or own.hash != record.hash:
            detail = f"the store holds another history of run {run.run_id}: the two part at seq {record.seq}"
            raise Refused("id_conflict", detail, {"seq": record.seq})
        left_out = own.restricted and bodies.salt_of(own.content) and not bodies.salt_of(own.restricted)
        if left_out and record.restricted and bodies.salt_of(record.restricted):
            own.restricted = record.restricted
            completed.append(own)
    log.replace_bodies(connection, run, completed)


def _check_ids(connection: Connection, run: RunKey, new: list[Record]) -> None:
    ids = [record.id for record in new]
    if len(set(ids)) < len(ids) or (new[0].seq > 1 and log.read_by_id(connection, run, ids)):
        raise Damaged(run.run_id, new[0].seq, "two events from here on share an id with another")
