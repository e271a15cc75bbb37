"""The Vercel AI SDK's UI messages and model messages, from version 4 on.

One UI message of the assistant's holds several steps, and each tool part is a call with its result.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from firstcause.api.importers.failures import reports_failure
from firstcause.api.importers.histories.conversation import Conversation
from firstcause.api.importers.histories.details import reply_details
from firstcause.api.importers.histories.framework import MessageByMessage, Saved, attachment_from, objects_in
from firstcause.api.importers.results import REJECTED
from firstcause.projections.drafts import present
from firstcause.projections.providers.parts import as_text
from firstcause.projections.providers.sent import BrokenHistory, SentCall, SentResult

_ROLES = ("system", "user", "assistant", "tool", "data")
_OUTCOMES = ("tool-result", "tool-error", "tool-approval-request", "tool-approval-response")
_OPEN_STATES = ("partial-call", "call", "input-streaming", "input-available", None)
_APPROVAL_STATES = ("approval-requested", "approval-responded")


class Vercel(MessageByMessage):
    format = "vercel"

    def __init__(self, conversation: Conversation) -> None:
        super().__init__(conversation)
        self._call_ids: dict[str, Any] = {}  # by the id of the approval

    @classmethod
    def is_message(cls, item: Saved) -> bool:
        if item.get("role") not in _ROLES:
            return False
        match item:
            case {"toolInvocations": list()} | {"experimental_attachments": list()}:
                return True
            case {"parts": list(parts)} | {"content": {"parts": list(parts)}}:
                return any(_is_ui_part(part) for part in parts if isinstance(part, dict))
            case {"content": list(parts)}:
                return any(_is_model_part(part) for part in parts if isinstance(part, dict))
        return False

    def read_message(self, message: Saved) -> None:
        role, parts = message.get("role"), _parts_of(message)
        self.conversation.note_time(message)
        if role == "assistant":
            steps = list(_steps_in(parts)) or [[]]
            for step in steps:
                # What the message says of usage is for all of its steps, so it is counted once.
                self._step(step, _details_of(message, is_last=step is steps[-1]))
        elif role == "tool":
            for part in parts:
                self._outcome(part)
        elif role == "data":
            self.conversation.add_note("x.data", message)
        elif role in _ROLES:
            content = message.get("content")
            is_plain = isinstance(content, str) and len(parts) <= 1
            said = content if is_plain else [_neutral(part) for part in parts]
            self.conversation.add_message(role, said, self.raw(message))
        else:
            raise BrokenHistory(f"its role is none of {', '.join(_ROLES)}")

    def _step(self, parts: list[Saved], details: Saved) -> None:
        text = "".join(str(part.get("text") or "") for part in parts if part.get("type") == "text")
        calls = [_call(part) for part in parts if _is_call(part)]
        # The tools' outputs stay out of the reply, since credentials are taken only out of errors.
        rest = [part for part in parts if not (_is_call(part) or _is_outcome(part))]
        self.conversation.add_step(text, calls, self.raw({**details, "parts": rest}), saved=details)
        for part in parts:
            if _is_outcome(part):
                self._outcome(part)
            elif _is_call(part):
                self._ui_outcome(part)
        # The provider ran these calls within the step, and then answered.
        if calls and parts[-1].get("type") == "text" and all(map(_is_hosted, filter(_is_call, parts))):
            self.conversation.complete(text)

    def _ui_outcome(self, part: Saved) -> None:
        call_id, state, approval = part.get("toolCallId"), part.get("state"), part.get("approval")
        if isinstance(approval, dict):
            self._request_approval(call_id, approval.get("id"))
            if "approved" in approval:
                self._decide(call_id, approval)
        if state in ("result", "output-available") and not part.get("preliminary"):
            self._result(part, part.get("output", part.get("result")))
        elif state == "output-error":
            self._result(part, part.get("errorText"), has_failed=True)
        elif state == "output-denied":
            self._deny(part, approval.get("reason") if isinstance(approval, dict) else None)
        elif state not in (*_OPEN_STATES, *_APPROVAL_STATES, "output-available"):
            raise BrokenHistory("a tool part has a state that import does not know")

    def _outcome(self, part: Saved) -> None:
        match part:
            case {"type": "tool-approval-request"}:
                self._request_approval(part.get("toolCallId"), part.get("approvalId"))
            case {"type": "tool-approval-response"}:
                self._decide(self._call_ids.get(str(part.get("approvalId"))), part)
            case {"type": "tool-error"}:
                self._result(part, part.get("error"), has_failed=True)
            case {"type": "tool-result", "output": {"type": "execution-denied"} as output}:
                self._deny(part, output.get("reason"))
            case {"type": "tool-result", "output": {"type": "content", "value": list(items)}}:
                self._result(part, [_neutral(item) for item in items])
            case {"type": "tool-result", "output": {"type": str(kind), "value": value}}:
                self._result(part, value, has_failed=kind.startswith("error"))
            case {"type": "tool-result"}:
                self._result(part, part.get("output", part.get("result")), has_failed=reports_failure(part))
            case _:
                raise BrokenHistory("a tool message has a part that is neither a result nor an approval")

    def _result(self, part: Saved, content: Any, *, has_failed: bool = False) -> None:
        # A tool that runs a sub-agent returns that agent's UI message.
        if isinstance(content, dict) and "parts" in content and self.is_message(content):
            self.conversation.add_sub_agent(part.get("toolCallId"), [content])
        self.conversation.add_result(SentResult(part.get("toolCallId"), content, has_failed), None)

    def _deny(self, part: Saved, reason: Any) -> None:
        refusal = REJECTED | ({"message": as_text(reason)} if reason else {})
        result = SentResult(part.get("toolCallId"), refusal["message"])
        self.conversation.add_result(result, None, refusal=refusal)

    def _request_approval(self, call_id: Any, approval_id: Any) -> None:
        self._call_ids[str(approval_id)] = call_id
        if call := self.conversation.call_with(call_id):
            self.conversation.add_note("approval.requested", {}, call)

    def _decide(self, call_id: Any, answer: Saved) -> None:
        decision = present(
            decision="approve" if answer.get("approved") else "reject", reason=answer.get("reason")
        )
        self.conversation.add_note(
            "x.decision", decision, self.conversation.call_with(call_id) if call_id else None
        )


def message_of_step(step: Saved) -> Saved | None:
    """One step of a result, or what a model's `doGenerate` returned, as a model message."""
    if "finishReason" not in step:
        return None
    parts = step.get("content")
    if not isinstance(parts, list):
        parts = [{"type": "text", "text": step["text"]}] if step.get("text") else []
        for key, kind in (("toolCalls", "tool-call"), ("toolResults", "tool-result")):
            if isinstance(step.get(key), list):
                parts += [{"type": kind, **each} for each in step[key] if isinstance(each, dict)]
    return {"role": "assistant", "content": parts} if parts else None


