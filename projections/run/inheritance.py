"""What a fork knows of the writes of earlier runs, and what that means for a call of its own.

Each known write has a bearing, by where it stands to the fork point:

  later    The fork's history does not show it. It answers one equal call, and holds up the tool's others.
  retry    It is in the turn that the fork goes on with, and an equal call there is surely the same write.
  earlier  It is in the history, and an equal call may be a slip or a new wish. A person says which.
  none     It is in the history, and may be made again. A fork from an earlier point will still need it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from firstcause.eventstore.events import Undoing
from firstcause.eventstore.own_events import WriteKnown
from firstcause.eventstore.records import COPIED, Record
from firstcause.eventstore.signals import Effect
from firstcause.projections.run import tool_names
from firstcause.projections.run.evolve import counts
from firstcause.projections.run.views import EarlierWrite, WriteRef

TYPES = ("write.known", "write.inherited", "inheritance.used", "tool.started", "message.added")
"""An `Inheritance` needs no others."""

_REASONS = {
    "other": "this tool has already written in {}",
    "same": "the same write has already been made in {}",
    "overtaken": "the same write was made in {}, and a newer write may have undone it",
    "unproven": "the same write was sent in {}, and may have taken effect",
}


def write_ref(of: Sequence[Any]) -> WriteRef:
    return WriteRef(run_id=of[0], step=of[1], tool_call_id=of[2])


def reason_to_ask(earlier: EarlierWrite) -> str:
    place = f"run {earlier.run_id}, as call {earlier.tool_call_id} of step {earlier.step}"
    return _REASONS[earlier.why].format(place)


class Subjects(NamedTuple):
    """Digests, under the fork's key, of the values that may name what a write acts on."""

    in_arguments: Set[str]
    in_all: Set[str]
    """With those in its result."""


class _NewWrite(NamedTuple):
    """One that the fork or a run below it has made."""

    tool: str
    call_id: str | None
    subjects: Set[str]


def may_be_linked(subjects: Set[str], earlier: Set[str]) -> bool:
    """A write without subjects may concern anything. Such are an erased one, and one without arguments."""
    return not (subjects and earlier and earlier.isdisjoint(subjects))


@dataclass(slots=True, eq=False)
class KnownWrite:
    seq: int
    at: int
    facts: WriteKnown.Facts
    used_seq: int = 0
    subjects: Subjects | None = None
    """Read from its content when they are first needed."""

    @property
    def order(self) -> tuple[int, int]:
        return self.at, self.seq

    @property
    def is_later(self) -> bool:
        return self.facts["bearing"] == "later"

    @property
    def waited_for_a_child(self) -> bool:
        """It has no result yet, and what it has done is in its children's writes, which are known."""
        return self.facts["ending"] == "unsettled" and bool(self.facts.get("delegates"))


