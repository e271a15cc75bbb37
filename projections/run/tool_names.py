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
_PAYING = {"charge", "pay", "refund"}
_PAID = {"card", "charge", "customer", "invoice", "order", "payment", "user"}
_MAKING = {"add", "create", "insert"}
_MADE = {
    "charge",
    "comment",
    "invoice",
    "issue",
    "order",
    "payment",
    "payout",
    "refund",
    "ticket",
    "transfer",
}


def _words_of(tool: str | None) -> list[str]:
    return [word.lower() for word in _WORD.findall(tool or "")]


def sets_a_value(tool: str | None) -> bool:
    """A wrong yes repeats a write, and the verb is no proof: `set_reminder` and `update_balance` may add."""
    words = _words_of(tool)
    return len(words) == 2 and words[0] == "set" and words[1] in _SETTINGS


def takes_back(tool: str | None) -> bool:
    return not _TAKING_BACK.isdisjoint(_words_of(tool))


def adds_up(tool: str | None) -> bool:
    """None of its writes undoes another. A wrong yes gives a stale result, so the verb alone is no proof."""
    match _words_of(tool):
        case [verb] if verb in _PAYING:
            return True
        case [verb, thing] if verb in _PAYING:
            return thing in _PAID
        case [verb, thing] if verb in {*_MAKING, "issue", "place"} and thing in _MADE:
            return True
    return sends_a_message(tool)


def makes_a_thing(tool: str | None) -> bool:
    """One of its writes can replace another only if both name the same thing, as with `create_file`."""
    words = _words_of(tool)
    return bool(words) and words[0] in _MAKING and not {"and", "or"}.intersection(words)


def sends_a_message(tool: str | None) -> bool:
    match _words_of(tool):
        case ["send" | "post", *_, last]:
            return last in _MESSAGES
        case [verb] | [verb, "customer" | "user"]:
            return verb in _TELLING
    return False
