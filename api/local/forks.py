"""Forking a run: in one transaction, the one run of its family that can act is closed and another begins."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from sqlalchemy import Connection, Row

from firstcause.api.local import known_children
from firstcause.api.local.base import LocalBase
from firstcause.api.local.change import Locked
from firstcause.api.local.families import family_of, next_fork, row_of, rows_below
from firstcause.api.local.fork_checks import checked_records
from firstcause.api.local.fork_history import ForkHistory
from firstcause.api.local.fork_points import check_takes_a_prompt, fork_point
from firstcause.api.local.known_writes import RunWrites, Write, record_at
from firstcause.eventstore import clock
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.events import RunCancelled, RunCancelledData, ToolSpec
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.own_events import RunForked, RunForkedData, RunSuperseded, RunSupersededData
from firstcause.eventstore.records import Record, read_event
from firstcause.projections import snapshots
from firstcause.projections.drafts import present
from firstcause.projections.prices import budget_of
from firstcause.projections.run import rules
from firstcause.projections.run.digests import digest
from firstcause.projections.run.state import RunState
from firstcause.projections.run.views import Fork, ForkRequest
from firstcause.projections.secrets.redaction import redact_text


class _Grown(Exception):
    """A run began below the one that is being closed, and must be locked before it."""


def fork_run(store: LocalBase, run_id: str, request: ForkRequest) -> Fork:
    while True:
        with store.database.snapshot() as connection:
            source = store.run_row(connection, run_id)
            if made := _made_before(store, connection, run_id, request):
                return made
            _check_source(connection, source, request)
            live = _live_run(connection, source)
            below = rows_below(connection, store.tenant, live.run_id)
        try:
            with store.database.writing() as connection:
                return _fork(store, connection, run_id, live.run_id, below, request)
        except _Grown:
            continue


def _key(row: Row[Any]) -> RunKey:
    return RunKey(row.run_no, row.run_id)


def _made_before(store: LocalBase, connection: Connection, run_id: str, request: ForkRequest) -> Fork | None:
    """The fork that this same request has made, if only its reply was lost."""
    if (row := row_of(connection, store.tenant, request.new_id)) is None:
        return None
    if forked := _if_made_by(connection, row, run_id, request):
        return Fork(run_id=row.run_id, forked_from=run_id, before_step=forked.facts["before_step"])
    raise Refused("id_conflict", f"new_id: run {row.run_id} already exists, and is not this fork")


def _if_made_by(connection: Connection, row: Row[Any], run_id: str, request: ForkRequest) -> Record | None:
    """The run's `run.forked`, if an equal request made it."""
    if row.forked_from != run_id or row.erased:
        return None
    seq = snapshots.read_state(connection, _key(row)).fork_seq
    forked = record_at(connection, _key(row), seq)
    return forked if forked.facts["request"] == _digest_of(request, row.salt) else None


def _digest_of(request: ForkRequest, key: bytes) -> str:
    return digest(key, [request.before_step, request.system])


def _check_source(connection: Connection, source: Row[Any], request: ForkRequest) -> None:
    state = snapshots.read_state(connection, _key(source))
    rules.check_whole(state)
    if not (state.for_workers or state.user_messages):
        detail = f"run {source.run_id} holds only tool calls, as those of the MCP proxy do"
        raise Refused("invalid_request", f"{detail}, so there is no conversation to go on with")
    if source.parent_id is not None:
        detail = f"run {source.run_id} is a child run, and nothing would wait for its fork"
        raise Refused("invalid_request", f"{detail}: fork {source.parent_id}", {"parent": source.parent_id})
    if request.system is not None:
        check_takes_a_prompt(connection, _key(source))


def _live_run(connection: Connection, source: Row[Any]) -> Row[Any]:
    """The newest run of the family, which knows the writes of all the others."""
    row, seen = source, {source.run_id}
    while (following := next_fork(connection, row)) and following.run_id not in seen:
        row = following
        seen.add(row.run_id)
    if row.forked_to or row.erased:
        detail = f"the fork {row.forked_to or row.run_id} of run {source.run_id} is erased or missing"
        raise Refused("not_resumable", f"{detail}, so a new fork could repeat its writes")
    return row


def _fork(
    store: LocalBase,
    connection: Connection,
    run_id: str,
    live_id: str,
    below: Sequence[Row[Any]],
    request: ForkRequest,
) -> Fork:
    with ExitStack() as changes:
        # A child before its parent, as every other transaction locks them. A restored child may be the older.
        names = [*(row.run_id for row in reversed(below)), live_id]
        locked = {
            name: changes.enter_context(store.writer.also(connection, store.author, name)) for name in names
        }
        tree = [locked[live_id], *(locked[row.run_id] for row in below)]
        if made := _made_before(store, connection, run_id, request):
            return made
        _check_is_no_race(tree[0], run_id, request)
        below = rows_below(connection, store.tenant, live_id)
        if {row.run_id for row in below} != set(names[:-1]):
            raise _Grown
        for each in tree:
            _check_has_stopped(each, below)
        _check_no_child_is_missing(tree)
        with store.writer.also(connection, store.author, request.new_id, create=True) as fork:
            if fork.row.seq:
                raise Refused("id_conflict", f"new_id: run {request.new_id} already exists")
            step = _fill(store, fork, store.run_row(connection, run_id), tree, request)
        for each in tree:
            _close(each, request)
    return Fork(run_id=request.new_id, forked_from=run_id, before_step=step)


