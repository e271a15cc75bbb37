"""The tool calls of a run: where each stands, and which of them still need something.

`transitions.py` says what each status means, and makes every change to a call.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from firstcause.eventstore.signals import Action, Effect
from firstcause.projections.run.views import Settlement

CallKey = tuple[int, str]
AttemptStatus = Literal["open", "doubtful", "refused", "failed", "not_applied"]
Gate = Literal["free", "free_returned", "gated", "gated_returned", "voided", "voided_returned"]
_CLAIMS_REMEMBERED = 10_000


@dataclass(slots=True)
class Attempt:
    number: int
    status: AttemptStatus
    epoch: int = 0


@dataclass(slots=True)
class Call:
    step: int
    id: str
    tool: str | None
    fingerprint: str
    effect: Effect
    named_seq: int
    asked_seq: int = 0
    """When the question that a decision would answer arose."""
    place: int = 0
    """Its position among the calls of one response."""
    gate: Gate = "free"
    dropped: bool = False
    """A new message came after the run's cancellation, so it never starts."""
    ambiguous: bool = False
    decision: str | None = None
    decision_seq: int = 0
    supplied: str | None = None
    operation_id: str | None = None
    attempts: list[Attempt] = field(default_factory=list)
    started_at: int | None = None
    failures: int = 0
    max_attempts: int = 3
    action: Action | None = None
    """What its newest failure or receipt calls for."""
    not_before: int | None = None
    settled: Settlement | None = None
    answer_seq: int | None = None
    claimed_seq: int = 0
    """When it last made its arguments its own: a write by succeeding, an idempotent write by starting."""
    current: bool = True
    """The model has not been asked since."""
    given_up: bool = False
    """The run ended over its failure, so a resume asks the model instead."""
    compared_as: str | None = None
    """The fingerprint by which it is compared with other writes, where that is not `fingerprint`."""
    approval: str | None = None
    """A digest of who approved it last, and why."""
    winning_attempt: int | None = None
    """The attempt that succeeded, if that was not its only one."""
    parked_at: int | None = None
    """A time on the database's clock by which its newest attempt had begun."""
    expires_at: int | None = None
    before_edit: list[Any] | None = None
    """If a person changed its arguments: its `fingerprint`, `compared_as`, `named_seq` and this before."""
    approves_edit: bool = False
    """Its approval came with new arguments."""
    before_receipt: AttemptStatus | None = None
    """The status of its newest attempt before a person ruled it out."""
    decided_after: int = 0
    """How many attempts it had when it was decided. A tool that asks for its approval has made one."""
    edited_after: int = 0
    """How many attempts it had when a person last changed the arguments of an attempt."""
    decided_by: str | None = None
    overruled: str | None = None
    """The digest of an approval that somebody else withdrew. The same again may be a late resend."""
    inherited: list[Any] | None = None
    """The run, step and call id of the earlier write whose result it got."""
    earlier: dict[str, Any] | None = None
    """The write of an earlier run over which a person was asked about it, as `EarlierWrite` has it."""
    warned_of: list[Any] | None = None
    """The step and id of the call whose write its approver was told that it repeats."""

    def __str__(self) -> str:
        return f"call {self.id} ({self.tool or 'unnamed'}, step {self.step})"

    @property
    def key(self) -> CallKey:
        return self.step, self.id

    @property
    def identity(self) -> str:
        """Equal for two calls that are the same write."""
        return self.compared_as or self.fingerprint

    @property
    def unedited_seq(self) -> int:
        """The event that holds its arguments as they were before any person changed them."""
        seq, before = self.named_seq, self.before_edit
        while before:
            _, _, seq, before = before
        return seq

    @property
    def newest_attempt(self) -> int:
        return self.attempts[-1].number if self.attempts else 0

    def attempt(self, number: int) -> Attempt | None:
        return next((each for each in reversed(self.attempts) if each.number == number), None)

    @property
    def in_flight(self) -> bool:
        return self.settled is None and bool(self.attempts) and self.attempts[-1].status == "open"

    @property
    def unsettled_attempt(self) -> int | None:
        """The newest attempt that may have taken effect."""
        if self.effect != "read" and self.settled != "succeeded":
            for each in reversed(self.attempts):
                if each.status in ("open", "doubtful"):
                    return each.number
        return None

    @property
    def outcome_unknown(self) -> bool:
        """Of a write that is not safe to send again."""
        return self.effect == "write" and self.unsettled_attempt is not None

    @property
    def refused_attempt(self) -> int | None:
        """The newest attempt, if it was refused and nothing has proved that it had no effect."""
        is_refused = self.settled != "succeeded" and self.attempts and self.attempts[-1].status == "refused"
        return self.newest_attempt if is_refused else None

    @property
    def has_unused_approval(self) -> bool:
        if self.decision != "approve" or self.settled is not None or self.in_flight:
            return False
        if len(self.attempts) == self.decided_after:
            return True
        return self.decision_seq > (self.answer_seq or self.decision_seq)

    @property
    def can_withdraw(self) -> Literal["approval", "receipt"] | None:
        """What a person said of it that no attempt has used yet."""
        if self.has_unused_approval and not self.dropped:
            return "approval"
        return "receipt" if self.settled is None and self.current and self.before_receipt else None

    @property
    def cleared_for_retry(self) -> bool:
        """A receipt has shown that the newest attempt did not happen, and attempts are left."""
        return bool(self.attempts) and self.attempts[-1].status == "not_applied" and self.action != "human"

    @property
    def waits(self) -> bool:
        return self.gate == "gated" and self.decision is None and not self.dropped

    @property
    def gated(self) -> bool:
        """It starts only with an approval."""
        return self.gate not in ("free", "free_returned")

    @property
    def voided(self) -> bool:
        return self.gate in ("voided", "voided_returned")

    @property
    def takes_optional_decision(self) -> bool:
        stuck = self.action in ("human", "request_access")
        return stuck and self.current and self.settled is None and not self.outcome_unknown


