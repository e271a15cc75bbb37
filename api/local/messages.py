"""Tells a user's message that is delivered again from a new one."""

from firstcause.api.local.change import Change
from firstcause.api.local.resends import check_same
from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused
from firstcause.projections.drafts import Draft, draft_all, message_event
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


def _turn_has_ended(change: Change) -> bool:
    """A chat need not complete its run. But a worker that answered and never let go died within the turn."""
    state = change.state
    if state.phase == "completed":
        return not state.next_turn
    return state.phase == "running" and not (state.wants_model or state.calls.open() or change.head.leased)
