"""Tells which of Codex's tool results are errors. It logs what the model was told, without a flag."""

import re
from typing import Any

from firstcause.api.importers.coding_agents.commands import command_error
from firstcause.api.importers.coding_agents.session import Result
from firstcause.api.importers.results import REJECTED, error_text
from firstcause.projections.causes.failures import parsed
from firstcause.projections.providers.parts import text_of

# The lines that Codex puts before a command's own output.
_HEADER = re.compile(
    r"(?:(?:Chunk ID|Wall time|Exit code|Total output lines|Original token count|Process (?:exited|running))"
    r"\b.*\n)+(?:Output:\n?)?"
)
_EXIT_CODE = re.compile(r"^(?:Exit code:|Process exited with code) (-?\d{1,10})$", re.MULTILINE)
_REFUSAL = re.compile(
    r"(?:exec command|patch) rejected|rejected by user|user (?:rejected|cancelled) MCP|Rejected\("
)
_INTERRUPTION = re.compile(r"aborted(?:$| by user| before )")
_BAD_CALL = re.compile(r"failed to parse function arguments|unsupported (?:custom tool )?call")
_FAILURE = re.compile(
    r"(?:apply_patch verification|exec_command|write_stdin|Script) failed|execution error:|failed in sandbox"
    r"|tool call (?:error|failed)|command timed out|err: "
)


def result_of(call_id: str | None, output: Any, reported: dict[str, Any] | None) -> Result:
    """`reported` is the failure that an event has told of."""
    exit_code, text = _exit_code_and_text(text_of(output))
    if exit_code:
        return Result(call_id, output, command_error(exit_code, text))
    if exit_code is None:
        error = {"message": error_text(text)}
        if _REFUSAL.match(text):
            return Result(call_id, output, REJECTED | error, has_run=False)
        if _BAD_CALL.match(text):
            return Result(
                call_id, output, error | {"code": "bad_argument", "phase": "arguments"}, has_run=False
            )
        if _INTERRUPTION.match(text):
            return Result(call_id, output, error | {"code": "cancelled"})
        if _FAILURE.match(text):
            return Result(call_id, output, reported or error)
    return Result(call_id, output, reported)


def _exit_code_and_text(output: str) -> tuple[int | None, str]:
    if header := _HEADER.match(output):
        found = _EXIT_CODE.search(header[0])
        is_running = "Process running" in header[0]  # so the text is the command's own, and no verdict
        return int(found[1]) if found else 0 if is_running else None, output[header.end() :]
    match parsed(output) if output.startswith("{") else None:
        case {"output": str(text), "metadata": {"exit_code": int(exit_code)}}:
            return exit_code, text
    return None, output


def failure_reported_by(end: dict[str, Any]) -> dict[str, Any] | None:
    """For the event or the item with which a command, a patch or an MCP call ends."""
    match end:
        case {"status": "declined"}:
            return REJECTED
        case {"exit_code": int(exit_code)} if exit_code:
            return command_error(exit_code, str(end.get("aggregated_output") or end.get("stderr") or ""))
        case {"result": {"Err": said}} | {"error": {"message": said}}:
            return {"message": error_text(text_of(said))}
        case {"result": {"Ok": {"isError": True} as result}} | {"result": {"isError": True} as result}:
            return {"message": error_text(text_of(result.get("content")))}
        case {"success": False} | {"status": "failed"}:
            return {"message": error_text(text_of(end.get("stderr") or end.get("error")))}
    return None
