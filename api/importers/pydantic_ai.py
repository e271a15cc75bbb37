"""A pydantic-ai message history, as `result.all_messages_json()` gives it."""

import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, Literal

from pydantic import AliasChoices, Field

from firstcause.api.importers.failures import failure_in
from firstcause.api.importers.foreign import Foreign
from firstcause.api.importers.format import EffectOf, Format, Importable, Unreadable, run_id_of
from firstcause.api.importers.histories.finding import has_history
from firstcause.api.importers.histories.unread import Taken, check_all_taken, path_text
from firstcause.api.importers.results import REJECTED, outcome_of
from firstcause.api.importers.snapshots import Snapshot
from firstcause.projections.drafts import present
from firstcause.projections.providers.finishes import ENDED_EARLY

_OUTPUT_ACCEPTED = "Final result processed."
_HTTP_STATUS = re.compile(r"status_code: ([45]\d\d)\b")
_DID_NOT_RUN = ("denied", "skipped")
_CUT_OFF = {
    "interrupted": {"code": "cancelled", "message": "The response was cut off."},
    "incomplete": ENDED_EARLY,
}
_BAD_CALLS = ("validation_error", "unknown_tool", "unavailable_tool")


class _Retry(Foreign):
    cause: str = ""


class _Part(Foreign):
    part_kind: str
    content: Any = None
    timestamp: datetime | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None
    args: Any = None
    outcome: str = "success"
    retry: _Retry | None = None
    answered_by: str | None = None
    metadata: Any = None


class _Attempt(Foreign):
    model_name: str | None = None
    provider_name: str | None = None
    error: str | None = None
    timestamp: datetime | None = None


class _Message(Foreign):
    kind: Literal["request", "response"]
    parts: list[_Part]
    timestamp: datetime | None = None
    state: Literal["complete", "incomplete", "suspended", "interrupted"] = "complete"
    run_id: str | None = None
    conversation_id: str | None = None
    instructions: str | None = None
    request_timestamp: datetime | None = None
    model_name: str | None = None
    provider_name: str | None = None
    provider_response_id: str | None = Field(
        None, validation_alias=AliasChoices("provider_response_id", "vendor_id")
    )
    finish_reason: str | None = None
    usage: dict[str, Any] = {}
    failed_attempts: list[_Attempt] = []


class _History(Foreign):
    messages: list[_Message]


class PydanticAI(Format):
    has_records_that_stand_alone = True

    def recognises(self, record: Any) -> bool:
        return _is_history(record.get("messages") if isinstance(record, dict) else record)

    def read(self, record: Any) -> Iterable[Importable]:
        holder = record if isinstance(record, dict) else {"messages": record}
        runs = list(self._runs(holder["messages"], None))
        check_all_taken(holder, runs[0].taken)
        for key, value in holder.items():
            is_other = key != "messages" and (_is_history(value) or has_history({key: value}))
            if is_other and not all(message in holder["messages"] for message in value):
                raise Unreadable(
                    f"{path_text((key,))} holds a further history: save it as a record of its own"
                )
        return runs

    def _runs(self, saved: list[Any], parent: dict[str, Any] | None) -> Iterator["_PydanticRun"]:
        """The history's run, and then those of the agents whose messages a tool kept as its metadata."""
        messages = _History.read({"messages": saved}, "pydantic-ai history").messages
        first = messages[0]
        # Each resume has a run id of its own, so the first one stands for the whole history.
        run_id = first.run_id or run_id_of("import", saved[0])
        labels = {"source": "pydantic-ai", "conversation_id": first.conversation_id}
        run = _PydanticRun(run_id, self.effect_of, labels, parent)
        run.take(messages)
        yield run
        for where, inner in run.sub_agents:
            yield from self._runs(inner, {"run_id": run_id, **where})


def _is_history(value: Any) -> bool:
    match value:
        case [{"kind": "request" | "response", "parts": _}, *_]:
            return True
    return False


