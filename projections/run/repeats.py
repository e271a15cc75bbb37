"""When a write repeats an earlier one, what it then takes to be sent, and which operation id it gets."""

from dataclasses import dataclass
from itertools import dropwhile

from firstcause.projections.run.calls import Call
from firstcause.projections.run.state import RunState


@dataclass(frozen=True)
class Repeat:
    """Why a write needs a decision before it starts."""

    reason: str
    of: Call
    """The call that made or would make the same write. That is the call itself, if it was refused."""
    is_unproven: bool = False
    """That call was refused. A receipt which shows that it did nothing makes the decision needless."""


def repeat_in(state: RunState, call: Call, identity: str) -> Repeat | None:
    if call.effect == "write" and needs_proof(call) and identity == call.identity:
        return Repeat("its last attempt was refused, and may have taken effect all the same", call, True)
    repeat = repeat_of_another(state, call, identity)
    return None if repeat and call.decision == "approve" and was_warned(state, call, repeat) else repeat


def repeat_of_another(state: RunState, call: Call, identity: str) -> Repeat | None:
    if other := state.earlier_success(call, identity):
        return Repeat(f"the same write has already succeeded, as {other}", other)
    if (other := _same_write_refused(state, call, identity)) and other.refused_attempt:
        reason = f"the same write was refused as {other}, and may have taken effect all the same"
        return Repeat(reason, other, True)
    other = _same_idempotent_write(state, call, identity)
    if other and _succeeded_in_this_turn(state, other) and not _is_surely_a_retry(state, other):
        when = "before another write" if state.last_write != identity else "for an earlier message"
        return Repeat(f"the same write succeeded as {other}, {when}. If approved, it is made again", other)
    return None


def was_warned(state: RunState, call: Call, repeat: Repeat) -> bool:
    """Whether its last approver knew of this repeat.

    Other arguments, another spelling or another call of the same response can hide one until the call starts.
    """
    named = state.find(call.warned_of[1], call.warned_of[0]) if call.warned_of else None
    if named is None or named.key == repeat.of.key:
        return named is not None
    # Of three equal calls, the second and the third are both warned of the first.
    return named.identity == repeat.of.identity and _may_have_acted(named)


def warning_of(state: RunState, call: Call) -> Repeat | None:
    """Why approving it may repeat a write, for whoever decides.

    Two equal calls of one response are both decided before either runs, so neither repeats a success yet.
    The later one is warned of, and the earlier one too once the later is approved.
    """
    if repeat := repeat_in(state, call, call.identity):
        return repeat
    if not (call.waits and state.writes_once(call.tool)):
        return None
    for other in state.calls.open_duplicates(call, call.identity):
        if other.has_unused_approval and not other.dropped:
            return Repeat(f"the same write is already approved, as {other}", other)
        if other.waits and (other.step, other.place, other.id) < (call.step, call.place, call.id):
            return Repeat(f"the same write also waits, as {other}", other)
    return None


def needs_proof(call: Call) -> bool:
    """An approval from before the refusal says nothing of what the refused attempt did."""
    return call.refused_attempt is not None and not call.has_unused_approval


def inherited_operation_id(state: RunState, call: Call, identity: str) -> str | None:
    """The id of an earlier idempotent write, if this call has the same intention."""
    other = _same_idempotent_write(state, call, identity)
    if other is None:
        return None
    if other.unsettled_attempt:
        is_same = True
    elif other.settled == "succeeded":
        is_same = _succeeded_in_this_turn(state, other) and _is_surely_a_retry(state, other)
    else:
        is_same = other.named_seq > (state.request_seq if other.refused_attempt else state.user_seq)
    return other.operation_id if is_same else None


def earlier_effect(state: RunState, call: Call, attempt: int) -> int | None:
    """For an attempt that has now succeeded: the seq of another success of its write, if unwanted."""
    if not state.guarded or call.effect != "write" or call.attempt(attempt) is None:
        return None
    if call.settled == "succeeded":
        return call.answer_seq if call.winning_attempt not in (None, attempt) else None
    # A receipt said no, the model asked again, and then the first attempt landed after all.
    other = state.calls.last_claim(call.identity) if state.writes_once(call.tool) else None
    if (
        other is None
        or other.settled != "succeeded"
        or other.claimed_seq < max(call.named_seq, call.decision_seq)
    ):
        return None
    first = min(call, other, key=lambda each: each.named_seq)
    was_ruled_out = bool(first.attempts) and first.attempts[-1].status in ("not_applied", "failed")
    return other.answer_seq if was_ruled_out else None


def _same_write_refused(state: RunState, call: Call, identity: str) -> Call | None:
    key = state.refused_writes.get(identity)
    return state.find(key[1], key[0]) if key and tuple(key) != call.key else None


def _same_idempotent_write(state: RunState, call: Call, identity: str) -> Call | None:
    if call.effect != "idempotent_write" or call.operation_id or state.spec(call.tool).get("repeatable"):
        return None
    if state.last_write != identity and _is_overwritten(state, call.tool, identity):
        return None
    return state.calls.last_claim(identity)


def _is_overwritten(state: RunState, tool: str | None, identity: str) -> bool:
    """Basic, pro and basic again is three writes, while refunding A, B and A again is a slip.

    A service would drop a value that is set back under its old operation id.
    """
    if declared := state.spec(tool).get("writes"):
        return declared == "overwrite"
    since = list(dropwhile(lambda each: each[0] != identity, state.recent_settings))
    if not since:
        return False
    (_, own_target), *newer = since
    rivals = (state.calls.last_claim(other) for other, target in newer if target == own_target)
    return any(map(_may_have_acted, rivals))


def _may_have_acted(call: Call | None) -> bool:
    return bool(call and (call.settled == "succeeded" or call.unsettled_attempt or call.refused_attempt))


def _is_surely_a_retry(state: RunState, other: Call) -> bool:
    """A message may have overtaken the other call, and then this one may be what that message asks for."""
    return state.last_write == other.identity and other.named_seq > state.request_seq


def _succeeded_in_this_turn(state: RunState, other: Call) -> bool:
    return other.settled == "succeeded" and other.claimed_seq > state.request_seq