class Archive(Protocol):
    """The calls that were closed when the run's snapshot was taken."""

    def find(self, call_id: str, step: int | None) -> Call | None: ...

    def before(self, call_id: str, step: int) -> list[Call]: ...

    def last_claim(self, identity: str) -> Call | None: ...


class Calls:
    """Keeps the open calls, and those changed since the snapshot. The rest are looked up when named.

    Whoever changes a call passes it to `put` afterwards, which keeps the sets of open calls true.
    """

    def __init__(self, open_calls: Iterable[Call] = (), archive: Archive | None = None) -> None:
        self.archive = archive
        self._archived_claims: set[str] | None = None if archive else set()
        """The identities under which the archive has a claim, if all of them are known."""
        self._unclaimed: str | None = None
        """The identity that the archive was last found to lack. A write is asked about twice."""
        self.current: dict[CallKey, Call] = {}
        self.waiting: dict[CallKey, Call] = {}
        self.unknown: dict[CallKey, Call] = {}
        self.in_doubt: dict[CallKey, Call] = {}
        """The current calls whose failure asks for a receipt. An idempotent write is not among `unknown`."""
        self._keep_only(open_calls)

    def _keep_only(self, calls: Iterable[Call]) -> None:
        self.loaded: dict[CallKey, Call] = {}
        self._newest: dict[str, Call] = {}
        self._reused_ids: set[str] = set()
        self._claims: dict[str, Call] = {}
        self._open_by_identity: dict[str, dict[CallKey, Call]] = {}
        for call in calls:
            self.put(call)

    def put(self, call: Call) -> None:
        key = call.key
        self.loaded[key] = call
        newest_step = self._newest.setdefault(call.id, call).step
        if call.step != newest_step:
            self._reused_ids.add(call.id)
        if call.step >= newest_step:
            self._newest[call.id] = call
        is_current = call.current and call.settled is None
        is_open = False
        for group, belongs in (
            (self.current, is_current),
            (self.waiting, call.waits),
            (self.unknown, call.outcome_unknown),
            (self.in_doubt, is_current and call.action == "query_receipt"),
        ):
            if belongs:
                group[key], is_open = call, True
            elif group:
                group.pop(key, None)
        if call.effect != "read":
            identity = call.identity
            duplicates = self._open_by_identity.setdefault(identity, {})
            if is_open:
                duplicates[key] = call
            else:
                duplicates.pop(key, None)
            if call.claimed_seq and call.claimed_seq >= self._claims.setdefault(identity, call).claimed_seq:
                self._claims[identity] = call

    def is_open(self, key: CallKey) -> bool:
        return key in self.current or key in self.waiting or key in self.unknown

    def open(self) -> list[Call]:
        """In the order in which the model named them."""
        found = {**self.unknown, **self.waiting, **self.current}
        return sorted(found.values(), key=lambda call: (call.step, call.named_seq, call.place))

    def find(self, call_id: str, step: int | None, *, newest_step: int) -> Call | None:
        """The call of that step, or without one the newest with that id."""
        loaded = self._newest.get(call_id) if step is None else self.loaded.get((step, call_id))
        if self.archive is None or (loaded is not None and loaded.step in (step, newest_step)):
            return loaded
        if step is not None and step > newest_step:
            return None
        archived = self.archive.find(call_id, step)
        return archived if archived and (loaded is None or archived.step > loaded.step) else loaded

    def before(self, call: Call) -> list[Call]:
        """The calls of earlier steps that have the same id."""
        found = {each.key: each for each in (self.archive.before(call.id, call.step) if self.archive else ())}
        if call.id in self._reused_ids:
            found |= {key: each for key, each in self.loaded.items() if key[1] == call.id and key < call.key}
        return list(found.values())

    def last_claim(self, identity: str) -> Call | None:
        claims = [self._claims.get(identity), self._archived_claim(identity)]
        return max(filter(None, claims), key=lambda call: call.claimed_seq, default=None)

    def _archived_claim(self, identity: str) -> Call | None:
        known = self._archived_claims
        if self.archive is None or identity == self._unclaimed:
            return None
        if known is not None and identity not in known:
            return None
        claim = self.archive.last_claim(identity)
        self._unclaimed = None if claim else identity
        return claim and self.loaded.get(claim.key, claim)

    def open_duplicates(self, call: Call, identity: str) -> Iterator[Call]:
        """The open calls, other than this one, that are the same write."""
        for other in list(self._open_by_identity.get(identity, {}).values()):
            if other.key != call.key and other.identity == identity:
                yield other

    def shed_closed(self) -> list[Call]:
        """Gives up the closed calls, for the archive."""
        closed = [call for key, call in self.loaded.items() if not self.is_open(key)]
        self._keep_only(self.open())
        self._unclaimed = None
        if self._archived_claims is not None:
            self._archived_claims.update(call.identity for call in closed if call.claimed_seq)
            if len(self._archived_claims) > _CLAIMS_REMEMBERED:
                self._archived_claims = None
        return closed
