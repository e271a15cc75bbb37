"""Masks the errors that release 0.1.0 stored, which it never compared with any arguments.

Such an *old error* gets a masked copy, as an early one does, when its store is migrated or its run is
restored or rebuilt. The copy lacks the secrets of all the run's arguments, and of the calls that run it as a
child. Where those calls are missing, it lacks the words that may be secrets. No read has to look for them.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain, islice
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, select

from firstcause.eventstore import bodies, log
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.records import COPIED, EARLY, MAX_SEQ, Record, as_written, content_of, event_key
from firstcause.eventstore.tables import events
from firstcause.projections.secrets.ancestors import handed_down
from firstcause.projections.secrets.credentials import REDACTED, Span
from firstcause.projections.secrets.early_errors import (
    CLASSIFIED,
    ErrorBody,
    LateSecrets,
    late_secrets_in,
)
from firstcause.projections.secrets.echoes import CODES, MAY_ECHO, possible_secrets
from firstcause.projections.secrets.quotations import Quotations
from firstcause.projections.secrets.redaction import Finder

# The version of the built-in rules with which 0.1.0 classified. Nothing else in an error tells its release.
_OLD_RULES = "2"
_NOTE = "x.span"
_RUNS_WITH_ERRORS = (
    select(events.c.run_no, events.c.run_id)
    .where(events.c.type.in_([*MAY_ECHO]), events.c.event_key > bindparam("after"))
    .order_by(events.c.event_key)
    .limit(bindparam("errors"))
)
_ERRORS_AT_ONCE = 1000
_EVENTS_AT_ONCE = 256


def mask_all_stored(connection: Connection) -> None:
    """In the migration's transaction. A damaged run holds up no other, and `verify` names it."""
    for run in _runs_with_errors(connection):
        errors = OldErrors()
        with suppress(ValueError):
            for record in log.read_run(connection, run):
                with suppress(Refused):
                    errors.add(record)
            log.replace_contents(connection, run, errors.masked(connection, run).changed)


def _runs_with_errors(connection: Connection) -> Iterator[RunKey]:
    after = 0
    while page := connection.execute(_RUNS_WITH_ERRORS, {"after": after, "errors": _ERRORS_AT_ONCE}).all():
        yield from dict.fromkeys(map(RunKey._make, page))
        after = event_key(page[-1].run_no, MAX_SEQ)


class Masked(NamedTuple):
    changed: dict[int, bytes]
    """By seq, the right body of each error that was given with another."""
    only_behind: set[int]
    """Those of them that were right until arguments came, or a parent came or went, which masks nothing."""


class OldErrors:
    """Give it each of a run's events in order."""

    def __init__(self) -> None:
        self.records: dict[int, Record] = {}
        """The old errors and their classifications, by seq."""
        self._start: Record | None = None
        self._is_observed = False
        self._unclassified: Record | None = None

    def add(self, record: Record) -> None:
        if record.seq == 1:
            self._start = record
            self._is_observed = record.facts.get("mode") == "observed"
        # A fork copies the errors as they are shown, and only later releases know of early ones.
        if COPIED in record.facts or EARLY in record.facts:
            return
        if record.type == _NOTE:
            # Since 0.1.0, each note of an error in an observed run is early.
            if self._is_observed and _field_of(record, "error"):
                self.records[record.seq] = record
        elif record.type in MAY_ECHO:
            self._unclassified = record
        elif (error := self._unclassified) and error.id == record.caused_by and _is_by_old_rules(record):
            self.records |= {error.seq: error, record.seq: record}

    def masked(self, connection: Connection, run: RunKey) -> Masked:
        """Reads the run again for its arguments, but only if it has an old error."""
        if not (self.records and self._start):
            return Masked({}, set())
        handed = handed_down(connection, self._start)
        errors = []
        for record in self.records.values():
            # A parent may be erased or restored at any time, and neither may bring back what was hidden.
            keeps_its_copy = self._start.facts.get("parent") and _only_hides(record.content)
            errors.append(_OldError(record, record.content if keeps_its_copy else as_written(record).content))
        only_behind = set()
        given = chain(_secrets_of_run(connection, run), [LateSecrets(MAX_SEQ, handed.secrets)])
        while some := list(islice(given, _EVENTS_AT_ONCE)):
            for error, (seq, secrets) in _quoting(errors, some):
                if error.record.seq < seq and not error.is_changed:
                    only_behind.add(error.record.seq)
                error.mask(secrets)
        for error in errors if handed.secrets or not handed.is_complete else ():
            if not error.is_changed:
                only_behind.add(error.record.seq)
            error.mask_remnants(handed.secrets)
            if not handed.is_complete:
                error.mask_possible_secrets()
        return Masked({each.record.seq: each.body for each in errors if each.is_changed}, only_behind)


