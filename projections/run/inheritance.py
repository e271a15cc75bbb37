"""What a fork knows of the writes of earlier runs, and what that means for a call of its own.

Each known write has a bearing, by where it stands to the fork point:

  later    The fork's history does not show it. It answers one equal call, and holds up the tool's others.
  retry    It is in the turn that the fork goes on with, and an equal call there is surely the same write.
  earlier  It is in the history, and an equal call may be a slip or a new wish. A person says which.
  none     It is in the history, and may be made again. A fork from an earlier point will still need it.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from firstcause.eventstore.own_events import WriteKnown
from firstcause.eventstore.records import COPIED, Record
from firstcause.eventstore.signals import Effect
from firstcause.projections.run.evolve import counts
from firstcause.projections.run.views import EarlierWrite, WriteRef

TYPES = ("write.known", "write.inherited", "inheritance.used", "tool.started", "message.added")
"""An `Inheritance` needs no others."""

_REASONS = {
    "other": "this tool has already written in {}",
    "same": "the same write has already been made in {}",
    "overtaken": "the same write was made in {}, and this tool has written since",
    "unproven": "the same write was sent in {}, and may have taken effect",
}
# Wider than `sets_a_value`: a wrong guess there would repeat a write, and here it only costs a question.
_OVERWRITING_WORDS = frozenset(
    {"set", "update", "change", "switch", "assign", "edit", "modify", "patch", "put", "rename", "replace"}
    | {"save", "upsert", "write"}
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def can_be_overwritten(tool: str) -> bool:
    """Whether a write of this tool may undo the one before it."""
    return any(word.lower() in _OVERWRITING_WORDS for word in _WORD.findall(tool))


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
    overtaken_by: KnownWrite | None = None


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
        self._by_tool: defaultdict[str | None, list[KnownWrite]] = defaultdict(list)
        """Those that have taken effect, or may have."""
        self._done_ids: set[str | None] = set()
        self._tools_run: set[str | None] = set()
        """By the fork itself, and so after the known writes."""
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
        elif write := self._writes.get(tuple(facts.get("uses", ()))):
            write.used_seq = record.seq
        elif "overrides" in facts or record.type == "tool.started":
            self._tools_run.add(facts.get("overrides", record.tool))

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
        if facts["ending"] == "done" or may_have_acted:
            self._by_tool[facts.get("tool")].append(write)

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
        self, tool: str, effect: Effect, fingerprints: Sequence[str], *, was_made_since: bool
    ) -> Verdict | None:
        """None if the call may run. `was_made_since`: its run has itself made an equal write."""
        equal = self._standing({each for one in fingerprints for each in self._by_fingerprint.get(one, ())})
        unused = [each for each in equal if not each.used_seq]
        if answers := self._answers(unused):
            return self._unless_overtaken("answer", answers, tool, fingerprints)
        if unsettled := next((each for each in unused if each.facts["ending"] == "unsettled"), None):
            if effect == "idempotent_write" and unsettled.facts.get("operation_id"):
                return self._unless_overtaken("resend", [unsettled], tool, fingerprints)
            return Verdict("unproven", unsettled)
        once_only = [each for each in equal if not each.facts.get("repeatable")]
        if once_only and not was_made_since:
            if once_only[-1].facts["ending"] in ("done", "answered"):
                return self._unless_overtaken("same", once_only[-1:], tool, fingerprints)
            return Verdict("unproven", once_only[-1])
        # The model has not heard of such a write, or only just now.
        unheard = self._standing(
            each
            for each in self._by_tool.get(tool, ())
            if each.is_later and not 0 < each.used_seq < self._request_seq
        )
        return Verdict("other", min(unheard, key=lambda each: bool(each.used_seq))) if unheard else None

    def _answers(self, unused: list[KnownWrite]) -> list[KnownWrite]:
        done = [each for each in unused if each.facts["ending"] == "done"]
        retried = [each for each in done if each.facts["bearing"] == "retry" and not self._request_seq]
        return [each for each in done if each.is_later] or retried

    def _unless_overtaken(
        self,
        action: Literal["answer", "resend", "same"],
        equal: list[KnownWrite],
        tool: str,
        fingerprints: Sequence[str],
    ) -> Verdict:
        """After basic and then pro, the result of basic no longer says what the value is."""
        if not can_be_overwritten(tool):
            return Verdict(action, equal[0])
        if tool in self._tools_run:
            return Verdict("overtaken", equal[-1])
        others = self._standing(
            each for each in self._by_tool[tool] if set(fingerprints).isdisjoint(each.facts.get("fps", ()))
        )
        current = [each for each in equal if not others or each.order > others[-1].order]
        return Verdict(action, current[0]) if current else Verdict("overtaken", equal[-1], others[-1])
