"""Holds the calls of a fork, and of the runs below it, against the writes that the fork knows of."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, bindparam, select

from firstcause.api.local.budgets import runs_above
from firstcause.api.local.head import Author, Head
from firstcause.api.local.write_forms import fingerprints, forms_of
from firstcause.eventstore import log, scattered
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.events import (
    ApprovalRequested,
    ApprovalRequestedData,
    NewEvent,
    Parent,
    ToolStarted,
)
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.own_events import WriteInherited, WriteInheritedData
from firstcause.eventstore.records import Record, read_event
from firstcause.eventstore.stored import Event
from firstcause.eventstore.tables import runs
from firstcause.projections.causes.failures import arguments_in
from firstcause.projections.run import digests, inheritance, rules
from firstcause.projections.run.calls import Call
from firstcause.projections.run.evolve import counts
from firstcause.projections.run.inheritance import (
    Inheritance,
    KnownWrite,
    Subjects,
    Verdict,
    Wish,
    reason_to_ask,
    write_ref,
)
from firstcause.projections.run.state import RunState
from firstcause.projections.run.views import EarlierWrite
from firstcause.projections.snapshots import Connect
from firstcause.projections.write_subjects import subjects_in_arguments, subjects_in_result

_NAMED = (runs.c.run_id == bindparam("run_id"), runs.c.tenant == bindparam("tenant"))
# No shared lock: the same change may go on to lock the parent for writing, and two siblings would deadlock.
_PARENT = select(runs.c.fork_id, runs.c.forked_to).where(*_NAMED).with_for_update()
_LOCKED = select(runs.c.run_no, runs.c.seq, runs.c.salt).where(*_NAMED).with_for_update()
_MOST_SUBJECTS_IN_FACTS = 50

Answer = tuple[NewEvent, dict[str, Any]]
"""An event of the store's own, with its facts."""


def fork_above(connection: Connection, tenant: str, parent: Parent) -> str | None:
    """For a run that is starting. Under the parent's lock, so that no fork can overlook the new child."""
    row = connection.execute(_PARENT, {"run_id": parent.run_id, "tenant": tenant}).first()
    if row and row.forked_to:
        raise rules.forked(parent.run_id, row.forked_to)
    return row.fork_id if row else None


def use_in(record: Record) -> dict[str, Any]:
    return {name: record.facts[name] for name in ("uses", "overrides") if name in record.facts}


class _Judged(NamedTuple):
    verdict: Verdict
    fork: RunKey
    until: int


