"""The user's messages that a claim adds: its own, unless that is a retry, or one that was queued."""

from firstcause.api.local.change import Change
from firstcause.api.local.resends import check_same
from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused
from firstcause.projections.drafts import Draft, draft_all, message_event
from firstcause.projections.run import readiness
from firstcause.recorder.store import Claim


class Delivery:
    """The message of one claim."""

    def __init__(self, claim: Claim) -> None:
        self._claim = claim
        self._before = draft_all(claim.with_message)
        if any(not draft.event.type.startswith("x.") for draft in self._before):
            raise Refused(
                "invalid_request", "with_message: only events of your own, whose types begin with x."
            )
        [self._message] = draft_all([message_event(claim.message, message_id=claim.message_id)])
        self.stored_seq: int | None = None
        """Where the log has this message already, if `drafts_for` found it to be a retry."""

    def drafts_for(self, change: Change) -> list[Draft]:
        """What to store: nothing for a retry."""
        state, message = change.state, self._message
        if message_id := self._claim.message_id:
            if known := change.look_up([message_id]).get(message_id):
                check_same(message, known, change.head.salt)
                self.stored_seq = known.seq
                return []
        elif state.user_seq and self._has_the_words_of(change, state.user_seq):
            if state.user_messages == 1 or not _turn_has_ended(change):
                self.stored_seq = state.user_seq
                return []
            [message] = draft_all([message_event(self._claim.message, repeats=True)])
        return [*self._before, message]

    def _has_the_words_of(self, change: Change, seq: int) -> bool:
        said = change.event_at(seq).data.get("content")
        return codec.canonical(said) == codec.canonical(self._message.data["content"])


def queued_drafts(change: Change, claim: Claim) -> list[Draft]:
    """The queued message whose turn has come, if there is one."""
    state = change.state
    if not (claim.takes_queued and state.queued):
        return []
    due = readiness.next_message(state)
    if due is None and not claim.if_ready and _turn_has_ended(change):
        due = state.queued[0]
    return [_from_the_queue(change, *due)] if due else []


def drafts_before(change: Change, claim: Claim, said: list[Draft]) -> list[Draft]:
    """What the model must see before a new message.

    Messages that waited when their run was cancelled get no turn of their own, since the user has moved on.
    """
    state, ids = change.state, {draft.event.id for draft in said}
    is_first = claim.system is not None and state.queued and not (state.user_messages or state.system_seq)
    passed = [each for each in state.queued if state.cancellation and each[0] < state.stop_seq]
    return [
        *(draft_all([message_event(claim.system, "system")]) if is_first else ()),
        *(_from_the_queue(change, seq, name) for seq, name in passed if name not in ids),
    ]


def _from_the_queue(change: Change, seq: int, message_id: str) -> Draft:
    return draft_all([message_event(change.event_at(seq).data["content"], message_id=message_id)])[0]


def _turn_has_ended(change: Change) -> bool:
    """A chat need not complete its run. But a worker that answered and never let go died within the turn."""
    state = change.state
    if state.phase == "completed":
        return not state.next_turn
    return state.phase == "running" and readiness.has_nothing_open(state) and not change.head.leased
