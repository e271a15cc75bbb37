"""Writes a fork's first events: a copy of its source's history, and the writes that it must know of.

The history is copied, and not referred to, so that each run's chain stands alone and no digest is compared
across two runs' keys. The restricted parts of errors are not copied. On SQLite, other writers wait for the
copy.
"""

from contextlib import nullcontext
from typing import Any

from firstcause.api.local.base import LocalBase
from firstcause.api.local.change import Change, Locked
from firstcause.api.local.fork_checks import checked_records
from firstcause.api.local.known_writes import Write, record_at
from firstcause.eventstore import bodies, codec, log
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.records import COPIED, Record, read_event
from firstcause.projections.run.state import RunState

_EVENTS_AT_ONCE = 200
_BYTES_AT_ONCE = 4 * 2**20


class ForkHistory:
    """Stores what it has gathered every so often, within the fork's one transaction."""

    def __init__(self, store: LocalBase, fork: Locked, source: RunKey) -> None:
        self._store, self._connection, self._source = store, fork.connection, source
        self._head = fork.change.head
        self.change = self._new_change()
        self._events = self._bytes = 0
        self._seq_of_ending: dict[tuple[str, int], int] = {}
        """By the run and seq that an event about a call had at first: its seq here."""
        self._seq_of_use: dict[tuple[Any, ...], int] = {}
        self._last_write_seq = 0

    def _new_change(self) -> Change:
        return Change(self._head, self._store.author, lambda: nullcontext(self._connection), held=False)

    def save(self) -> None:
        if commit := self.change.to_commit():
            self._store.writer.apply(self._connection, self.change, commit)
        self.change, self._events, self._bytes = self._new_change(), 0, 0

    def _added(self, size: int) -> None:
        self._events, self._bytes = self._events + 1, self._bytes + size
        if self._events >= _EVENTS_AT_ONCE or self._bytes >= _BYTES_AT_ONCE:
            self.save()

    def copy(self, until: int, system: Any, family_id: str, generation: int) -> None:
        """Each event keeps its seq and id, since facts and frameworks refer to them."""
        for record in checked_records(self._connection, self._store.tenant, self._source, until):
            if record.seq == 1:
                self._start(record, system, {"family": family_id, "generation": generation})
            else:
                self._copy(record, is_replaced=system is not None and self._is_the_prompt(record))

    def _start(self, started: Record, system: Any, place: dict[str, Any]) -> None:
        data = read_event(started).data | ({} if system is None else {"system": system})
        facts = started.facts | place | {"fork": self._head.run.run_id, "forked_from": self._source.run_id}
        if len(text := codec.dumps(data)) > codec.MAX_EVENT_BYTES:
            raise codec.too_large()
        self.change.append_copy(started, facts | ({} if system is None else {"system": True}), text)

    def _is_the_prompt(self, record: Record) -> bool:
        return record.facts.get("role") == "system" and not self._head.state.user_messages

    def _copy(self, record: Record, *, is_replaced: bool = False) -> None:
        facts = {COPIED: self._source.run_id} | (codec.loads(record.facts_json) if record.facts_json else {})
        # The fork is told anew of each write that an earlier fork knew.
        text = b"{}" if record.type == "write.known" else bodies.text_of(record.content) or b"{}"
        self.change.append_copy(record, facts | ({"ignored": True} if is_replaced else {}), text)
        if "uses" in facts:
            self._seq_of_use[tuple(facts["uses"])] = record.seq
        if record.tool_call_id:
            self._seq_of_ending[facts[COPIED], record.seq] = record.seq
            is_write = self._head.state.effect_of(record.tool) != "read"
            if is_write and record.type in ("tool.started", "write.inherited"):
                self._last_write_seq = record.seq
        self._added(len(text))

    def carry_over(self, run: RunKey, after: int, state: RunState) -> None:
        """The labels of a run's later events, and the messages there that still wait for their turn."""
        waiting = {seq for seq, _ in state.queued}
        for envelope in log.read_run(self._connection, run, after=after, content=False):
            if envelope.type == "run.labelled" or envelope.seq in waiting:
                record = record_at(self._connection, run, envelope.seq)
                ids = [record.id, record.facts.get("message_id", record.id)]
                self.save()
                if not self.change.look_up(ids):
                    self.change.append_copy(record, {COPIED: run.run_id} | record.facts, _text_of(record))

    def tell(self, write: Write, newest: RunState) -> None:
        """`newest` is the state of the family's live run, whose word on the tool counts."""
        overwrites = newest.spec(write.facts["tool"]).get("writes") == "overwrite"
        write.tell(self.change, self._bearing_of(write, overwrites))
        self._added(len(codec.dumps(write.data)))

    def _bearing_of(self, write: Write, overwrites: bool) -> str:
        facts = write.facts
        anchor = facts["anchor"]
        seq = self._seq_of_use.get(tuple(facts["of"])) or (anchor and self._seq_of_ending.get(tuple(anchor)))
        if not seq:
            return "later"
        is_of_this_turn = seq > self._head.state.request_seq
        if facts["ending"] == "unsettled":
            return "earlier"
        if facts["repeatable"]:
            return "none"
        if facts["ending"] != "done" or overwrites:
            return "earlier" if is_of_this_turn else "none"
        # The history does not show a child's writes. After another write, an equal one may be meant anew.
        is_below = anchor is not None and anchor[0] != facts["of"][0]
        return "retry" if is_of_this_turn and (is_below or seq >= self._last_write_seq) else "earlier"


def _text_of(record: Record) -> bytes:
    return codec.dumps(read_event(record).data)
