"""What a tool's name tells of its writes, where nothing is declared.

A wrong guess gives a stale result or repeats a write. So a name can only excuse a well-known kind of write,
and any other name leads to asking a person.
"""

import re
from functools import lru_cache
from typing import Literal

Undoes = Literal["never", "if_linked", "maybe"]
"""Two writes are linked if they share a subject."""

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_SETTINGS = {"address", "language", "limit", "mode", "plan", "price", "role", "status", "tier"}
_VALUES = {"amount", "cents", "value"}
_TAKING_BACK = {
    *("cancel", "clear", "delete", "disable", "drop", "release", "remove", "reset", "restore"),
    *("reverse", "revert", "revoke", "rollback", "undo", "void"),
}
_TELLING = {"email", "mail", "notify"}
_MESSAGES = {"confirmation", "email", "mail", "message", "notification", "sms"}
_PAYING = {"charge", "pay", "refund"}
_PAID = {"card", "charge", "customer", "invoice", "order", "payment", "user"}
_MAKING = {"add", "create", "insert"}
_FILING = {*_MAKING, "issue", "place"}
_PAYMENTS = {"charge", "payment", "payout", "refund", "transfer"}
_RECORDS = {"comment", "invoice", "issue", "note", "order", "ticket"}


@lru_cache(1024)
def undoes(newer: str | None, older: str | None) -> Undoes:
    """Whether a write of the one tool undoes an earlier write of the other."""
    if _sends_a_message(newer):
        return "never"
    stays_true = _pays(older) or _sends_a_message(older)
    if _adds_a_record(newer) or (stays_true and _TAKING_BACK.isdisjoint(_words_of(newer))):
        return "if_linked"
    return "maybe"


def undoes_its_own(tool: str) -> Undoes:
    """Whether one of its writes undoes an earlier one. `create_file` can, if both name the same file."""
    if _pays(tool) or _adds_a_record(tool) or _sends_a_message(tool):
        return "never"
    words = _words_of(tool)
    makes_a_thing = words and words[0] in _MAKING and not {"and", "or"}.intersection(words)
    return "if_linked" if makes_a_thing else "maybe"


def setting_of(tool: str | None) -> str | None:
    """`plan` for `set_plan`. The verb is no proof: `set_reminder` and `update_balance` may add."""
    match _words_of(tool):
        case ["set", setting] if setting in _SETTINGS:
            return setting
    return None


def holds_the_value(argument: str, setting: str) -> bool:
    """`plan` and `new_plan` do, while `plan_id` may say which plan is changed."""
    words = _words_of(argument)
    return bool(words) and words[-1] in {setting, *_VALUES}


def _words_of(name: str | None) -> list[str]:
    return [word.lower() for word in _WORD.findall(name or "")]


def _pays(tool: str | None) -> bool:
    match _words_of(tool):
        case [verb]:
            return verb in _PAYING
        case [verb, thing]:
            return (verb in _PAYING and thing in _PAID) or (verb in _FILING and thing in _PAYMENTS)
    return False


def _adds_a_record(tool: str | None) -> bool:
    match _words_of(tool):
        case [verb, thing]:
            return verb in _FILING and thing in _RECORDS
    return False


def _sends_a_message(tool: str | None) -> bool:
    match _words_of(tool):
        case ["send" | "post", *_, last]:
            return last in _MESSAGES
        case [verb] | [verb, "customer" | "user"]:
            return verb in _TELLING
    return False
