"""Finds the files to import in a folder."""

import io
import os
import re
import stat
from pathlib import Path
from typing import BinaryIO

_JSON_NAME = re.compile(r".*\.(?:json|jsonl|ndjson)(?:\.(?:gz|zst))?", re.IGNORECASE | re.DOTALL)
_CLAUDE_CODE_SESSION = re.compile(r"[0-9a-f-]{36}\.jsonl")
_STRANDS_MESSAGE = re.compile(r"message_([0-9]+)\.json")
# Claude Code saves large results there, and what a tool returned may look like a history.
_NOT_HISTORIES = ("tool-results", "node_modules")


def files_in(folder: str) -> tuple[list[str], dict[str, str]]:
    """Its JSON files at any depth, less hidden ones, and the cause for each folder that cannot be read.

    Strands keeps each message of a history in a file of its own. Their folder counts as one file.
    """
    errors: list[OSError] = []
    found: list[str] = []
    for parent, folders, names in os.walk(folder, onerror=errors.append):
        folders[:] = [name for name in folders if not name.startswith(".") and name not in _NOT_HISTORIES]
        if Path(parent).absolute().name == "messages" and any(map(_STRANDS_MESSAGE.fullmatch, names)):
            found.append(parent)
            names = [name for name in names if not _STRANDS_MESSAGE.fullmatch(name)]
        paths = (
            os.path.join(parent, name) for name in names if name[0] != "." and _JSON_NAME.fullmatch(name)
        )
        found += filter(os.path.isfile, paths)
    faults = {error.filename: str(error.strerror) for error in errors}
    return sorted(found, key=_turn_of), faults if found or faults else {folder: "it holds no JSON file"}


def open_file(file: str) -> BinaryIO:
    """A folder of messages is read as JSON Lines, with a line for each file."""
    if not os.path.isdir(file):
        return open(file, "rb")
    texts = (path.read_bytes().replace(b"\r", b" ").replace(b"\n", b" ") for path in _messages_in(file))
    # A file that is still empty is a broken line, and no blank one.
    return io.BytesIO(b"".join((text if text.strip() else b"?") + b"\n" for text in texts))


def size_of(file: str) -> int | None:
    """None for a pipe."""
    try:
        if os.path.isdir(file):
            return sum(path.stat().st_size + 1 for path in _messages_in(file))
        status = os.stat(file)
        return status.st_size if stat.S_ISREG(status.st_mode) else None
    except OSError:
        return 0  # opening it reports the fault


def _messages_in(folder: str) -> list[Path]:
    found = ((_STRANDS_MESSAGE.fullmatch(path.name), path) for path in Path(folder).iterdir())
    return [path for _, path in sorted((int(name[1]), path) for name, path in found if name)]


def _turn_of(path: str) -> tuple[bool, float, str]:
    """By path, except that a session comes before its sub-agents, and before a later one that copies it."""
    name = os.path.basename(path)
    is_unordered = _CLAUDE_CODE_SESSION.fullmatch(name)
    return name.startswith("agent-"), os.path.getmtime(path) if is_unordered else 0, path