class _PydanticRun(Snapshot):
    def __init__(
        self, run_id: str, effect_of: EffectOf, labels: dict[str, Any], parent: dict[str, Any] | None
    ) -> None:
        super().__init__(run_id, effect_of, None, labels)
        self.parent = parent
        self.instructions: str | None = None
        self.was_cut_off = False
        self.output: Any = None
        self.taken = Taken()
        self.sub_agents: list[tuple[dict[str, Any], list[Any]]] = []

    def take(self, messages: list[_Message]) -> None:
        for position, message in enumerate(messages):
            self.output = None
            if message.kind == "request":
                self._request(position, message)
            else:
                self._response(position, message)
        self._end(len(messages) - 1, messages[-1])

    def _request(self, position: int, message: _Message) -> None:
        if message.instructions not in (None, self.instructions):
            self.instructions = message.instructions
            self._say(f"{position}.instructions", "system", message.instructions, message.timestamp)
        for n, part in enumerate(message.parts):
            event_id, at = f"{position}.{n}", part.timestamp or message.timestamp
            if part.part_kind in ("system-prompt", "user-prompt"):
                self._say(event_id, part.part_kind.removesuffix("-prompt"), _content(part.content), at)
            elif part.part_kind == "tool-return" or (
                part.part_kind == "retry-prompt" and part.tool_name is not None
            ):
                self._result(event_id, part, at)
            elif part.part_kind in ("retry-prompt", "retry-feedback"):
                error = {**_complaint(part.content), "code": "model_format", "phase": "output"}
                self.add(event_id, "model.failed", {"error": error}, at, step=max(self.step, 0))
                self._say(f"{event_id}.feedback", "user", error["message"], at)
            else:
                self.add(event_id, "x.part", present(kind=part.part_kind, content=part.content), at)

    def _say(self, event_id: str, role: str, content: Any, at: datetime | None) -> None:
        self.add(event_id, "message.added", {"role": role, "content": content}, at)

    def _result(self, event_id: str, part: _Part, at: datetime | None) -> None:
        if part.content == _OUTPUT_ACCEPTED and part.tool_call_id in self.unanswered:
            self.output = self.unanswered[part.tool_call_id]["arguments"] or {}
        where = self.answer(part.tool_call_id)
        if part.outcome == "denied" or part.answered_by:
            decision = present(
                decision="reject" if part.outcome == "denied" else "approve", actor=part.answered_by
            )
            self.add(f"{event_id}.decision", "x.decision", decision, at, **where)
        error = _error_of(part)
        has_call = where["step"] is not None
        if has_call and part.outcome not in _DID_NOT_RUN and not (error and error.get("phase")):
            self.add(f"{event_id}.start", "tool.started", None, at, **where)
        self._outcome(event_id, part, at, where)
        kept = part.metadata.values() if isinstance(part.metadata, dict) else [part.metadata]
        self.sub_agents += [(where, inner) for inner in kept if _is_history(inner)]

    def _outcome(self, event_id: str, part: _Part, at: datetime | None, where: dict[str, Any]) -> None:
        error = _error_of(part)
        kind, data = (
            ("tool.failed", {"error": error, "seen": part.content}) if error else outcome_of(part.content)
        )
        self.add(event_id, kind, data, at, **where)
        self.taken.result(part.tool_call_id, part.tool_name, has_failed=kind == "tool.failed")

    def _hosted(self, event_id: str, part: _Part, at: datetime | None) -> None:
        """A tool that the provider ran. Its call and its result are parts of a response."""
        if part.part_kind == "builtin-tool-call":
            call = _call(part)
            self.steps_by_call[call["id"]] = self.step
            self.tools.add(call["name"])
            started = {"name": call["name"], "arguments": call["arguments"], "hosted": True}
            self.add(event_id, "tool.started", started, at, step=self.step, tool_call_id=call["id"])
        elif part.part_kind == "builtin-tool-return":
            self._outcome(event_id, part, part.timestamp or at, self.answer(part.tool_call_id))

    def _response(self, position: int, message: _Message) -> None:
        self.step += 0 if self.was_cut_off else 1
        for n, attempt in enumerate(message.failed_attempts):
            request = present(provider=attempt.provider_name, model=attempt.model_name)
            failure = {"error": _attempt_error(attempt)}
            self.add(f"{position}.try.{n}", "model.requested", request, attempt.timestamp, step=self.step)
            self.add(f"{position}.try.{n}.error", "model.failed", failure, attempt.timestamp, step=self.step)
        where = {"step": self.step, "request_id": message.provider_response_id or None}
        request = present(provider=message.provider_name or None, model=message.model_name or None)
        self.add(
            f"{position}.request",
            "model.requested",
            request,
            message.request_timestamp or message.timestamp,
            **where,
        )
        text = "".join(str(part.content or "") for part in message.parts if part.part_kind == "text") or None
        calls = [_call(part) for part in message.parts if part.part_kind == "tool-call"]
        self.ask(calls)
        self.output = None if calls else text or ""
        self.was_cut_off = message.state in _CUT_OFF and not calls
        if self.was_cut_off:
            cut_off = {"error": _CUT_OFF[message.state], "partial": text}
            self.add(f"{position}.0", "model.failed", cut_off, message.timestamp, **where)
        else:
            response = _reply(message, text, calls)
            self.add(f"{position}.0", "model.responded", response, message.timestamp, **where)
        for n, part in enumerate(message.parts):
            if part.part_kind in ("tool-call", "builtin-tool-call"):
                self.taken.call(part.tool_call_id, part.tool_name)
            self._hosted(f"{position}.hosted.{n}", part, message.timestamp)

    def _end(self, position: int, last: _Message) -> None:
        if last.state == "interrupted":
            self.add(f"{position}.cancelled", "run.cancelled", {"reason": "interrupted"}, last.timestamp)
        elif last.state == "incomplete":
            cause = f"{position}.0" if self.was_cut_off else None
            self.add(
                f"{position}.failed", "run.failed", {"error": ENDED_EARLY}, last.timestamp, caused_by=cause
            )
        elif last.state == "suspended":
            return  # the model is still to be asked for the rest
        elif self.output is not None:
            data = present(output=self.output, stop_reason=last.finish_reason)
            self.add(f"{position}.end", "run.completed", data, last.timestamp)
        else:
            for n, call_id in enumerate(self.unanswered):
                data = {"reason": "The history ends before this call has an approval or a result."}
                where = {"step": self.step, "tool_call_id": call_id}
                self.add(f"{position}.pause.{n}", "approval.requested", data, last.timestamp, **where)


