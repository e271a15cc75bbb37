"""A careless model. It follows its script whatever it is told, and the ledger keeps what it was told."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Message:
    """One item of what a model is sent."""

    role: str
    text: str
    call_id: str | None = None


class Model:
    def __init__(self, scenario, ledger, interrupt):
        self.scenario, self.ledger, self._interrupt = scenario, ledger, interrupt

    def answer(self, history):
        """The ledger's entry for the next reply, which has `text`, `calls` and `finish_reason`."""
        replies = {reply.text: reply for reply in self.ledger.of("reply")}
        said, told, position, newest = [], {}, 0, None
        for message in history:
            if message.role == "user":
                said, position = [*said, message.text], 0
            elif message.role == "assistant" and message.text in replies:
                newest = replies[message.text]
                position += not newest.is_cut_off
                told |= {call["label"]: None for call in newest.calls if not newest.is_cut_off}
            elif message.role == "tool" and newest:
                told |= {
                    call["label"]: message.text for call in newest.calls if call["id"] == message.call_id
                }
        turn, number = self._turn_of(said), len(replies) + 1
        self.ledger.note("shown", turn=turn, said=said, told=told)
        self._interrupt(f"reply {number}")
        return self._reply(number, turn, position)

    def _turn_of(self, said):
        newest = max(job.turn for job in self.ledger.of("delivery"))
        if self.scenario.has_message_ids:
            return min(len(said) - 1, newest)
        return max(turn for turn in range(newest + 1) if self.scenario.turns[turn].text == said[-1])

    def _reply(self, number, turn, position):
        steps = self.scenario.turns[turn].steps
        calls, finish_reason, is_cut_off = [], "stop", False
        if position < len(steps):
            step = steps[position]
            is_first_try = all(
                (old.turn, old.position) != (turn, position) for old in self.ledger.of("reply")
            )
            is_cut_off = bool(step.cut_off) and is_first_try
            finish_reason = step.cut_off if is_cut_off else "tool_calls"
            calls = [
                {
                    "label": f"{number}.{index}",
                    "id": f"c{index}" if self.scenario.reuses_call_ids else f"c{number}_{index}",
                    "tool": write.tool,
                    # What is left of an amount that was cut short still parses.
                    "arguments": write.arguments | ({"cents": 5} if is_cut_off else {}),
                    "intention": write.intention,
                }
                for index, write in enumerate(step.writes)
            ]
        return self.ledger.note(
            "reply",
            text=f"Reply {number}.",
            turn=turn,
            position=position,
            calls=calls,
            finish_reason=finish_reason,
            is_cut_off=is_cut_off,
        )


def newest_call(ledger, call_id):
    """The call that the id now stands for, and its reply."""
    for reply in reversed(ledger.of("reply")):
        for call in reply.calls:
            if call["id"] == call_id:
                return call, reply
    raise LookupError(f"the model never made a call {call_id}")
