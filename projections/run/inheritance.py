"""What a fork knows of the writes of earlier runs, and what that means for a call of its own.

Each known write has a bearing, by where it stands to the fork point:

  later    The fork's history does not show it. It answers one equal call, and holds up the tool's others.
  retry    It is in the turn that the fork goes on with, and an equal call there is surely the same write.
  earlier  It is in the history, and an equal call may be a slip or a new wish. A person says which.
  none     It is in the history, and may be made again. A fork from an earlier point will still need it.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from firstcause.eventstore.own_events import WriteKnown
from firstcause.eventstore.records import COPIED, Record
from firstcause.eventstore.signals import Effect
from firstcause.projections.run.evolve import counts
from firstcause.projections.run.repeats import sets_a_value
from firstcause.projections.run.views import EarlierWrite, WriteRef

TYPES = ("write.known", "write.inherited", "inheritance.used", "tool.started", "message.added")
"""An `Inheritance` needs no others."""

_REASONS = {
    "other": "this tool has already written in {}",
    "same": "the same write has already been made in {}",
    "overtaken": "the same write was made in {}, and this tool has written since",
    "unproven": "the same write was sent in {}, and may have taken effect",
}
_AFTER_ALL = (2**63, 0)


def write_ref(of: Sequence[Any]) -> WriteRef:
    return WriteRef(run_id=of[0], step=of[1], tool_call_id=of[2])


def reason_to_ask(earlier: EarlierWrite) -> str:
    place = f"run {earlier.run_id}, as call {earlier.tool_call_id} of step {earlier.step}"
    return _REASONS[earlier.why].format(place)


@dataclass(slots=True, eq=False)
class KnownWrite:
    seq: int
    at: int
    facts: WriteKnown.Facts
    used_seq: int = 0

    @property
    def order(self) -> tuple[int, int]:
        return self.at, self.seq

    @property
    def is_later(self) -> bool:
        return self.facts["bearing"] == "later"


class Verdict(NamedTuple):
    action: Literal["answer", "resend", "other", "same", "overtaken", "unproven"]
    """Past the first two, it is why a person must decide."""
    write: KnownWrite


class Inheritance:
    """A fold of one fork's envelopes. It holds digests, and no content."""

    def __init__(self, fork_id: str) -> None:
        self.fork_id = fork_id
        self.seq = 0
        """How far its owner has read."""
        self.newest_seq = 0
        """That of the newest known write."""
        self._writes: dict[tuple[Any, ...], KnownWrite] = {}
        self._by_fingerprint: defaultdict[str, list[KnownWrite]] = defaultdict(list)
        self._later: defaultdict[str | None, list[KnownWrite]] = defaultdict(list)
        self._done_ids: set[str | None] = set()
        self._reached: dict[str | None, tuple[int, int]] = {}
        """By tool: the newest of its writes that the fork has gone past."""
        self._request_seq = 0

    def add(self, record: Record[Any]) -> None:
        facts = record.facts
        if record.type == "write.known":
            if facts["fork"] == self.fork_id:
                self._learn(KnownWrite(record.seq, record.happened_at, facts))
        elif COPIED in facts or not counts(record):
            return
        elif record.type == "message.added":
            if facts.get("role") == "user" and not facts.get("repeats"):
                self._request_seq = record.seq
        elif "overrides" in facts:
            self._reached[facts["overrides"]] = _AFTER_ALL
        elif write := self._writes.get(tuple(facts.get("uses", ()))):
            write.used_seq, tool = record.seq, write.facts.get("tool")
            self._reached[tool] = max(self._reached.get(tool, write.order), write.order)

    def _learn(self, write: KnownWrite) -> None:
        facts = write.facts
        if outdated := self._writes.get(tuple(facts["of"])):
            write.used_seq = outdated.used_seq
        self._writes[tuple(facts["of"])], self.newest_seq = write, write.seq
        if facts["ending"] == "done" and facts.get("operation_id"):
            self._done_ids.add(facts["operation_id"])
        if facts["bearing"] != "none":
            for fingerprint in facts.get("fps", ()):
                self._by_fingerprint[fingerprint].append(write)
        may_have_acted = facts["ending"] == "unsettled" and not facts.get("delegates")
        if write.is_later and (facts["ending"] == "done" or may_have_acted):
            self._later[facts.get("tool")].append(write)

    def _standing(self, writes: Iterable[KnownWrite]) -> list[KnownWrite]:
        """Without those that later news has replaced. The oldest first."""
        standing = (
            each
            for each in writes
            if self._writes[tuple(each.facts["of"])] is each
            and (each.facts["ending"] == "done" or each.facts.get("operation_id") not in self._done_ids)
        )
        return sorted(standing, key=lambda each: each.order)

    def judge(
        self, tool: str, effect: Effect, fingerprints: Iterable[str], *, was_made_since: bool
    ) -> Verdict | None:
        """None if the call may run. `was_made_since`: its run has itself made an equal write."""
        equal = self._standing({each for one in fingerprints for each in self._by_fingerprint.get(one, ())})
        unused = [each for each in equal if not each.used_seq]
        if verdict := self._answer(tool, [each for each in unused if each.facts["ending"] == "done"]):
            return verdict
        if unsettled := next((each for each in unused if each.facts["ending"] == "unsettled"), None):
            can_resend = effect == "idempotent_write" and unsettled.facts.get("operation_id")
            return Verdict("resend" if can_resend else "unproven", unsettled)
        once_only = [each for each in equal if not each.facts.get("repeatable")]
        if once_only and not was_made_since:
            is_certain = once_only[-1].facts["ending"] in ("done", "answered")
            return Verdict("same" if is_certain else "unproven", once_only[-1])
        # The model has not heard of such a write, or only just now.
        unheard = self._standing(
            each for each in self._later.get(tool, ()) if not 0 < each.used_seq < self._request_seq
        )
        return Verdict("other", min(unheard, key=lambda each: bool(each.used_seq))) if unheard else None

    def _answer(self, tool: str, done: list[KnownWrite]) -> Verdict | None:
        retried = [each for each in done if each.facts["bearing"] == "retry" and not self._request_seq]
        answers = [each for each in done if each.is_later] or retried
        # Basic, pro and basic again: the first result no longer says what the value is.
        reached = self._reached.get(tool, (0, 0)) if sets_a_value(tool) else (0, 0)
        if current := next((each for each in answers if each.order > reached), None):
            return Verdict("answer", current)
        return Verdict("overtaken", answers[-1]) if answers else None
