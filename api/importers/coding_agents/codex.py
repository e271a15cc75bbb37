"""Codex's session files, which it calls rollouts, as under `~/.codex/sessions`."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any
from uuid import UUID

from firstcause.api.importers.coding_agents.codex_results import failure_reported_by, result_of
from firstcause.api.importers.coding_agents.saving import runs_of
from firstcause.api.importers.coding_agents.session import (
    INTERRUPTED,
    REWOUND,
    Agent,
    Compaction,
    HostedCall,
    Message,
    ModelError,
    Note,
    ReplyPart,
    Result,
    Session,
    Usage,
    moment_of,
)
from firstcause.api.importers.foreign import Foreign
from firstcause.api.importers.format import EffectOf, Format, Importable, Unreadable
from firstcause.projections.drafts import present
from firstcause.projections.providers import call_in
from firstcause.projections.providers.parts import text_of
from firstcause.projections.providers.sent import SentCall

_AGENT = Agent(
    "codex",
    "openai",
    reading_tools=("read_file", "list_dir", "grep_files", "view_image", "web_search", "tool_search"),
    delegating_tools=("spawn_agent",),
)
_HEADER_KEYS = {"id", "timestamp", "instructions"}
_OWN_MESSAGES = ("<environment_context>", "<user_instructions>", "<turn_aborted>", "# AGENTS.md")
_UNREADABLE_SUMMARY = Note(
    "x.compacted", {"text": "The provider replaced the history by an encrypted summary."}
)
_SCRIPT_TOOLS = ("exec", "wait")
# A fork writes its copy of the history at once, with new times.
_COPYING_TIME = timedelta(seconds=1)


class _Header(Foreign):
    id: str
    timestamp: str | None = None
    cwd: str | None = None
    cli_version: str | None = None
    model_provider: str | None = None
    instructions: str | None = None
    base_instructions: dict[str, Any] | str | None = None
    git: dict[str, Any] = {}
    source: Any = None
    forked_from_id: str | None = None
    parent_thread_id: str | None = None
    subagent_history_start_ordinal: int | None = None

    @property
    def parent_id(self) -> str | None:
        match self.source:
            case {"subagent": {"thread_spawn": {"parent_thread_id": str(parent_id)}}}:
                return parent_id
        return self.parent_thread_id


class _Line(Foreign):
    type: str
    payload: dict[str, Any]
    timestamp: str | None = None
    ordinal: int | None = None


class _Item(Foreign):
    type: str
    id: str | None = None
    call_id: str | None = None
    role: str | None = None
    name: str | None = None
    status: str | None = None
    content: Any = None
    output: Any = None


class _Tokens(Foreign):
    input_tokens: int = 0
    cached_input_tokens: int = 0
    cache_write_input_tokens: int = 0
    output_tokens: int = 0
    reasoning_output_tokens: int = 0


class Codex(Format):
    def __init__(self, effect_of: EffectOf) -> None:
        super().__init__(effect_of)
        self._rollouts: list[_Rollout] = []
        self._has_bare_items = False

    def recognises(self, record: Any) -> bool:
        if not isinstance(record, dict):
            return False
        if _is_bare_header(record) or (record.get("type") == "session_meta" and "payload" in record):
            return True
        if self._has_bare_items:
            return "type" in record or "record_type" in record
        return self.is_reading_a_log and "type" in record and "payload" in record

    def read(self, record: Any) -> Iterable[Importable]:
        self.is_reading_a_log = True
        # The first versions wrote the header and the items with nothing around them.
        if _is_bare_header(record):
            self._has_bare_items = True
            record = {"type": "session_meta", "payload": record, "timestamp": record["timestamp"]}
        elif "record_type" in record:
            return ()
        elif "payload" not in record:
            record = {"type": "response_item", "payload": record}
        line = _Line.read(record, "line of Codex")
        if line.type == "session_meta":
            header = _Header.read(line.payload, "header of Codex")
            if not self._rollouts or self._rollouts[-1].is_ended_by(header):
                self._rollouts.append(_Rollout(header, line))
                return ()
        if self._rollouts:
            self._rollouts[-1].read(line)
        return ()

    def finish(self) -> Iterable[Importable | Unreadable]:
        return runs_of(rollout.session for rollout in self._rollouts) if self._rollouts else ()


def _is_bare_header(record: dict[str, Any]) -> bool:
    return record.keys() - {"git"} == _HEADER_KEYS


def _minted_at(identifier: Any) -> int | None:
    """The milliseconds with which a UUID of version 7 begins."""
    try:
        parsed = UUID(str(identifier))
    except ValueError:
        return None
    return parsed.int >> 80 if parsed.version == 7 else None


class _Rollout:
    def __init__(self, header: _Header, line: _Line) -> None:
        branch = header.git.get("branch")
        labels = present(
            project=header.cwd,
            branch=branch if isinstance(branch, str) else None,
            version=header.cli_version,
            continues=header.forked_from_id,
        )
        agent = _AGENT._replace(provider=header.model_provider or _AGENT.provider)
        self.session = Session(header.id, agent, labels, header.parent_id)
        self._header = header
        self._opened_at = moment_of(line.timestamp)
        self._is_copying = bool(header.forked_from_id or header.subagent_history_start_ordinal)
        self._has_copied_turn = False
        self._model: str | None = None
        self._reply = 0
        self._total_usage: Any = None
        self._is_between_turns = False
        self._is_answered: dict[str | None, bool] = {}  # by the id of the call
        self._open_script: str | None = None
        self._failures: dict[str | None, dict[str, Any]] = {}
        self.session.begin_line(header.id, line.timestamp)
        base = header.base_instructions
        for instructions in (base.get("text") if isinstance(base, dict) else base, header.instructions):
            if instructions:
                self.session.add(Message("system", instructions, is_request=False))

    def is_ended_by(self, header: _Header) -> bool:
        """Files may have been joined. But a session also repeats its own header, and a fork its origin's."""
        if header.id != self._header.id and len(self.session.digests) == 1:
            self._is_copying = True
            self.session.labels.setdefault("continues", None if self.session.parent_id else header.id)
        is_other = header.id not in (self._header.id, self._header.parent_id)
        return is_other and not self._is_copying and moment_of(header.timestamp) is not None

    def read(self, line: _Line) -> None:
        payload = line.payload
        self.session.begin_line(payload if line.type == "response_item" else line.type, line.timestamp)
        if line.type == "turn_context" and isinstance(payload.get("model"), str):
            self._model = payload["model"] or None
        self._is_copying = self._is_copying and self._is_copied(line)
        if self._is_copying:
            self._new_usage(payload.get("info"))
        elif line.type == "response_item":
            self._read_item(_Item.read(payload, "item of Codex"), payload)
        elif line.type == "event_msg":
            self._read_event(payload)
        elif line.type == "compacted":
            summary = payload.get("message")
            is_readable = isinstance(summary, str) and summary.strip()
            self.session.add(Compaction(str(summary)) if is_readable else _UNREADABLE_SUMMARY)
            self._reply += 1
        elif line.type == "inter_agent_communication":
            self._say("user", payload.get("content"))
        elif "call_id" in payload:
            raise Unreadable("it holds a call or a result, in a type of line that import does not read")

    def _is_copied(self, line: _Line) -> bool:
        first_own = self._header.subagent_history_start_ordinal
        if first_own is not None and line.ordinal is not None:
            return line.ordinal < first_own
        turn, fork = _minted_at(line.payload.get("turn_id")), _minted_at(self._header.id)
        if turn and fork:
            self._has_copied_turn = True
            return turn < fork
        at = moment_of(line.timestamp)
        return self._has_copied_turn or bool(at and self._opened_at and at - self._opened_at < _COPYING_TIME)

    def _say(self, role: str, content: Any) -> None:
        is_request = role == "user" and not text_of(content).startswith(_OWN_MESSAGES)
        self.session.add(Message(role, content, is_request))
        self._reply += 1

    def _read_item(self, item: _Item, sent: dict[str, Any]) -> None:
        if item.type == "message" and item.role != "assistant":
            self._is_between_turns &= item.role != "user"
            self._say("user" if item.role == "user" else "system", item.content)
        elif item.type == "agent_message":
            self._say("user", item.content)
        elif item.type.endswith("_output"):
            output = sent.get("output", sent.get("tools"))
            self.session.add(result_of(item.call_id, output, self._failures.pop(item.call_id, None)))
            self._is_answered[item.call_id] = True
            self._open_script = None if item.call_id == self._open_script else self._open_script
            self._reply += 1
        elif item.type in ("message", "reasoning"):
            self._add_part(text=text_of(item.content) if item.type == "message" else "", blocks=[sent])
        elif call := call_in(sent):
            self._is_answered[item.call_id] = False
            self._failures.pop(item.call_id, None)
            self._open_script = item.call_id if item.name in _SCRIPT_TOOLS else self._open_script
            self._add_part(calls=[call], blocks=[sent])
        elif item.type.endswith("_call"):
            self._read_hosted_call(item, sent)
        elif item.type != "ghost_snapshot":  # a backup of files
            self.session.add(Note("x.line", sent))

    def _read_hosted_call(self, item: _Item, sent: dict[str, Any]) -> None:
        """The provider has run it, and one item is both the call and its result."""
        call_id = item.id or f"hosted_{len(self.session.digests)}"
        self._add_part(blocks=[sent])
        self.session.add(
            HostedCall(SentCall(call_id, item.type.removesuffix("_call"), sent.get("action") or {}))
        )
        error = (
            {"message": "The provider reported that the call failed."} if item.status == "failed" else None
        )
        self.session.add(Result(call_id, sent, error))

    def _add_part(self, **fields: Any) -> None:
        self.session.add(ReplyPart(str(self._reply), self._model, **fields))

    def _read_event(self, event: dict[str, Any]) -> None:
        """Most events repeat an item for the screen."""
        match event.get("type"):
            case "token_count":
                if usage := self._new_usage(event.get("info")):
                    self.session.add(Usage(usage, self._model))
            case "task_started" | "turn_started":
                self._is_between_turns = False
                self._reply += 1
            case "error":
                self._read_error(event)
            case "task_complete" | "turn_complete":
                if isinstance(event.get("error"), dict):
                    self._read_error(event["error"])
                self._is_between_turns = True
            case "turn_aborted":
                self.session.add(INTERRUPTED)
                self._is_between_turns = True
            case "thread_rolled_back":
                self.session.add(REWOUND)
            case "item_completed" if isinstance(item := event.get("item"), dict):
                self._read_end_of_call(item.get("id"), item)
            case _ if "call_id" in event:
                self._read_end_of_call(event["call_id"], event)

    def _read_error(self, error: dict[str, Any]) -> None:
        signal: dict[str, Any] = {"message": str(error.get("message") or "The turn failed.")}
        match error.get("codex_error_info"):
            case str(code) if code != "other":
                signal["code"] = code
            case dict(info) if len(info) == 1:
                [(signal["code"], details)] = info.items()
                if isinstance(details, dict) and isinstance(details.get("http_status_code"), int):
                    signal["http_status"] = details["http_status_code"]
        failure = ModelError(signal, self._model, ends_turn=True)
        if self._is_between_turns:  # no request was made, as when a rollback is refused
            self.session.add(Note("x.notice", {"error": signal}))
        elif not self.session.entries or self.session.entries[-1].content != failure:  # logged in two ways
            self.session.add(failure)
            self._reply += 1

    def _read_end_of_call(self, call_id: Any, end: dict[str, Any]) -> None:
        """An output has no error flag, but the event that comes just before it has."""
        if (failure := failure_reported_by(end)) is None:
            return
        is_answered = self._is_answered.get(str(call_id))
        if is_answered is False:
            self._failures[call_id] = failure
        elif is_answered is None and self._open_script:  # the script made this call
            self._failures.setdefault(self._open_script, failure)
        else:  # such as a command that ended after its call had returned
            self.session.add(Note("x.notice", {"error": failure}))

    def _new_usage(self, info: Any) -> dict[str, Any] | None:
        """A count is logged again whenever the rate limits change, and then the total stays the same."""
        if not isinstance(info, dict) or info.get("total_token_usage") in (None, self._total_usage):
            return None
        self._total_usage = info["total_token_usage"]
        used = _Tokens.read(info.get("last_token_usage"), "count of tokens")
        if not (used.input_tokens or used.output_tokens):
            return None
        cached = {
            "cached_tokens": used.cached_input_tokens,
            "cache_write_tokens": used.cache_write_input_tokens,
        }
        return {
            "input_tokens": used.input_tokens,
            "input_tokens_details": cached,
            "output_tokens": used.output_tokens,
            "output_tokens_details": {"reasoning_tokens": used.reasoning_output_tokens},
        }
