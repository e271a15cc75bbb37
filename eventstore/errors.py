"""The two ways in which the store says no."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import ValidationError

RefusalCode = Literal[
    "invalid_event",
    "too_large",
    "not_found",
    "seq_conflict",
    "id_conflict",
    "not_resumable",
    "run_held",
    "stale_epoch",
    "run_stopped",
    "decision_required",
    "not_pending",
    "call_settled",
    "outcome_unknown",
    "invalid_request",
    "invalid_policy",
    "unauthorized",
    "forbidden",
    "not_erasable",
    "incompatible_store",
]


class Refused(Exception):
    """The store understood the request and stored none of it. Sending it again changes nothing.

    `detail` is one sentence for a person. `data` holds the same facts for a program. `code` is one of:

    invalid_event: An event is malformed.
    invalid_request: An argument is wrong.
    invalid_policy: The policy has a wrong entry.
    too_large: A limit is exceeded.
    not_found: There is no such store, run or call.
    id_conflict: The id is taken by other content.
    seq_conflict: The run does not end at `expected_seq`.
    run_held: Another worker holds the run.
    stale_epoch: This worker has lost the run.
    run_stopped: The run has ended, or its deadline has passed.
    not_resumable: The run is observed, erased, closed by a fork, not yet adopted, or of a newer release.
    decision_required: A call needs a person's decision first.
    not_pending: The call or run does not wait for this, or has changed since `seen_seq`.
    call_settled: The call already has its result, or was rejected or dropped.
    outcome_unknown: An earlier write may have taken effect, and needs its receipt first.
    not_erasable: The run is open, or under a legal hold.
    incompatible_store: The data is damaged, or of another release.
    unauthorized: The token is missing, unknown, expired or revoked.
    forbidden: The role or tenant may not do this.
    """

    def __init__(self, code: RefusalCode, detail: str, data: dict[str, Any] | None = None) -> None:
        super().__init__(code, detail, data)
        self.code = code
        self.detail = detail
        self.data = data or {}

    def __str__(self) -> str:
        return f"{self.code}: {self.detail}"


class Unavailable(Exception):
    """The store cannot be reached or written to now. An append that raised this may or may not be stored.

    Send the same events, with the same ids, again.
    """


def describe(error: ValidationError) -> str:
    """Names each wrong field without its value, which may be a secret."""
    problems = error.errors(include_input=False, include_url=False)
    return "; ".join(f"{'.'.join(map(str, p['loc']))[:200] or 'value'}: {_in_words(p)}" for p in problems[:5])


_PATTERNS = {
    r"^[^\x00]*$": "it may not hold a NUL character",
    r"^x\.[^\x00]+$": "a type of your own begins with x. and holds no NUL character",
    r"\S": "it may not be blank",
}


def _in_words(problem: Mapping[str, Any]) -> str:
    if problem["type"] != "string_pattern_mismatch":
        return str(problem["msg"])
    return _PATTERNS.get(problem["ctx"]["pattern"], "it is not in the expected form")
