"""Claude Code's session files, as under `~/.claude/projects`."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from pydantic import Field

from firstcause.api.importers.coding_agents.commands import command_error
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
)
from firstcause.api.importers.foreign import Foreign
from firstcause.api.importers.format import EffectOf, Format, Importable, Unreadable, run_id_of
from firstcause.api.importers.histories.finding import has_history
from firstcause.api.importers.histories.hosted import hosted_in
from firstcause.api.importers.histories.readers import is_message
from firstcause.api.importers.histories.unread import Taken, check_all_taken
from firstcause.api.importers.results import REJECTED, error_text
from firstcause.projections.drafts import present
from firstcause.projections.providers.parts import as_text, text_of
from firstcause.projections.providers.sent import SentCall

_AGENT = Agent(
    "claude-code",
    "anthropic",
    reading_tools=("Read", "Glob", "Grep", "LS", "NotebookRead", "TodoRead", "WebFetch", "WebSearch"),
    delegating_tools=("Task", "Agent"),
)
_SHELLS = ("Bash", "PowerShell")
_SPEAKERS = ("user", "assistant")
# Lines that may open a file and name no session, each with a key that it has.
_OPENERS = {"summary": "leafUuid", "file-history-snapshot": "messageId"}
_OWN_MODEL = "<synthetic>"
_INTERRUPTION = "[Request interrupted by user"
_OWN_MESSAGES = (_INTERRUPTION, "<command-", "<local-command-", "<bash-")
_TAGS = re.compile(r"</?tool_use_error>")
_REFUSAL = re.compile(
    r"The user doesn't want to (?:proceed|take this action)|Claude requested permissions to "
    r"|Permission (?:to use|for this) .*denied"
)
# How the tools refuse their arguments, before they do anything.
_BAD_CALL = re.compile(
    r"InputValidationError|Error: No such tool available|File has not been read"
    r"|File has been modified|String to replace not found|Found \d+ matches of the string|No changes to make"
    r"|EISDIR"
)
_EXIT_CODE = re.compile(r"(?:Error: )?Exit code (-?\d{1,10})\b")
_CANCELLED = {"code": "cancelled"}
_HTTP_STATUS = re.compile(r"API Error:? \(?([45]\d\d)\b")


class _Block(Foreign):
    type: str
    text: str = ""
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: Any = ""
    is_error: bool = False


class _Message(Foreign):
    content: str | list[dict[str, Any]]
    id: str | None = None
    model: str | None = None
    stop_reason: str | None = None
    usage: dict[str, Any] | None = None


class _Line(Foreign):
    type: str
    uuid: str
    session_id: str = Field(alias="sessionId", min_length=1)
    parent_uuid: str | None = Field(None, alias="parentUuid")
    logical_parent_uuid: str | None = Field(None, alias="logicalParentUuid")
    is_sidechain: bool = Field(False, alias="isSidechain")
    agent_id: str | None = Field(None, alias="agentId")
    timestamp: str | None = None
    cwd: str | None = None
    git_branch: str | None = Field(None, alias="gitBranch")
    version: str | None = None
    subtype: str | None = None
    message: _Message | None = None
    attachment: dict[str, Any] = {}
    request_id: str | None = Field(None, alias="requestId")
    is_meta: bool = Field(False, alias="isMeta")
    is_summary: bool = Field(False, alias="isCompactSummary")
    is_api_error: bool = Field(False, alias="isApiErrorMessage")
    api_error_status: int | None = Field(None, alias="apiErrorStatus")
    error: Any = None
    denial: str | None = Field(None, alias="toolDenialKind")


class ClaudeCode(Format):
    def __init__(self, effect_of: EffectOf) -> None:
        super().__init__(effect_of)
        self._sessions: dict[tuple[str, str | None], Session] = {}
        self._by_line: dict[str, Session] = {}
        self._commands: set[str | None] = set()  # the ids of the calls that run one
        self._prompted_after: set[tuple[int, str | None]] = set()

    def recognises(self, record: Any) -> bool:
        if not (isinstance(record, dict) and isinstance(kind := record.get("type"), str)):
            return False
        if self.is_reading_a_log:
            return "role" not in record and ("uuid" in record or not _is_of_another_format(record))
        if "sessionId" not in record:
            return kind in _OPENERS and _OPENERS[kind] in record
        if kind in _SPEAKERS:
            return (
                "uuid" in record
                and isinstance(message := record.get("message"), dict)
                and "content" in message
            )
        return "parentUuid" in record or not any(isinstance(value, list | dict) for value in record.values())

    def read(self, record: Any) -> Iterable[Importable]:
        self.is_reading_a_log = True
        # A line with no id of its own is a title, a setting or a backup of files.
        if "uuid" in record or record["type"] in _SPEAKERS:
            line = _Line.read(record, "line of Claude Code")
            if line.uuid not in self._by_line:  # a resumed session may log its lines again
                self._by_line[line.uuid] = session = self._session_of(line)
                self._read_line(line, record, session)
        else:
            check_all_taken(record, Taken())
        return ()

    def finish(self) -> Iterable[Importable | Unreadable]:
        sessions = {id(session): session for session in self._sessions.values()}
        return runs_of(sessions.values()) if self.is_reading_a_log else ()

    def _session_of(self, line: _Line) -> Session:
        """Early versions log sub-agents between the session's own lines, told apart only by their parents."""
        session = self._by_line.get(line.parent_uuid or line.logical_parent_uuid or "")
        if session and not line.is_sidechain and not session.parent_id:
            session.run_id = line.session_id  # a resumed session begins with the lines of the one before
            return self._sessions.setdefault((line.session_id, None), session)
        if session and line.is_sidechain and session.parent_id:
            return session
        key = (line.session_id, (line.agent_id or line.uuid) if line.is_sidechain else None)
        if key not in self._sessions:
            labels = {"project": line.cwd, "branch": line.git_branch, "version": line.version}
            session = self._sessions[key] = Session(line.session_id, _AGENT, labels)
            if line.is_sidechain:
                session.run_id = run_id_of("agent", [line.agent_id, line.uuid, line.timestamp])
                session.parent_id, labels["agent_id"] = line.session_id, line.agent_id
        return self._sessions[key]

    def _read_line(self, line: _Line, record: dict[str, Any], session: Session) -> None:
        if line.type == "progress":  # a copy of what a sub-agent's own file holds, or a tool's output so far
            return
        message = line.message
        session.begin_line([line.uuid, message and message.content], line.timestamp)
        if line.type in _SPEAKERS:
            if message is None:
                raise Unreadable("not a valid line of Claude Code: it has no message")
            sent = message.content
            sent = [{"type": "text", "text": sent}] if isinstance(sent, str) else sent
            blocks = [(_Block.read(block, "content block"), block) for block in sent]
            if line.type == "user":
                self._read_user(line, message, blocks, session)
            else:
                self._commands.update(block.id for block, _ in blocks if block.name in _SHELLS)
                _read_assistant(line, message, blocks, session)
        elif line.type == "attachment":
            if line.attachment.get("type") == "queued_command":
                session.add(Message("user", line.attachment.get("prompt"), is_request=False))
        elif message and line.type != "system":
            raise Unreadable("it holds a message, and its type is neither user nor assistant")
        elif line.type != "system":
            session.add(Note("x.line", record))
        elif line.subtype == "api_error":
            session.add(ModelError(_retried_error(line.error), None, ends_turn=False))
        elif record.get("content") or line.error:
            session.add(
                Note("x.notice", present(kind=line.subtype, text=record.get("content"), error=line.error))
            )

    def _read_user(
        self, line: _Line, message: _Message, blocks: list[tuple[_Block, Any]], session: Session
    ) -> None:
        others = [sent for block, sent in blocks if block.type != "tool_result"]
        for block, _ in blocks:
            if block.type == "tool_result":
                session.add(
                    _result(
                        block,
                        is_denied=line.denial is not None,
                        is_command=block.tool_use_id in self._commands,
                    )
                )
        text = "\n".join(block.text for block, _ in blocks if block.text)
        if line.is_summary and text.strip():
            session.add(Compaction(text))
        elif others:
            is_request = len(others) == len(blocks) and not (line.is_meta or text.startswith(_OWN_MESSAGES))
            if is_request and "parent_uuid" in line.model_fields_set:
                # The user went back, and asked something else at the same place.
                if (place := (id(session), line.parent_uuid)) in self._prompted_after:
                    session.add(REWOUND)
                self._prompted_after.add(place)
            session.add(Message("user", others, is_request))
            if text.startswith(_INTERRUPTION):
                session.add(INTERRUPTED)