def _check_is_no_race(live: Locked, run_id: str, request: ForkRequest) -> None:
    state = live.change.state
    is_unused_twin = state.seq == state.fork_seq and _if_made_by(live.connection, live.row, run_id, request)
    if winner := state.forked_to or (is_unused_twin and state.run_id):
        detail = f"run {run_id} has just been forked, as {winner}: go on with that"
        raise Refused("seq_conflict", detail, {"forked_to": winner})
    rules.check_whole(state)


def _check_has_stopped(locked: Locked, below: Sequence[Row[Any]]) -> None:
    state = locked.change.state
    if not state.guarded:
        return
    locked.change.check_adopted()
    if locked.change.held:
        raise rules.run_held(state)
    for call in state.calls.open():
        # A call that runs a child stays open while that child waits, and the child's log has what it did.
        is_open = call.unsettled_attempt and not _has_children(below, state.run_id, call.key)
        if call.outcome_unknown or is_open:
            detail = f"{call} of run {state.run_id} may have taken effect: record its receipt, and then fork"
            named = {"step": call.step, "tool_call_id": call.id, "name": call.tool}
            raise Refused("outcome_unknown", detail, {"run_id": state.run_id, "calls": [named]})


def _check_no_child_is_missing(tree: Sequence[Locked]) -> None:
    top = tree[0]
    if known_children.listed(top.connection, top.row) is None:
        detail = f"run {top.row.run_id} was restored from an export that does not name its child runs"
        raise Refused("not_resumable", f"{detail}: once those are restored too, an admin must adopt it")
    for each in tree:
        known_children.check_none_is_missing(each.connection, each.row)


def _has_children(below: Sequence[Row[Any]], run_id: str, key: tuple[int, str]) -> bool:
    return any(
        (row.parent_id, row.parent_call_id) == (run_id, key[1]) and row.parent_step in (None, key[0])
        for row in below
    )


def _fill(
    store: LocalBase, fork: Locked, source: Row[Any], tree: Sequence[Locked], request: ForkRequest
) -> int:
    connection, live = fork.connection, tree[0].change
    state = snapshots.read_state(connection, _key(source))
    rules.check_whole(state)
    step = state.step if request.before_step is None else request.before_step
    point = fork_point(connection, _key(source), state, step)
    history = ForkHistory(store, fork, _key(source))
    history.copy(point, request.system, family_of(source), (live.state.generation or 0) + 1)
    history.carry_over(_key(source), point, state)
    if live.state.run_id != source.run_id:
        history.carry_over(live.head.run, 0, live.state)
    for write in _writes_in(connection, [each.row for each in tree]):
        history.tell(write, live.state)
    deadline = None if live.state.is_past_deadline(clock.now()) else live.state.deadline
    data = present(
        before_step=step,
        tools=list(_declarations(connection, live.head.run, live.state)),
        deadline=deadline and clock.to_time(deadline),
        budget=budget_of(live.state.allowance),
        **_signature(request),
    )
    asked = {"request": _digest_of(request, fork.change.head.salt)}
    history.change.append_own(RunForked(data=RunForkedData(**data)), asked)
    history.save()
    return step


def _signature(request: ForkRequest) -> dict[str, Any]:
    said = present(actor=request.actor, reason=request.reason)
    return {name: redact_text(text) for name, text in said.items()}


def _declarations(connection: Connection, run: RunKey, state: RunState) -> Iterator[ToolSpec]:
    """The newest, so that going back loosens no guard."""
    for seq in sorted(set(state.declared_at.values())):
        record = record_at(connection, run, seq)
        for tool in read_event(record).data.get("tools", ()):
            if state.declared_at.get(tool["name"]) == seq:
                yield ToolSpec.model_validate(tool | state.tools[tool["name"]])


def _writes_in(connection: Connection, rows: Sequence[Row[Any]]) -> Iterator[Write]:
    """Of the live run, which comes first, and of those below it. It knows those of all earlier runs."""
    top = _checked_writes(connection, rows[0])
    yield from top.known()
    top_id = rows[0].run_id
    anchors: dict[str, list[Any] | None] = {}
    children = defaultdict(list)
    for row in rows:
        children[row.parent_id, row.parent_call_id].append(row)
    for row in rows:
        if row.parent_id == top_id:
            above = top.state.find(row.parent_call_id, row.parent_step)
            anchors[row.run_id] = [top_id, above.answer_seq] if above and above.answer_seq else None
        else:
            anchors[row.run_id] = anchors.get(row.parent_id)
        own = top if row.run_id == top_id else _checked_writes(connection, row)
        for call in own.calls():
            anchor = [top_id, call.answer_seq] if own is top and call.answer_seq else anchors[row.run_id]
            delegates = _has_children(children[row.run_id, call.id], row.run_id, call.key)
            if write := own.write_of(call, anchor, delegates):
                yield write


def _checked_writes(connection: Connection, row: Row[Any]) -> RunWrites:
    return RunWrites(connection, _key(row), checked_records(connection, row.tenant, _key(row), row.seq))


def _close(locked: Locked, request: ForkRequest) -> None:
    change, signature = locked.change, _signature(request)
    if change.state.guarded and change.state.phase == "running":
        cancelled = RunCancelledData(reason="forked", **present(actor=signature.get("actor")))
        change.append_own(RunCancelled(data=cancelled))
    change.append_own(RunSuperseded(data=RunSupersededData(fork_id=request.new_id, **signature)))
    change.set_lease(None)
