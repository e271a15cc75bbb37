"""Finds the files to import in a folder."""

import os
import re

_JSON_NAME = re.compile(r".*\.(?:json|jsonl|ndjson)(?:\.(?:gz|zst))?", re.IGNORECASE | re.DOTALL)
_CLAUDE_CODE_SESSION = re.compile(r"[0-9a-f-]{36}\.jsonl")
# Claude Code saves large results there, and what a tool returned may look like a history.
_NOT_HISTORIES = ("tool-results", "node_modules")


def files_in(folder: str) -> tuple[list[str], dict[str, str]]:
    """Its JSON files at any depth, less hidden ones, and the cause for each folder that cannot be read."""
    errors: list[OSError] = []
    found: list[str] = []
    for parent, folders, names in os.walk(folder, onerror=errors.append):
        folders[:] = [name for name in folders if not name.startswith(".") and name not in _NOT_HISTORIES]
        paths = (
            os.path.join(parent, name) for name in names if name[0] != "." and _JSON_NAME.fullmatch(name)
        )
        found += filter(os.path.isfile, paths)
    faults = {error.filename: str(error.strerror) for error in errors}
    return sorted(found, key=_turn_of), faults if found or faults else {folder: "it holds no JSON file"}


def _turn_of(path: str) -> tuple[bool, float, str]:
    """By path, except that a session comes before its sub-agents, and before a later one that copies it."""
    name = os.path.basename(path)
    is_unordered = _CLAUDE_CODE_SESSION.fullmatch(name)
    return name.startswith("agent-"), os.path.getmtime(path) if is_unordered else 0, path