def _is_of_another_format(record: dict[str, Any]) -> bool:
    """Files may have been joined. Codex's lines have a payload."""
    return "sessionId" not in record and ("payload" in record or is_message(record) or has_history(record))


def _read_assistant(
    line: _Line, message: _Message, blocks: list[tuple[_Block, Any]], session: Session
) -> None:
    text = "".join(block.text for block, _ in blocks if block.type == "text")
    if line.is_api_error:
        status = _HTTP_STATUS.match(text)
        error = present(
            message=text or None,
            http_status=line.api_error_status or (int(status[1]) if status else None),
            code=line.error if isinstance(line.error, str) and line.error != "unknown" else None,
        )
        session.add(ModelError(error, None, ends_turn=True))
    elif message.model == _OWN_MODEL:
        session.add(Note("x.notice", {"text": text}))
    else:
        calls = [
            SentCall(block.id, block.name, block.input) for block, _ in blocks if block.type == "tool_use"
        ]
        session.add(
            ReplyPart(
                f"{message.id} {line.request_id}" if message.id else line.uuid,
                message.model or None,
                text,
                calls,
                [sent for _, sent in blocks],
                request_id=line.request_id or message.id or None,
                finish_reason=message.stop_reason,
                usage=message.usage,
            )
        )
        for piece in hosted_in([sent for _, sent in blocks]):
            if isinstance(piece, SentCall):
                session.add(HostedCall(replace(piece, id=str(piece.id or line.uuid))))
            else:
                failure = {"message": error_text(as_text(piece.content))} if piece.is_flagged else None
                session.add(Result(piece.call_id and str(piece.call_id), piece.content, failure))