@dataclass
class Heir:
    """A run that a fork's known writes bind, during one change."""

    head: Head
    author: Author
    connect: Connect
    unsaved: Sequence[Record]
    event_at: Callable[[int], Event]

    def check_start(self, start: ToolStarted) -> dict[str, Any]:
        """The facts for a start that may go ahead. A refusal is followed by `in_place_of`."""
        call = self.head.state.find(start.tool_call_id, start.step)
        if (judged := self._judge_start(start, call)) is None:
            return self._as_a_new_write(start, call)
        action, write, _ = judged.verdict
        named = {"calls": [{"step": call.step if call else start.step, "tool_call_id": start.tool_call_id}]}
        data = named | {"earlier_write": write_ref(write.facts["of"]).model_dump()}
        if action == "resend":
            return {"uses": write.facts["of"], "operation_id": write.facts["operation_id"]}
        if action == "answer":
            made = f"run {write.facts['of'][0]} has made this write"
            raise Refused(
                "call_settled", f"call {start.tool_call_id} is settled: {made}, and it has that result", data
            )
        if call and call.decision == "approve" and _covers(call, judged):
            return self._as_a_new_write(start, call)
        reason = reason_to_ask(self._earlier(judged))
        detail = f"call {start.tool_call_id} needs a decision before it starts: {reason}"
        raise Refused("decision_required", detail, data | {"reason": reason})

    def _as_a_new_write(self, start: ToolStarted, call: Call | None) -> dict[str, Any]:
        """The facts by which the fork judges whether this call undoes a known write.

        Of a run below, it hears each tool once, and no subjects: under its key they would outlive that run's
        erasure.
        """
        state, tool = self.head.state, start.data.name or (call.tool if call else None)
        if tool is None or state.effect_of(tool) == "read":
            return {}
        if state.fork_id != state.run_id:
            return {} if self._inheritance()[0].has_heard_from_below(tool) else {"overrides": tool}
        subjects = subjects_in_arguments(self._arguments_at(start, call))
        if not 0 < len(subjects) <= _MOST_SUBJECTS_IN_FACTS:
            return {"overrides": tool}
        return {"overrides": tool, "subjects": sorted(_digests(self.head.salt, subjects))}

    def in_place_of(self, start: ToolStarted) -> Answer | None:
        call = self.head.state.find(start.tool_call_id, start.step)
        judged = self._judge_start(start, call)
        naming = start.data.model_dump(include={"name", "arguments"}, exclude_none=True)
        return judged and self._answer(judged, call, start.tool_call_id, start.step, naming)

    def answers_after(self, record: Record) -> Iterator[Answer]:
        """For the calls that the event names, so that nobody is asked to approve a write which will not run.

        Lazy, since each answer bears on the next. A call that needs no approval is asked about only as it
        starts, when its writer says what its function will get.
        """
        if record.type == "model.responded" and counts(record):
            call_ids = [named[0] for named in record.facts.get("calls", ())]
        elif record.type == "approval.requested" and "earlier" not in record.facts and counts(record):
            call_ids = [record.tool_call_id]
        else:
            return
        following = deque(self._fingerprints_of(call_id, record.step) for call_id in call_ids[1:])
        for call_id in call_ids:
            asked_for_next = set(chain.from_iterable(following))
            if following:
                following.popleft()
            call = self.head.state.find(call_id, record.step)
            if call is None or call.tool is None:
                continue
            judged = self._judge(call, call.tool, self._arguments_of(call), None, asked_for_next)
            if judged and (call.waits or judged.verdict.action == "answer"):
                yield from filter(None, [self._answer(judged, call, call.id, call.step, {})])

    def _fingerprints_of(self, call_id: str, step: int | None) -> list[str]:
        call = self.head.state.find(call_id, step)
        if call is None or call.tool is None or call.effect == "read":
            return []
        forms = forms_of(self.head.state, call.tool, self._arguments_of(call), None, self.event_at)
        return fingerprints(self._inheritance()[2], call.tool, forms)

    def _answer(
        self, judged: _Judged, call: Call | None, call_id: str, step: int | None, naming: dict[str, Any]
    ) -> Answer | None:
        action, write, _ = judged.verdict
        place: dict[str, Any] = {"step": call.step if call else step, "tool_call_id": call_id}
        if action == "answer":
            known = self._content_of(judged.fork, write)
            result = {name: known[name] for name in ("result", "truncated", "result_lost") if name in known}
            return WriteInherited(data=WriteInheritedData(**result, **naming), **place), {
                "uses": write.facts["of"]
            }
        if action == "resend" or (call and (call.waits or call.decision) and _covers(call, judged)):
            return None
        earlier = self._earlier(judged)
        asked = ApprovalRequestedData(reason=self._reason_given(call) or reason_to_ask(earlier), **naming)
        return ApprovalRequested(data=asked, **place), {"earlier": earlier.model_dump(), "anew": True}

    def _reason_given(self, call: Call | None) -> str | None:
        """Readers take a call's newest request for what it asks, which may be a result and no approval."""
        if call is None or not call.waits:
            return None
        request = self.event_at(call.asked_seq)
        return request.data.get("reason") if request.type == "approval.requested" else None

    def _earlier(self, judged: _Judged) -> EarlierWrite:
        why, write, newer = judged.verdict
        place = {"fork_id": judged.fork.run_id, "seq": write.seq, "until": judged.until}
        place["overtaken_seq"] = newer and newer.seq
        return EarlierWrite.model_validate({**write_ref(write.facts["of"]).model_dump(), "why": why, **place})

    def _subjects_of(self, fork: RunKey, key: bytes, write: KnownWrite) -> Subjects:
        known = self._content_of(fork, write)
        in_arguments = _digests(key, subjects_in_arguments(known.get("arguments")))
        return Subjects(in_arguments, in_arguments | _digests(key, subjects_in_result(known.get("result"))))

    def _content_of(self, fork: RunKey, write: KnownWrite) -> Any:
        with self.connect() as connection:
            [record] = log.read_run(connection, fork, after=write.seq - 1, until=write.seq)
        return read_event(record).data

    def _arguments_of(self, call: Call) -> Any:
        return arguments_in(self.event_at(call.named_seq), call.id)

    def _judge_start(self, start: ToolStarted, call: Call | None) -> _Judged | None:
        data = start.data
        tool = data.name or (call.tool if call else None)
        if tool is None or (call and data.named_seq not in (None, call.named_seq)):
            return None  # the rules refuse it
        return self._judge(call, tool, self._arguments_at(start, call), data.compared_as)

    def _arguments_at(self, start: ToolStarted, call: Call | None) -> Any:
        data = start.data
        if call and data.arguments is None and data.name in (None, call.tool):
            return self._arguments_of(call)
        return data.arguments

    def _judge(
        self,
        call: Call | None,
        tool: str,
        arguments: Any,
        compared_as: dict[str, Any] | None,
        asked_for_next: Set[str] = frozenset(),
    ) -> _Judged | None:
        state = self.head.state
        effect = call.effect if call and call.tool == tool else state.effect_of(tool)
        if effect == "read" or state.phase != "running" or (call and not _can_be_answered(state, call)):
            return None
        forms = forms_of(state, tool, arguments, compared_as, self.event_at)
        known, fork, key = self._inheritance()
        claims = (state.calls.last_claim(each) for each in fingerprints(self.head.salt, tool, forms))
        was_made = any(each and each.attempts and each.claimed_seq > state.fork_seq for each in claims)
        own = set(fingerprints(key, tool, forms))
        # The copied history may have what an older policy said of an undeclared tool.
        undoing = self.author.policy.undoing_of(tool)
        undoing.update(state.spec(tool))
        parent = state.parent or {}
        within_call = parent.get("tool_call_id") if parent.get("run_id") == fork.run_id else None
        read_subjects = partial(self._subjects_of, fork, key)
        wish = Wish(tool, effect, undoing, own, asked_for_next, was_made, within_call, read_subjects)
        verdict = known.judge(wish)
        if verdict is None:
            return None
        is_sent_again = (
            call and call.attempts and call.operation_id == verdict.write.facts.get("operation_id")
        )
        if is_sent_again and verdict.write.used_seq:
            return None
        return _Judged(verdict, fork, known.newest_seq)

    def _inheritance(self) -> tuple[Inheritance, RunKey, bytes]:
        """Brought up to date, with the fork's run and key."""
        head, fork_id = self.head, self.head.state.fork_id or ""
        known = head.inheritance = head.inheritance or Inheritance(fork_id)
        fork, key, stored_seq = head.run, head.salt, head.state.seq - len(self.unsaved)
        with self.connect() as connection:
            if fork_id != head.run.run_id:
                row = self._lock_up_to(connection, fork_id)
                if row is None or not row.salt:
                    detail = f"run {head.run.run_id} is below the fork {fork_id}, which is erased or missing"
                    raise Refused("not_resumable", f"{detail}, so no write is known to be safe")
                fork, key, stored_seq = RunKey(row.run_no, fork_id), row.salt, row.seq
            if known.seq < stored_seq:
                unread = scattered.SeqRange(fork, known.seq + 1, stored_seq)
                for record in scattered.envelopes_in(connection, [unread], inheritance.TYPES)[fork_id]:
                    known.add(record)
                known.seq = stored_seq
        for record in self.unsaved:
            if fork != head.run:
                if use_in(record):  # until the fork's own note of it is read
                    known.add(replace(record, seq=stored_seq + 1, tool_call_id=None))
            elif record.seq > known.seq:
                known.seq = record.seq
                known.add(record)
        return known, fork, key

    def _lock_up_to(self, connection: Connection, fork_id: str) -> Row[Any, Any, Any] | None:
        """The runs in between come first, since the change may yet wake one, and each locks the fork too."""
        tenant, state = self.author.tenant, self.head.state
        is_own_child = (state.parent or {}).get("run_id") == fork_id
        for above in () if is_own_child else runs_above(connection, tenant, state):
            if above.run_id != fork_id:
                connection.execute(_LOCKED, {"run_id": above.run_id, "tenant": tenant}).all()
        return connection.execute(_LOCKED, {"run_id": fork_id, "tenant": tenant}).first()


def _digests(key: bytes, subjects: Set[str]) -> set[str]:
    return {digests.digest(key, each) for each in subjects}


def _can_be_answered(state: RunState, call: Call) -> bool:
    """Not while an attempt of the fork's own may have taken effect."""
    has_own_doubt = call.unsettled_attempt and call.named_seq > state.fork_seq
    return not (call.settled or call.dropped or call.ambiguous or call.outcome_unknown or has_own_doubt)


def _covers(call: Call, judged: _Judged) -> bool:
    """Whether the person was asked after the fork had heard of this write."""
    asked = call.earlier or {}
    return asked.get("fork_id") == judged.fork.run_id and asked["until"] >= judged.verdict.write.seq
