"""Refuses a record that holds a call, a result or a result's error flag which its reader did not take.

Readers know their own formats. This knows only how calls and results tend to be spelt, in any format. So
it also notices those of a format that nothing reads, and those in a place where no reader looks.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

from firstcause.api.importers.failures import reports_failure
from firstcause.api.importers.format import Unreadable
from firstcause.eventstore.codec import parse
from firstcause.eventstore.errors import Refused

Path = tuple[str | int, ...]
CONTAINERS = (dict, list)
_Unread = tuple[Path, str]
"""Where it is within a value, and what."""
_Kind = Literal["call", "result", "skipped"]

# These match a key or a type in lower case, less its punctuation.
_CALL = re.compile(r".*(?:tool|function)(?:call|use|invocation|request)s?|dynamictool")
_RESULT = re.compile(r".*(?:tool|function)(?:call)?(?:result|response|output|return|error)s?")
# What an evaluation wanted never happened, and a tool's schema may have examples.
_SKIPPED = re.compile(
    r"(?:expected|reference|gold|groundtruth).*|(?:input)?schema|tool(?:definitions|config|choice)"
)
_IDS = (
    "tool_call_id",
    "toolCallId",
    "ToolCallID",
    "tool_use_id",
    "toolUseId",
    "call_id",
    "callId",
    "id",
    "ID",
)
_NAMES = ("name", "toolName", "tool_name", "Name")
_ARGUMENTS = frozenset({"arguments", "args", "input", "parameters", "Input"})
_OUTPUTS = frozenset({"content", "output", "result", "response"})
_SAID = ("content", "text")
_MOST_KEY_LENGTH = 40


@dataclass
class Taken:
    """The id and the tool's name of everything that a reader took."""

    calls: set[str] = field(default_factory=set)
    results: set[str] = field(default_factory=set)
    failures: set[str] = field(default_factory=set)

    def call(self, call_id: Any, name: Any) -> None:
        self.calls |= _marks(call_id, name)

    def result(self, call_id: Any, name: Any, has_failed: bool) -> None:
        marks = _marks(call_id, name) | {""}
        self.results |= marks
        if has_failed:
            self.failures |= marks

    def add(self, other: "Taken") -> None:
        self.calls |= other.calls
        self.results |= other.results
        self.failures |= other.failures


def _marks(*values: Any) -> set[str]:
    return {str(value) for value in values if value is not None and value != ""}


def check_all_taken(record: Any, taken: Taken) -> None:
    if found := _unread(record, None, taken):
        path, what = found
        raise Unreadable(f"{path_text(path)} is {what} in a form or a place that import does not read")


def path_text(path: Path) -> str:
    """As in `runs[2].messages`. A key that is no plain word may be content, and is not shown."""
    steps = (
        f"[{step}]"
        if isinstance(step, int)
        else f".{step if len(step) <= _MOST_KEY_LENGTH and step.isidentifier() else '*'}"
        for step in path
    )
    return "".join(steps).removeprefix(".") or "the record"


@lru_cache(maxsize=4096)
def _kind_of(word: str) -> _Kind | None:
    plain = re.sub(r"[^a-z]", "", word.lower())
    if _SKIPPED.fullmatch(plain):
        return "skipped"
    return "call" if _CALL.fullmatch(plain) else "result" if _RESULT.fullmatch(plain) else None


def _kind_in(word: Any) -> _Kind | None:
    return _kind_of(word) if isinstance(word, str) and len(word) <= _MOST_KEY_LENGTH else None


def _unread(value: Any, by_key: _Kind | None, taken: Taken) -> _Unread | None:
    """The first."""
    if isinstance(value, dict):
        kind = _call_or_result(value, by_key)
        if kind is None:
            return _unread_within(value, taken)
        # Inside a call or a result everything is kept, as its arguments or its content.
        what = _missing(value, kind, taken)
        return ((), what) if what else None
    if isinstance(value, list):
        for number, item in enumerate(value):
            if isinstance(item, CONTAINERS) and (found := _unread(item, by_key, taken)):
                return (number, *found[0]), found[1]
    elif isinstance(value, str):
        with suppress(ValueError, Refused):
            return _unread(parse(value), by_key, taken)
    return None


def _unread_within(holder: dict[str, Any], taken: Taken) -> _Unread | None:
    for key, value in holder.items():
        if isinstance(value, str):
            # A program may save JSON as a string. What a person or a model said is only text.
            if key in _SAID or not value.startswith(("[{", '{"')):
                continue
        elif not isinstance(value, CONTAINERS):
            continue
        if (by_key := _kind_in(key)) != "skipped" and (found := _unread(value, by_key, taken)):
            return (key, *found[0]), found[1]
    return None


def _call_or_result(value: dict[str, Any], by_key: _Kind | None) -> _Kind | None:
    if "role" in value:
        is_one_result = "tool_call_id" in value or isinstance(value.get("content"), str)
        return "result" if is_one_result and value["role"] in ("tool", "function") else None
    kind = value.get("type") or value.get("part_kind")
    found = (_kind_in(kind) if kind else None) or by_key
    if found is None and ("toolCallId" in value or isinstance(value.get("function"), dict)):
        found = "call"
    if found is None:
        return None
    made = _made(value)
    has_id = any(map(value.get, _IDS))
    if found == "call":
        has_arguments = "arguments" in made or (made is value and not _ARGUMENTS.isdisjoint(made))
        return found if has_arguments and (has_id or _name_in(made)) else None
    return found if found == "result" and (has_id or not _OUTPUTS.isdisjoint(value)) else None


def _made(value: dict[str, Any]) -> dict[str, Any]:
    function = value.get("function")
    return function if isinstance(function, dict) else value


def _name_in(value: dict[str, Any]) -> str:
    return next((str(value[key]) for key in _NAMES if value.get(key)), "")


def _missing(value: dict[str, Any], kind: _Kind, taken: Taken) -> str | None:
    marks = _marks(*map(value.get, _IDS)) or {_name_in(_made(value))}
    if kind == "call":
        return "a tool call" if marks.isdisjoint(taken.calls) else None
    if "role" in value and not any(map(value.get, _IDS[:-2])):
        marks.add("")  # its `id` may be that of the message
    if marks.isdisjoint(taken.results):
        return "a tool's result"
    return "an error" if reports_failure(value) and marks.isdisjoint(taken.failures) else None
