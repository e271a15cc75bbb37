"""The error of a shell command that failed."""

import re
from typing import Any

from firstcause.projections.secrets.redaction import redact_text

_MAX_LINE_LENGTH = 1000
_COLOUR = re.compile(r"\x1b\[[\d;]{0,20}m")
# How exceptions, compilers and the shell name a fault, and then how test runners do.
_TELLING = (
    re.compile(
        r"(?:Error|Exception)(?: \[\w{1,60}\])?: \S|(?:^|: | - )(?i:error|fatal|panic)[\w\[\] ]{0,20}: \S"
        r"|: (?:command not found|No such file or directory|Permission denied)|^Command timed out"
    ),
    re.compile(r"^[^A-Za-z]{0,8}(?:FAIL|ERROR|npm (?:ERR!|error) (?!code))"),
)


def command_error(exit_code: int | None, output: str) -> dict[str, Any]:
    """Errors are grouped by their message, so it has only the line that says most. `seen` has the rest."""
    # Credentials go first, since one line of a private key no longer looks like one.
    text = redact_text(_COLOUR.sub("", output))
    lines = [line.strip()[:_MAX_LINE_LENGTH] for line in text.splitlines() if line.strip()]
    telling = (line for pattern in _TELLING for line in lines if pattern.search(line))
    line = next(telling, lines[-1] if lines else "")
    if exit_code is None:
        return {"code": "command_failed", "is_result": True, "message": line or "The command failed."}
    return {"exit_code": exit_code, "message": f"Exit code {exit_code}\n{line}".strip()}