@dataclass(frozen=True)
class Wish:
    """A write that a fork, or a run below it, asks for. The fingerprints are under the fork's key."""

    tool: str
    effect: Effect
    undoing: Undoing
    fingerprints: Set[str]
    asked_for_next: Set[str]
    """Those of the calls after it in the same reply. The model expects these to stand in the end."""
    was_made_since: bool
    """Its run has itself made an equal write."""
    within_call: str | None
    """The fork's call that runs the child which asks."""
    read_subjects: Callable[[KnownWrite], Subjects]

    def subjects_of(self, write: KnownWrite) -> Subjects:
        write.subjects = write.subjects or self.read_subjects(write)
        return write.subjects

    @property
    def undone_by(self) -> set[str]:
        """Its own tool is among these unless it is declared otherwise, since no name can tell."""
        itself = () if self.undoing.get("writes") == "add" else (self.tool,)
        return {*itself, *self.undoing.get("undone_by", ())}

    def is_declared_for(self, tool: str | None) -> bool:
        """Whether `undone_by` has the last word on that tool's writes."""
        return tool == self.tool or "undone_by" in self.undoing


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
        self._new_writes: set[_NewWrite] = set()
        """They come after the known writes."""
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
        elif "overrides" in facts:
            subjects = frozenset(facts.get("subjects", ()))
            self._new_writes.add(_NewWrite(facts["overrides"], record.tool_call_id, subjects))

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
        may_have_acted = facts["ending"] == "unsettled" and not write.waited_for_a_child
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

    def has_heard_from_below(self, tool: str) -> bool:
        return _NewWrite(tool, None, frozenset()) in self._new_writes

    def judge(self, wish: Wish) -> Verdict | None:
        """None if the call may run."""
        equal = self._standing(
            {each for one in wish.fingerprints for each in self._by_fingerprint.get(one, ())}
        )
        unused = [each for each in equal if not each.used_seq]
        if answers := self._answers(unused):
            return self._unless_overtaken("answer", answers, wish)
        if unsettled := next((each for each in unused if each.facts["ending"] == "unsettled"), None):
            if wish.effect == "idempotent_write" and unsettled.facts.get("operation_id"):
                return self._unless_overtaken("resend", [unsettled], wish)
            return Verdict("unproven", unsettled)
        once_only = [each for each in equal if not each.facts.get("repeatable")]
        if once_only and not wish.was_made_since:
            if once_only[-1].facts["ending"] in ("done", "answered"):
                return self._unless_overtaken("same", once_only[-1:], wish)
            return Verdict("unproven", once_only[-1])
        # The model has not heard of such a write, or only just now.
        unheard = self._standing(
            each
            for each in self._by_tool.get(wish.tool, ())
            if each.is_later and not 0 < each.used_seq < self._request_seq
        )
        return Verdict("other", min(unheard, key=lambda each: bool(each.used_seq))) if unheard else None

    def _answers(self, unused: list[KnownWrite]) -> list[KnownWrite]:
        done = [each for each in unused if each.facts["ending"] == "done"]
        retried = [each for each in done if each.facts["bearing"] == "retry" and not self._request_seq]
        return [each for each in done if each.is_later] or retried

    def _unless_overtaken(
        self, action: Literal["answer", "resend", "same"], equal: list[KnownWrite], wish: Wish
    ) -> Verdict:
        """After basic and then pro, the result of basic no longer says what the value is."""
        if any(_is_undone_by_new(equal[-1], each, wish) for each in self._new_writes):
            return Verdict("overtaken", equal[-1])
        asked_for = wish.fingerprints | wish.asked_for_next
        newer = self._standing(
            each
            for tool, writes in self._by_tool.items()
            if tool in wish.undone_by or not wish.is_declared_for(tool)
            for each in writes
            if each.order > equal[0].order and asked_for.isdisjoint(each.facts.get("fps", ()))
        )
        undoing = None
        for write in equal:
            undoing = next((each for each in reversed(newer) if _is_undone_by(write, each, wish)), None)
            if undoing is None:
                return Verdict(action, write)
        return Verdict("overtaken", equal[-1], undoing)


def _is_undone_by(write: KnownWrite, other: KnownWrite, wish: Wish) -> bool:
    tool = other.facts.get("tool")
    if other.order < write.order:
        return False
    # A call that runs children is judged by their writes.
    if wish.is_declared_for(tool) or other.facts.get("delegates") or write.waited_for_a_child:
        return tool in wish.undone_by
    return _seems_undone(write, tool, lambda: wish.subjects_of(other).in_arguments, wish)


def _is_undone_by_new(write: KnownWrite, new: _NewWrite, wish: Wish) -> bool:
    if wish.is_declared_for(new.tool) or (new.call_id and new.call_id == wish.within_call):
        return new.tool in wish.undone_by
    return _seems_undone(write, new.tool, lambda: new.subjects, wish)


def _seems_undone(write: KnownWrite, tool: str | None, subjects: Callable[[], Set[str]], wish: Wish) -> bool:
    """By a newer write of another tool, where nothing is declared. Subjects are read only if they decide."""
    undoes = tool_names.undoes(tool, wish.tool)
    if undoes == "if_linked":
        return may_be_linked(subjects(), wish.subjects_of(write).in_all)
    return undoes == "maybe"
