"""An invocation's input in the log, so that a worker which dies before its first checkpoint loses none."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage, convert_to_messages
from langgraph.prebuilt.tool_node import msg_content_output
from langgraph.types import Command

from firstcause import Event
from firstcause.adapter import RunLog, json_safe, own_copy
from firstcause.integrations.langgraph.recording import messages_in
from firstcause.integrations.langgraph.thread import CHECKPOINT, DELETED, INPUT, WRITES
from firstcause.integrations.langgraph.values import Values

_NO_TASK = "00000000-0000-0000-0000-000000000000"
"""Under this task, LangGraph saves what a `Command` changes."""


@dataclass(frozen=True)
class Input:
    given: Any
    checkpoint_id: str | None = None

    @property
    def is_state(self) -> bool:
        return not (self.given is None or isinstance(self.given, Command))

    @property
    def changes_state(self) -> bool:
        return self.is_state or bool(self.given and (self.given.update or self.given.goto))

    @property
    def message(self) -> HumanMessage | None:
        """The user's newest message."""
        messages = _messages_of(self.given) if self.is_state else []
        return messages[-1] if messages and isinstance(messages[-1], HumanMessage) else None

    def event(self, values: Values) -> dict[str, Any]:
        data = {"input": values.encode(self.given), "checkpoint": self.checkpoint_id}
        return {"type": INPUT, "data": data | ({"pieces": dict(values.unsent)} if values.unsent else {})}

    def is_that_of(self, event: Event, values: Values) -> bool:
        logged = _input_in(event, values)
        same = json_safe(_parts_of(logged.given)) == json_safe(_parts_of(self.given))
        return same and logged.checkpoint_id == self.checkpoint_id


def _input_in(event: Event, values: Values) -> Input:
    return Input(values.decode(event.data["input"]), event.data["checkpoint"])


def unread_in(log: RunLog, values: Callable[[], Values], sent: Input, *, is_new: bool) -> Input | None:
    """What the log has and the thread has not. `is_new` says that `sent` has only now been stored."""
    read = max(log.newest_seq(CHECKPOINT), log.newest_seq(DELETED))
    changed = max(
        (each.seq for each in log.of_type(WRITES, read) if each.data["task"] == _NO_TASK), default=0
    )
    logged = {each.seq: each for each in log.sent(INPUT, read)}
    unread: dict[int, Input] = {}
    for seq, event in logged.items():
        # The caller's own objects are better than those that the log can rebuild.
        is_own = seq == max(logged) and (is_new or sent.is_that_of(event, values()))
        own = sent if is_own else _input_in(event, values())
        if own.is_state or seq > changed:
            unread[seq] = own
    for each in log.of_type("message.added", read):
        if each.data["role"] == "user" and each.seq - 1 not in logged:
            said = own_copy(each.data["content"])  # it came from elsewhere, such as `store.resume`
            unread[each.seq] = Input(said if isinstance(said, dict) else {"messages": [HumanMessage(said)]})
    return reduce(_one_after, (unread[seq] for seq in sorted(unread))) if unread else None


def _one_after(first: Input, second: Input) -> Input:
    if not (isinstance(first.given, dict) and isinstance(second.given, dict)):
        return second
    messages = [*_listed(first.given), *_listed(second.given)]
    return replace(second, given=first.given | second.given | ({"messages": messages} if messages else {}))


def with_open_calls_answered(sent: Input, held: list[Any], log: RunLog) -> Input:
    """New input ends the step that was under way. The model must still hear what became of its calls."""
    last = next((each for each in reversed(held) if not isinstance(each, ToolMessage)), None)
    if not (isinstance(last, AIMessage) and isinstance(sent.given, dict) and (new := _listed(sent.given))):
        return sent
    following = [*held[held.index(last) :], *convert_to_messages(new)]
    answered = {each.tool_call_id for each in following if isinstance(each, ToolMessage)}
    answers, told = {call_id: answer for (_, call_id), answer in log.answers.items()}, []
    for call in last.tool_calls:
        if call["id"] not in answered and (answer := answers.get(call["id"] or "")):
            content: Any = msg_content_output(own_copy(answer.content))
            status = "error" if answer.is_error else "success"
            told.append(ToolMessage(content, name=call["name"], tool_call_id=call["id"], status=status))
    return replace(sent, given=sent.given | {"messages": [*told, *new]}) if told else sent


def _parts_of(given: Any) -> Any:
    return vars(given) if isinstance(given, Command) else given


def _listed(given: Any) -> list[Any]:
    messages = messages_in(given)
    return messages if isinstance(messages, list) else [messages] if messages else []


def _messages_of(given: Any) -> list[BaseMessage]:
    return convert_to_messages(_listed(given))
