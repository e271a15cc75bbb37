"""What a tool's name tells of its writes, where nothing is declared."""

import re

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_SETTINGS = {"address", "language", "limit", "mode", "plan", "price", "role", "status", "tier"}
_TAKING_BACK = {
    *("cancel", "clear", "delete", "disable", "drop", "release", "remove", "reset", "restore"),
    *("reverse", "revert", "revoke", "rollback", "undo", "void"),
}
_TELLING = {"email", "mail", "notify"}
_MESSAGES = {"confirmation", "email", "mail", "message", "notification", "sms"}


def _words_of(tool: str | None) -> list[str]:
    return [word.lower() for word in _WORD.findall(tool or "")]


def sets_a_value(tool: str | None) -> bool:
    """A wrong yes repeats a write, and the verb is no proof: `set_reminder` and `update_balance` may add."""
    words = _words_of(tool)
    return len(words) == 2 and words[0] == "set" and words[1] in _SETTINGS


def takes_back(tool: str | None) -> bool:
    return not _TAKING_BACK.isdisjoint(_words_of(tool))


def sends_a_message(tool: str | None) -> bool:
    match _words_of(tool):
        case ["send" | "post", *_, last]:
            return last in _MESSAGES
        case [verb] | [verb, "customer" | "user"]:
            return verb in _TELLING
    return False