def _reply(message: _Message, text: str | None, calls: list[dict[str, Any]]) -> dict[str, Any]:
    others = [
        part.model_dump(mode="json", exclude_defaults=True, exclude={"metadata"})
        for part in message.parts
        if part.part_kind not in ("text", "tool-call")
    ]
    return present(
        content=text,
        tool_calls=calls or None,
        finish_reason=message.finish_reason,
        usage=_usage(message.usage) or None,
        raw={"other_parts": others} if others else None,
    )


def _call(part: _Part) -> dict[str, Any]:
    if not part.tool_call_id:
        raise Unreadable("a tool call lacks its tool_call_id")
    return {"id": part.tool_call_id, "name": part.tool_name or "unknown", "arguments": part.args}


def _usage(usage: dict[str, Any]) -> dict[str, Any]:
    renamed = {"request_tokens": "input_tokens", "response_tokens": "output_tokens"}
    return {renamed.get(name, name): value for name, value in usage.items() if value}


def _error_of(part: _Part) -> dict[str, Any] | None:
    if part.part_kind.endswith("tool-return") and part.outcome == "success":
        return None
    error = _complaint(part.content)
    if part.outcome == "denied":
        return REJECTED | error
    if part.outcome in ("interrupted", "skipped"):
        return error | {"code": "cancelled"}
    if "fields" in error or (part.retry and part.retry.cause in _BAD_CALLS):
        return error | {"code": "bad_argument", "phase": "arguments"}
    return error


def _complaint(content: Any) -> dict[str, Any]:
    """Text, or pydantic's list of what is wrong with each field."""
    problems = content if isinstance(content, list) else []
    if problems and all(isinstance(p, dict) and isinstance(p.get("loc"), list) for p in problems):
        fields = [".".join(map(str, problem["loc"])) for problem in problems]
        said = (f"{field or 'value'}: {p.get('msg')}" for field, p in zip(fields, problems, strict=True))
        return {"message": "; ".join(said), "fields": [field for field in fields if field]}
    return {"message": failure_in(content, True)}


def _attempt_error(attempt: _Attempt) -> dict[str, Any]:
    if attempt.error is None:
        return {"code": "model_format", "message": "The agent did not accept the response."}
    exception, _, message = attempt.error.partition(": ")
    status = _HTTP_STATUS.match(message)
    # The provider's body follows in the same text, and a body is restricted.
    message, _, body = message.partition(", body: ")
    return present(
        exception=exception,
        http_status=int(status[1]) if status else None,
        provider=attempt.provider_name,
        message=message or None,
        body=body or None,
    )


def _content(content: Any) -> Any:
    return [_part(item) for item in content] if isinstance(content, list) else content


def _part(item: Any) -> Any:
    match item:
        case str(text) | {"kind": "text-content", "content": text}:
            return {"type": "text", "text": text}
        case {"kind": "image-url", "url": url}:
            return {"type": "image_url", "image_url": {"url": url}}
        case {"kind": "binary", "media_type": str(media_type), "data": str(data)}:
            # pydantic writes bytes in the URL-safe alphabet, and a data URL takes the standard one.
            url = f"data:{media_type};base64,{data.replace('-', '+').replace('_', '/')}"
            if media_type.startswith("image/"):
                return {"type": "image_url", "image_url": {"url": url}}
            return {"type": "file", "file": {"file_data": url}}
    return item
