"""One atomic change to a run, worked out in memory: its new events, and the rows that they imply."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sqlalchemy import Connection, Row

from firstcause.api.local import echoes, inheriting
from firstcause.api.local.budgets import check_budgets
from firstcause.api.local.head import Author, Head
from firstcause.api.local.resends import check_same, resent_ids
from firstcause.eventstore import bodies, clock, codec, log, scattered
from firstcause.eventstore.catalog import INTENTS
from firstcause.eventstore.database import Commit, Insert
from firstcause.eventstore.database import Row as Values
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.events import (
    DecisionRecorded,
    DecisionRecordedData,
    NewEvent,
    RunCancelled,
    RunCancelledData,
    RunStarted,
    ToolStarted,
)
from firstcause.eventstore.own_events import ErrorClassified, WriteRepeated, WriteRepeatedData
from firstcause.eventstore.records import EARLY, MAX_SEQ, Record, chain_hash, read_event, to_event, upcast
from firstcause.eventstore.stored import Event
from firstcause.projections import run_index, snapshots
from firstcause.projections.causes.failures import arguments_in
from firstcause.projections.drafts import Draft, draft_own
from firstcause.projections.run import rules
from firstcause.projections.run.append_context import SameAs
from firstcause.projections.run.calls import Call, CallKey
from firstcause.projections.run.decide import NEWS_OF_A_WRITE, Decider
from firstcause.projections.run.decide_tool_events import EXPIRED, ONLY_A_PERSON_ANSWERS
from firstcause.projections.run.digests import digest
from firstcause.projections.run.evolve import evolve, wakes
from firstcause.projections.secrets.credentials import REDACTED
from firstcause.projections.secrets.early_errors import LateSecrets, late_secrets_in
from firstcause.projections.secrets.echoes import MAY_ECHO
from firstcause.projections.snapshots import Connect
from firstcause.recorder.schemas import Mismatch, Schema

_FROM_PEOPLE = ("message.added", "message.queued", "decision.recorded", "run.reopened")


class Change:
    def __init__(
        self, head: Head, author: Author, connect: Connect, *, held: bool, now: int | None = None
    ) -> None:
        self.head = head
        self.state = head.state
        self.connect = connect
        self.held = held
        self.columns: dict[str, Any] = {}
        """Further columns of the run's row to write."""
        self.first_lease: dict[str, Any] = {}
        """The epoch and worker of a run that is held from its first event."""
        self.wakes_ancestors = False
        """A person has acted on a child run, for which the run at the top may be parked."""
        self.for_the_fork: list[dict[str, Any]] = []
        """What this run did about the known writes of the fork above it, which that fork must note."""
        self.late_calls: dict[CallKey, None] = {}
        """The calls of a closed run that have had news, which its fork must hear."""
        self.late_secrets: list[LateSecrets] = []
        """Those of new arguments, which the run's early errors may quote."""
        self.whole_log: list[Record] | None = None
        """The run's events before this change, if all of them have been read. None is then read again."""
        self._author = author
        self._salts: list[bytes] = []
        self._follows = head.hash
        self._ahead = echoes.Ahead()
        self._records: list[Record] = []
        self._known: dict[str, Record] = {}
        self._data: dict[int, Any] = {}
        """By seq, the content of the new events, which spares decoding it again."""
        self._labels: list[Mapping[str, Any]] = []
        self._now = max(now or clock.now(), head.state.updated_at)
        head.use_archive(connect)

    def look_up(self, ids: list[str]) -> dict[str, Record]:
        """Reads which of these ids are stored, so that `append` can tell resends."""
        found: dict[str, Record] = {}
        if self.whole_log is not None:
            wanted = set(ids)
            found = {record.id: record for record in self.whole_log if record.id in wanted}
        elif self.state.seq:
            with self.connect() as connection:
                found = log.read_by_id(connection, self.head.run, ids)
        self._known.update(found)
        return found

    def append(
        self, drafts: list[Draft], expected_seq: int | None = None, epoch: int | None = None
    ) -> list[Event]:
        return list(map(self._to_event, self._add_all(drafts, expected_seq, epoch)))

    def append_quietly(self, drafts: list[Draft]) -> list[Record]:
        """`append` for a caller who needs no content back."""
        return self._add_all(drafts, None, None)

    def _add_all(self, drafts: list[Draft], expected_seq: int | None, epoch: int | None) -> list[Record]:
        """Resends, epoch, seq, rules: in this order a lost reply never turns a success into a conflict."""
        resent = resent_ids(drafts, self._known, self.state, epoch, self.head.salt) if self._known else set()
        if fresh := [draft for draft in drafts if draft.event.id not in resent]:
            self._check_turn(fresh, expected_seq, epoch)
            if self.state.deadline and any(draft.event.type in _FROM_PEOPLE for draft in fresh):
                self.enforce_deadline()
        first = len(self._records)
        self._salts = bodies.new_salts(len(drafts)) if len(drafts) > 2 else []
        repeated: dict[int, Record] = {}
        added: dict[str, Record] = {}
        ahead = self._ahead = echoes.Ahead(drafts)
        for place, draft in enumerate(drafts):
            ahead.place = place
            event_id = draft.event.id
            if event_id in added:
                check_same(draft, added[event_id], self.head.salt)
            elif event_id in resent:
                record = self._known[event_id]
                classified = "sig" in record.facts
                for each in self._records_at(record.seq, with_next=True) if classified else [record]:
                    repeated[each.seq] = each
            elif isinstance(outcome := self._add(draft, epoch), SameAs):
                repeated[outcome.seq] = self._records_at(outcome.seq)[0]
            else:
                added[event_id] = outcome
        records = self._records[first:]
        if not repeated:
            return records
        by_seq = repeated | {record.seq: record for record in records}
        return [by_seq[seq] for seq in sorted(by_seq)]

    def _to_event(self, record: Record) -> Event:
        data = self._data.get(record.seq)
        return read_event(record) if data is None else to_event(record, data)

    def append_own(self, event: NewEvent, facts: Mapping[str, Any] | None = None) -> Event:
        """Adds one of the events that only the store writes."""
        self._add(draft_own(event), None, facts=facts)
        return self._to_event(self._records_at(self.state.seq)[0])

    def append_copy(self, original: Record, facts: dict[str, Any], text: bytes) -> None:
        """Adds another run's event to a fork's history. It has been judged, so it is not judged again."""
        record = replace(original, run_id=self.state.run_id, seq=self.state.seq + 1, facts=facts)
        record.at = None if record.seq == 1 else original.happened_at
        record.recorded_at, record.recorded_by = self._now, self._author.name
        if record.type in run_index.LABELLING:
            self._labels.append(codec.loads(text).get("labels", {}))
        self._seal(record, text)
        evolve(self.state, upcast(record))

    @property
    def is_empty(self) -> bool:
        """Its head is still the stored one."""
        return self.head.hash == self._follows and not self.columns

    @property
    def needs_the_lock(self) -> bool:
        """It reaches other runs or earlier events, and is stored in one transaction with those changes."""
        return bool(self.wakes_ancestors or self.for_the_fork or self.late_calls or self.late_secrets)

    @property
    def heir(self) -> inheriting.Heir:
        return inheriting.Heir(self.head, self._author, self.connect, self._records, self.event_at)

    def answer_instead(self, start: ToolStarted) -> None:
        """After a fork has refused this start: stores the call's inherited result, or the question."""
        if answer := self.heir.in_place_of(start):
            self.append_own(*answer)

    def enforce_deadline(self) -> bool:
        """Cancels a run whose deadline passed with no worker to see it, before anything can undo that."""
        state = self.state
        is_open = state.guarded and state.phase != "completed" and not state.erased
        # A run that is cancelled already may have been given an approval since, which the deadline voids.
        is_news = not state.cancellation or (
            not state.is_past_deadline(state.updated_at)
            and any(call.has_unused_approval for call in state.calls.open())
        )
        if is_due := is_open and is_news and state.is_past_deadline(self._now):
            self.append_own(RunCancelled(data=RunCancelledData(reason="deadline")))
        return is_due

    def _check_turn(self, fresh: list[Draft], expected_seq: int | None, epoch: int | None) -> None:
        state = self.state
        kinds = {draft.event.type for draft in fresh}
        if state.guarded and state.seq and not kinds.isdisjoint(INTENTS):
            rules.check_epoch(state, epoch)
            if "model.requested" in kinds or "tool.started" in kinds:
                self.check_adopted()
                if self.held and epoch is None:
                    raise rules.run_held(state)
        self.check_seq(expected_seq)

    def check_seq(self, expected_seq: int | None) -> None:
        state = self.state
        if expected_seq is not None and expected_seq != state.seq:
            detail = f"expected run {state.run_id} to end at seq {expected_seq}, and it ends at {state.seq}"
            raise Refused("seq_conflict", detail, {"expected": expected_seq, "actual": state.seq})

    def check_adopted(self) -> None:
        if self.head.needs_adoption:
            raise Refused(
                "not_resumable",
                f"run {self.state.run_id} was restored while open, and the original may have gone on: "
                "an admin must adopt it first",
            )

    def _add(
        self,
        draft: Draft,
        epoch: int | None,
        error: Record | None = None,
        facts: Mapping[str, Any] | None = None,
    ) -> Record | SameAs:
        """The event's record. The store's own events that follow from it are added too."""
        kind = draft.event.type
        if kind in MAY_ECHO:
            recent = partial(self._recent, draft.event.caused_by)
            quotable = echoes.behind(draft, self.state, self._ahead, recent, self.event_at)
            draft = echoes.unechoed(draft, quotable)
            facts = {**(facts or {}), EARLY: True} if quotable.is_early else facts
        event, state = draft.event, self.state
        record = self._envelope(event)
        if facts:
            record.facts.update(facts)
        if state.fork_id and type(event) is ToolStarted:
            record.facts.update(self.heir.check_start(event))
        if draft.original:
            record.facts["as_sent"] = digest(self.head.salt, draft.original.data)
        outcome = self.decider(epoch).decide(event, record)
        if isinstance(outcome, SameAs):
            return outcome
        if kind == "model.requested" and (state.budget or state.parent) and state.guarded:
            with self.connect() as connection:
                record.note({"priced": check_budgets(connection, self._author.tenant, state)})
        elif record.facts.get("decision") == "approve":
            self._check_can_run(record)
            if "edits" in record.facts:
                self._check_edit(record.tool, draft.data["arguments"])
        if state.parent and state.is_run_by_a_call and (epoch is None or record.late):
            self.wakes_ancestors |= state.guarded and wakes(record)
        if error is not None:
            record.tool, record.provider, record.model = error.tool, error.provider, error.model
            record.late = error.late and type(event) is ErrorClassified
            record.note({EARLY: EARLY in error.facts})
        if kind in run_index.LABELLING and not state.erased:
            self._labels.append(event.data.labels)
        if type(event) is RunStarted:
            record.facts.update(self.first_lease)
            if event.data.parent and event.data.mode == "guarded":
                with self.connect() as connection:
                    record.note({"fork": inheriting.fork_above(connection, record.tenant, event.data.parent)})
        if not state.erased:
            self._data[record.seq] = draft.data
        self._seal(record, draft.text, draft.restricted)
        evolve(state, record)
        if state.first_early_error and (late := late_secrets_in(record, draft.data)):
            self.late_secrets.append(late)
        if self.head.leased and kind in ("run.completed", "run.failed") and not record.late:
            self.set_lease(None)
        if outcome is not None:
            links: dict[str, Any] = {
                name: getattr(record, name) for name in ("step", "tool_call_id", "request_id")
            }
            links["at"] = event.at
            finding = (
                WriteRepeated(caused_by=record.id, data=outcome, **links)
                if isinstance(outcome, WriteRepeatedData)
                else ErrorClassified(caused_by=record.id, data=outcome, **links)
            )
            self._add(draft_own(finding), None, record)
        if state.fork_id or state.forked_to:
            self._follow_in_a_family(record)
        return record

    def _follow_in_a_family(self, record: Record) -> None:
        state = self.state
        if state.forked_to:
            if record.tool_call_id is not None and record.type in NEWS_OF_A_WRITE:
                self.late_calls[record.step or 0, record.tool_call_id] = None
            return
        if state.fork_id != state.run_id and (used := inheriting.use_in(record)):
            self.for_the_fork.append(used)
        for event, facts in self.heir.answers_after(record):
            self._add(draft_own(event), None, facts=facts)

    def _check_can_run(self, approval: Record) -> None:
        if not self.state.guarded:
            return
        key = (approval.step or 0, approval.tool_call_id or "")
        if (stored := self.whole_log) is None:
            with self.connect() as connection:
                of_call = {scattered.SeqRange(self.head.run): [key]}
                stored = scattered.of_calls(connection, self._author.tenant, of_call)[approval.run_id]
        requests = [
            each
            for each in (*stored, *self._records)
            if each.type == "approval.requested" and (each.step, each.tool_call_id) == key
        ]
        if requests and read_event(requests[-1]).data.get("reason") == ONLY_A_PERSON_ANSWERS:
            detail = f"only a person can answer this tool, as {approval.tool} has no function to run"
            raise Refused("invalid_event", f"{detail}: supply its result, or reject it")

    def _check_edit(self, tool: str | None, arguments: Any) -> None:
        from referencing.exceptions import Unresolvable

        if REDACTED.encode() in codec.dumps(arguments):
            problem = f"{REDACTED} stands for a masked value, and the tool would get that word itself"
            raise Refused("invalid_event", f"data.arguments: {problem}")
        seq = self.state.declared_at.get(tool or "")
        for declared in self.event_at(seq).data.get("tools", ()) if seq else ():
            if declared["name"] == tool and declared.get("schema"):
                try:
                    Schema(declared["schema"]).check(arguments)
                except Mismatch as mismatch:
                    raise Refused("invalid_event", f"data.arguments: {mismatch}") from None
                except Unresolvable:
                    problem = "the tool's schema refers to a part that it lacks, so they cannot be checked"
                    raise Refused("invalid_event", f"data.arguments: {problem}") from None

    def enforce_expiries(self) -> bool:
        """Rejects the calls whose time for a decision has passed."""
        waiting = self.state.calls.waiting.values() if self.state.has_approval_timeouts else ()
        expired = [call for call in waiting if call.expires_at and call.expires_at <= self._now]
        for call in expired:
            data = DecisionRecordedData(decision="reject", reason=EXPIRED)
            self.append_own(DecisionRecorded(step=call.step, tool_call_id=call.id, data=data))
        return bool(expired)

    def decider(self, epoch: int | None = None) -> Decider:
        # Once a run is erased, nothing new is comparable, so nothing new can be guessed from a digest.
        key = os.urandom(bodies.SALT_BYTES) if self.state.erased else self.head.salt
        policy = self._author.policy
        return Decider(self.state, key, policy, epoch, self.held, self._find_event, self._arguments_of)

    def _arguments_of(self, call: Call) -> Any:
        return arguments_in(self.event_at(call.named_seq), call.id)

    def set_lease(self, until: int | None) -> None:
        self.columns["lease_until"] = until
        self.head.leased = self.held = until is not None

    def _envelope(self, event: NewEvent) -> Record:
        seq = self.state.seq + 1
        if seq > MAX_SEQ:
            raise Refused("too_large", f"a run may hold at most {MAX_SEQ:,} events")
        # A resent start that is judged as a new one, and allowed, cannot have the first one's id.
        event_id = event.id
        if event_id in self._known:
            event_id = hashlib.sha256(f"{event_id} {seq}".encode()).hexdigest()[:16]
        return Record(
            self._author.tenant,
            self.state.run_id,
            seq,
            event_id,
            event.type,
            event.version,
            event.step,
            event.tool_call_id,
            event.request_id,
            event.caused_by,
            None if event.at is None else clock.to_micros(event.at),
            self._now,
            self._author.name,
        )

    def _seal(self, record: Record, text: bytes, restricted_text: bytes | None = None) -> None:
        salt = self.head.salt if record.seq == 1 else self._salts.pop() if self._salts else None
        content = bodies.new_body(text, salt)
        restricted = None if restricted_text is None else bodies.new_body(restricted_text)
        if self.state.erased:
            content = bodies.withheld(content.digest)
            restricted = restricted and bodies.withheld(restricted.digest)
        record.content = content.stored
        record.restricted = restricted.stored if restricted else None
        record.facts_json = codec.dumps(record.facts) if record.facts else b""
        record.hash = chain_hash(
            self.head.hash, record, content.digest, restricted.digest if restricted else None
        )
        self.head.hash = record.hash
        self._records.append(record)

    def _find_event(self, event_id: str) -> Record | None:
        pending = next((record for record in reversed(self._records) if record.id == event_id), None)
        return pending or self.look_up([event_id]).get(event_id)

    def _recent(self, cause_id: str | None) -> list[Record]:
        """The newest envelopes, and that of the named cause however old it is."""
        records = self._records[-echoes.RECENT_EVENTS :]
        after, until = max(0, self.state.seq - echoes.RECENT_EVENTS), self.state.seq - len(records)
        if after < until:
            with self.connect() as connection:
                records += log.read_run(connection, self.head.run, after=after, until=until, content=False)
        cause = self._find_event(cause_id) if cause_id else None
        return [*records, cause] if cause else records

    def event_at(self, seq: int) -> Event:
        return read_event(self._records_at(seq)[0])

    def all_events(self) -> list[Event]:
        """The run's events with this change's. Empty unless all of them are at hand."""
        return [read_event(each) for each in (*self.whole_log, *self._records)] if self.whole_log else []

    def _records_at(self, seq: int, *, with_next: bool = False) -> list[Record]:
        if self._records and seq >= self._records[0].seq:
            return [self._records[seq - self._records[0].seq]]
        if self.whole_log:
            return self.whole_log[seq - 1 : seq + with_next]
        with self.connect() as connection:
            return list(log.read_run(connection, self.head.run, after=seq - 1, until=seq + with_next))

    def to_commit(self) -> Commit | None:
        """None if nothing was added."""
        if not self._records:
            return None
        head, state = self.head, self.state
        summary = run_index.run_columns(state)
        columns = dict(sorted(summary.items() - head.columns.items()))
        columns.update(self.columns, hash=head.hash)
        head.columns = summary
        return Commit(*head.run, self._follows, state.seq, columns, self.rows(), flags=("unfed",))

    def rows(self) -> dict[Insert, list[Values]]:
        """All that it writes but the run's own row. Ask once: the head then counts on their being stored."""
        head, state = self.head, self.state
        rows = log.rows_for(head.run.run_no, self._records, head.firsts)
        if any(self._labels):
            tenant = self._author.tenant
            labels = (row for each in self._labels for row in run_index.label_rows(tenant, head.run, each))
            rows[run_index.INSERT_LABELS] = list(dict.fromkeys(labels))
        if snapshots.is_due(state, head.saved_seq):
            rows.update(snapshots.take_snapshot(head.run, state))
            head.saved_seq = state.seq
        return rows


@dataclass(frozen=True)
class Locked:
    change: Change
    connection: Connection
    row: Row[Any]
    """The run's row before the change, with `held` and the database's `now`."""