class _OldError:
    """Each masking starts afresh: a part that two secrets share would leave too little of the second."""

    def __init__(self, record: Record, body: bytes) -> None:
        self.record, self._unmasked = record, body
        self._masked = ErrorBody(record, body)
        self._secrets: list[str] = []
        self._hidden = {text: bytearray(len(text)) for text in self._masked.texts()}
        """For each character of each text, whether it is masked."""

    @property
    def body(self) -> bytes:
        return self._masked.body

    @property
    def is_changed(self) -> bool:
        return self._masked.is_changed

    def shows_any(self, find: Finder) -> bool:
        return any(
            0 in hidden[start:end] for text, hidden in self._hidden.items() for start, end in find(text)
        )

    def mask(self, secrets: Iterable[str]) -> None:
        self._secrets += secrets
        self._masked, find = ErrorBody(self.record, self._unmasked), Quotations(self._secrets)
        self._masked.mask_found(find)
        for text, hidden in self._hidden.items():
            for start, end in find(text):
                hidden[start:end] = b"\1" * (end - start)

    def mask_remnants(self, secrets: tuple[str, ...]) -> None:
        """A copy that was kept may hide a part of a secret that its parent has brought since."""
        if secrets and bodies.has_masked_copy(self._unmasked):
            self._masked.mask(secrets)

    def mask_possible_secrets(self) -> None:
        """Call it last. The call's id stays, since a transcript pairs a result with its call by that."""
        call_id = self.record.tool_call_id

        def find(text: str) -> Iterator[Span]:
            return ((start, end) for start, end in possible_secrets(text) if text[start:end] != call_id)

        self._masked.mask_found(find, spared=(*CODES, "basis"))


def _quoting(errors: list[_OldError], given: list[LateSecrets]) -> Iterator[tuple[_OldError, LateSecrets]]:
    """In the order of `given`, which is halved, so that not every error has to meet every call."""
    quotations = Quotations([secret for each in given for secret in each.secrets])
    find = cache(lambda text: list(quotations(text)))
    errors = [error for error in errors if error.shows_any(find)]
    if len(given) == 1:
        yield from ((error, given[0]) for error in errors)
    elif errors:
        half = len(given) // 2
        yield from _quoting(errors, given[:half])
        yield from _quoting(errors, given[half:])


def _only_hides(body: bytes) -> bool:
    """Whether what is shown is what was written, with at most some stretches masked."""
    written = bodies.text_of(bodies.as_written(body)) or b""
    place = 0
    for piece in (bodies.text_of(body) or b"").split(REDACTED.encode()):
        if (found := written.find(piece, place)) < 0 or (found > 0 and place == 0):
            return False
        place = found + len(piece)
    return place == len(written)


def _is_by_old_rules(record: Record) -> bool:
    if record.type != CLASSIFIED:
        return False
    return str(_field_of(record, "policy_version")).partition("+")[0] == _OLD_RULES


def _field_of(record: Record, name: str) -> Any:
    data = content_of(as_written(record))[0]
    return data.get(name) if isinstance(data, dict) else None


def _secrets_of_run(connection: Connection, run: RunKey) -> Iterator[LateSecrets]:
    """A run gives the same few again and again, and only the first time counts."""
    given = set()
    for record in log.read_run(connection, run):
        found = None
        with suppress(Refused):  # a damaged body
            found = late_secrets_in(record, content_of(as_written(record))[0])
        if found and found.secrets not in given:
            given.add(found.secrets)
            yield found