def _is_ui_part(part: Saved) -> bool:
    kind = str(part.get("type"))
    return (
        (kind == "text" and "text" in part)
        or (kind == "file" and not part.keys().isdisjoint(("mediaType", "mimeType")))
        or kind in ("step-start", "dynamic-tool")
        or kind.startswith(("tool-", "data-"))
    )


def _is_model_part(part: Saved) -> bool:
    match part:
        case {"type": "reasoning", "text": _} | {"type": "image", "image": _} | {"type": "file", "data": _}:
            return True
    return part.get("type") in ("tool-call", *_OUTCOMES)


def _parts_of(message: Saved) -> list[Saved]:
    """Version 4 repeats its parts in `content` and `toolInvocations`, which were all that it had at first."""
    content = message.get("content")
    holder = content if isinstance(content, dict) else message  # Mastra nests the message
    parts = objects_in(holder, "parts") or (
        objects_in(message, "content") if isinstance(content, list) else []
    )
    parts = [_flattened(part) for part in parts]
    if any(part.get("type") == "text" and not isinstance(part.get("text"), str) for part in parts):
        raise BrokenHistory("a text part has no text")
    if not any(map(_is_call, parts)):
        made = [{**call, "type": "tool-invocation"} for call in objects_in(holder, "toolInvocations")]
        for _, calls in groupby(made, lambda call: call.get("step")):
            parts = [*parts, *calls, {"type": "step-start"}]
    if isinstance(content, str) and content and not any(part.get("type") == "text" for part in parts):
        parts.append({"type": "text", "text": content})
    return parts + [{**each, "type": "file"} for each in objects_in(holder, "experimental_attachments")]


def _flattened(part: Saved) -> Saved:
    call = part.get("toolInvocation")
    return {**call, "type": "tool-invocation"} if isinstance(call, dict) else part


def _is_call(part: Saved) -> bool:
    kind = str(part.get("type"))
    return kind == "dynamic-tool" or (kind.startswith("tool-") and not _is_outcome(part))


def _is_outcome(part: Saved) -> bool:
    """With a state, `tool-result` is the UI part of a tool that is named `result`."""
    return part.get("type") in _OUTCOMES and "state" not in part


def _is_hosted(part: Saved) -> bool:
    return part.get("providerExecuted") is True


def _call(part: Saved) -> SentCall:
    name = part.get("toolName") or part["type"].removeprefix("tool-")
    given = (part[key] for key in ("input", "args", "rawInput") if part.get(key) is not None)
    return SentCall(part.get("toolCallId"), name, next(given, None))


def _steps_in(parts: list[Saved]) -> Iterator[list[Saved]]:
    """Where nothing marks the steps, the model's next words after a tool's result begin one."""
    is_marked = any(part.get("type") == "step-start" for part in parts)
    step: list[Saved] = []
    for part in parts:
        follows_result = (
            bool(step) and _is_call(step[-1]) and "state" in step[-1] and not _is_hosted(step[-1])
        )
        is_next = part.get("type") in ("text", "reasoning") and follows_result and not is_marked
        if step and (is_next or part.get("type") == "step-start"):
            yield step
            step = []
        if part.get("type") != "step-start":
            step.append(part)
    if step:
        yield step


def _details_of(message: Saved, *, is_last: bool) -> Saved:
    details = {
        key: value for key, value in message.items() if key not in ("content", "parts", "toolInvocations")
    }
    if is_last:
        return details
    return present(model=reply_details(details).get("model"))


def _neutral(part: Any) -> Any:
    match part:
        case {"type": "text", "text": text}:
            return {"type": "text", "text": text}
        case {"type": str(kind)} if kind.startswith(("image", "file", "media")):
            given = (part.get(key) for key in ("mediaType", "mimeType", "contentType"))
            media_type = next(filter(None, given), "image/*" if kind.startswith("image") else None)
            source = part.get("url") or part.get("image") or part.get("data")
            return attachment_from(media_type, source, part.get("filename") or part.get("name")) or part
    return part
