"""The events of a session of Google's Agent Development Kit, in Python's spelling or in that of its API."""

from contextlib import suppress
from typing import Any

from pydantic.alias_generators import to_snake

from firstcause.api.importers.format import run_id_of
from firstcause.api.importers.histories.framework import MessageByMessage, Saved, objects_in
from firstcause.api.importers.results import REJECTED
from firstcause.eventstore.codec import parse
from firstcause.eventstore.errors import Refused
from firstcause.projections.drafts import present
from firstcause.projections.providers import provider_of_format
from firstcause.projections.providers.raw import said_in
from firstcause.projections.providers.sent import (
    BrokenHistory,
    SentCall,
    SentHistory,
    SentResult,
    require_object,
)

_GEMINI = provider_of_format("gemini")
_CONFIRMATION = "adk_request_confirmation"
# What ADK answers in a tool's stead.
_UNCONFIRMED = "This tool call requires confirmation, please approve or reject."
_REJECTED = "This tool call is rejected."
_ACTIONS = (
    "state_delta",
    "artifact_delta",
    "transfer_to_agent",
    "escalate",
    "compaction",
    "rewind_before_invocation_id",
)


class Adk(MessageByMessage):
    format = "adk"

    _confirming: dict[str, Any]
    """By the id of each request for confirmation, the id of the call that waits for it."""

    @classmethod
    def is_message(cls, item: Saved) -> bool:
        is_event = not item.keys().isdisjoint(("invocation_id", "invocationId", "actions"))
        return is_event and isinstance(item.get("author"), str)

    @classmethod
    def session_id(cls, history: SentHistory, fields: Saved) -> str:
        first = history.objects[0]
        return run_id_of("adk", [fields.get("id"), first.get("id") or first, first.get("timestamp")])

    def read(self, messages: list[Any]) -> None:
        self._confirming = {}
        super().read(messages)

    def read_message(self, message: Saved) -> None:
        event = _fields(message)
        if not isinstance(event.get("author"), str):
            raise BrokenHistory("it has no author")
        parts = [
            present(**part)
            for part in objects_in(require_object(event.get("content", {}), "its content"), "parts")
        ]
        self.conversation.note_time(event)
        if event.get("partial"):  # the whole event follows its pieces
            return
        results = [(result, part) for part in parts if (result := _GEMINI.result_in(part))]
        rest = [part for part in parts if _GEMINI.result_in(part) is None]
        if event["author"] != "user":
            self.conversation.note_agent(event["author"])
            if rest:
                self._reply(rest, event)
        for result, part in results:
            self._result(result, part, event)
        if rest and event["author"] == "user":
            self.conversation.add_message("user", rest, None)
        if event.get("error_code") or event.get("error_message"):
            code = event.get("error_code")
            error = present(code=code, finish_reason=code, message=event.get("error_message"))
            self.conversation.fail_model(error, event)
        actions = _fields(require_object(event.get("actions", {}), "its actions"))
        if done := {name: actions[name] for name in _ACTIONS if actions.get(name)}:
            self.conversation.add_note("x.actions", done)
        if event.get("output") is not None:  # of a workflow's node
            self.conversation.add_note("x.output", {"output": event["output"]})

    def _reply(self, parts: list[Saved], event: Saved) -> None:
        calls = list(filter(None, map(_GEMINI.call_in, parts)))
        if calls and all(call.name == _CONFIRMATION for call in calls):
            for call in calls:
                self._request_confirmation(call)
        else:
            self.conversation.add_step(
                "".join(map(said_in, parts)), calls, parts, saved={**event, "content": parts}
            )

    def _request_confirmation(self, request: SentCall) -> None:
        """ADK writes this call itself, and a person answers it."""
        self.conversation.taken.call(request.id, request.name)
        match request.arguments:
            case {"originalFunctionCall": {"id": call_id}} if call := self.conversation.call_with(call_id):
                self._confirming[str(request.id)] = call_id
                self.conversation.add_note("approval.requested", {}, call)
            case _:
                raise BrokenHistory("it asks to confirm a call that the session does not have")

    def _result(self, result: SentResult, part: Saved, event: Saved) -> None:
        conversation = self.conversation
        name = _fields(part)["function_response"].get("name")
        if str(result.call_id) in self._confirming:
            conversation.taken.result(result.call_id, name, has_failed=False)
            call = conversation.call_with(self._confirming[str(result.call_id)])
            conversation.add_note(
                "x.decision", {"decision": "approve" if _confirms(result.content) else "reject"}, call
            )
        elif result.content == _UNCONFIRMED:
            conversation.taken.result(result.call_id, name, has_failed=False)
        else:
            refusal = REJECTED if result.content == _REJECTED else None
            conversation.add_result(result, None, name=name, refusal=refusal)
            actions = event.get("actions")
            # The tool's result is then the agent's answer.
            if isinstance(actions, dict) and _fields(actions).get("skip_summarization"):
                conversation.complete(result.content)


def _fields(saved: Saved) -> Saved:
    return {to_snake(name): value for name, value in saved.items() if value is not None}


def _confirms(answer: Any) -> bool:
    """ADK's web page sends the answer as JSON in a string."""
    match answer:
        case {"response": str(text)}:
            with suppress(ValueError, Refused):
                return _confirms(parse(text))
    return isinstance(answer, dict) and answer.get("confirmed") is True