def _result(block: _Block, *, is_denied: bool, is_command: bool) -> Result:
    """Only the flag marks an error: a file that was read may well begin with the word."""
    if not block.is_error:
        return Result(block.tool_use_id, block.content)
    said = _TAGS.sub("", text_of(block.content))
    if (exited := _EXIT_CODE.match(said)) and not is_denied:
        error = command_error(int(exited[1]), said[exited.end() :])
        return Result(
            block.tool_use_id, block.content, error | _CANCELLED if _INTERRUPTION in said else error
        )
    error = {"message": error_text(said)}
    if is_denied or _REFUSAL.match(error["message"]):
        return Result(block.tool_use_id, block.content, REJECTED | error, has_run=False)
    if _BAD_CALL.match(error["message"]):
        error |= {"code": "bad_argument", "phase": "arguments"}
        return Result(block.tool_use_id, block.content, error, has_run=False)
    if error["message"].startswith(_INTERRUPTION):
        error |= _CANCELLED
    elif is_command:  # version 1 logs no exit code
        error = command_error(None, said)
    return Result(block.tool_use_id, block.content, error)


def _retried_error(error: Any) -> dict[str, Any]:
    """The SDK's error, in which each `error` or `cause` wraps a more exact one."""
    status = error.get("status") if isinstance(error, dict) else None
    signal = {"http_status": status} if isinstance(status, int) else {}
    found: dict[str, Any] = {}
    while isinstance(error, dict):
        said = {"message": error.get("message"), "code": error.get("code") or error.get("type")}
        found |= {name: value for name, value in said.items() if isinstance(value, str) and value != "error"}
        error = error.get("error") or error.get("cause") or error.get("connection")
    return {"message": "The request failed, and was tried again."} | found | signal
