"""Finds the failing calls that use an identifier which nothing earlier in the run supplied."""

import re

from firstcause.eventstore import codec
from firstcause.projections.causes.failures import CallContent, Failure, data_of
from firstcause.projections.causes.history import ErrorHistory

# These would have happened whatever the call was given.
_NOT_THE_PLAN = frozenset(["network", "rate_limit", "unavailable", "quota", "configuration", "cancelled"])
_ESCAPE = re.compile(r"\\+[nrt]|%[0-9a-f]{2}")
_SEGMENT = re.compile(r"[a-z0-9]+(?:[-_.][a-z0-9]+)*")
_PIECE = re.compile(r"[a-z0-9]+")
_LONG_NUMBER = re.compile(r"[0-9]{4,}")
_URL_WORDS = frozenset(["http", "https", "file"])


def find_unsourced(history: ErrorHistory) -> None:
    """Sets `planning` and `unsourced`. In doubt an identifier counts as known."""
    candidates = [
        (failure, failure.call, {value: _segments(value) for value in _in_question(failure, failure.call)})
        for failure in history.failures
        if failure.call and failure.suspects and failure.nature not in _NOT_THE_PLAN
    ]
    wanted = {part for _, _, values in candidates for segments in values.values() for part in segments}
    if not wanted:
        return
    wanted.update(number for part in list(wanted) for number in _LONG_NUMBER.findall(part))
    last = max(call.named_seq for _, call, _ in candidates)
    first_seen, whole = _first_seen(history, wanted, last)

    def known(segment: str, before: int) -> bool:
        # "order 48213" is a source for ORD-48213.
        return any(first_seen.get(part, last) < before for part in (segment, *_LONG_NUMBER.findall(segment)))

    for failure, call, values in candidates:
        if call.named_seq in whole:
            failure.unsourced = [
                value for value, parts in values.items() if not all(known(p, call.named_seq) for p in parts)
            ]
            failure.planning = bool(failure.unsourced)


def _in_question(failure: Failure, call: CallContent) -> list[str]:
    """Not a public URL that turns the agent away."""
    return [
        value
        for value in failure.suspects
        if value in call.identifiers and not (failure.nature == "permission" and "://" in value)
    ]


def _segments(identifier: str) -> list[str]:
    """A path or URL may be put together from parts that were each given."""
    found = _SEGMENT.findall(_ESCAPE.sub(" ", identifier.lower()))
    return [segment for segment in found if segment not in _URL_WORDS]


def _first_seen(history: ErrorHistory, wanted: set[str], last: int) -> tuple[dict[str, int], range]:
    """Where each wanted word first appears, and the `seq`s up to which the log holds what the model saw."""
    first_seen: dict[str, int] = {}
    missing = set(wanted)
    first_message = last
    for event in history.events:
        if event.seq >= last or data_of(event).get("truncated") is True:
            last = min(last, event.seq)
            break
        if event.type == "message.added":
            first_message = min(first_message, event.seq)
        if missing and event.data and event.type != "error.classified":
            text = _ESCAPE.sub(" ", codec.dumps(event.data).decode().lower())
            found = missing.intersection(_SEGMENT.findall(text)) | missing.intersection(_PIECE.findall(text))
            first_seen.update(dict.fromkeys(found, event.seq))
            missing -= found
    return first_seen, range(first_message + 1, last + 1)
