"""Masks an error that was stored before the arguments which it quotes.

Such an *early error* has the fact `early`. Its content is hashed, and so it stays. But once the arguments
come, its body gets a masked copy of that content, which is what every reader is given (`bodies.text_of`).
So no read has to look for arguments. The copy follows from the log alone, like any projection.
"""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, NamedTuple

from sqlalchemy import Connection

from firstcause.eventstore import bodies, codec, log
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.records import EARLY, Record
from firstcause.projections.secrets.credentials import Span
from firstcause.projections.secrets.echoes import (
    MAY_ECHO,
    arguments_named_in,
    error_without,
    secrets_of,
    without_found,
)
from firstcause.projections.secrets.quotations import Quotations
from firstcause.projections.secrets.redaction import Finder

CLASSIFIED = "error.classified"
_TAKEN_FROM_THE_ERROR = ("safe_message", "code", "fields", "basis")


class LateSecrets(NamedTuple):
    """Those in the arguments that one event gives."""

    seq: int
    secrets: tuple[str, ...]


def late_secrets_in(record: Record, data: Any) -> LateSecrets | None:
    named = arguments_named_in(record.type, record.tool_call_id, data)
    secrets = dict.fromkeys(each for _, arguments in named for each in secrets_of(arguments))
    return LateSecrets(record.seq, tuple(secrets)) if secrets else None


def mask_stored(connection: Connection, run: RunKey, first_seq: int, late: Iterable[LateSecrets]) -> None:
    """In the transaction that stores the arguments. `first_seq` is that of the run's first early error."""
    found = log.read_with_facts(connection, run, [*MAY_ECHO, CLASSIFIED], after=first_seq - 1)
    errors = EarlyErrors()
    for record in (each for each in found if EARLY in each.facts):
        with suppress(ValueError):  # a damaged body must not keep arguments out of the log
            errors.add(record, record.content)
    for each in late:
        errors.mask(each)
    log.replace_contents(connection, run, errors.changed_bodies())


class ErrorBody:
    """The body of an error or of its classification, as it loses one secret after another."""

    def __init__(self, record: Record, body: bytes) -> None:
        self.record, self.body = record, body
        text = bodies.text_of(body)
        self._data = {} if text is None else codec.loads(text)
        self._texts: list[str] | None = None

    @property
    def is_changed(self) -> bool:
        return self.body != self.record.content

    def texts(self) -> list[str]:
        """All in which `mask` looks for secrets."""
        if self._texts is None:
            texts = self._texts = []

            def note(text: str) -> list[Span]:
                texts.append(text)
                return []

            self._without(note)
        return self._texts

    def mask(self, secrets: Collection[str]) -> None:
        self.mask_found(Quotations(secrets, remnants=True))

    def mask_found(self, find: Finder, spared: Collection[str] = ()) -> None:
        if (data := self._without(find, spared)) != self._data:
            self._data, self._texts = data, None
            self.body = bodies.with_masked_copy(self.body, codec.dumps(data))

    def _without(self, find: Finder, spared: Collection[str] = ()) -> dict[str, Any]:
        kind, data = self.record.type, self._data
        if kind != CLASSIFIED:
            return error_without(kind, data, find, spared)
        return data | {
            name: without_found(data[name], find)
            for name in _TAKEN_FROM_THE_ERROR
            if name in data and name not in spared
        }


class EarlyErrors:
    """Masks event by event, so that it makes no difference how the arguments were split among appends.

    Each error meets each later call, and hardly any quotes one. So a quick look comes before the masking.
    """

    def __init__(self) -> None:
        self.errors: list[ErrorBody] = []
        self._looker_for = lru_cache(8)(_looker_for)  # a run gives the same few secrets again and again

    def add(self, record: Record, body: bytes) -> None:
        self.errors.append(ErrorBody(record, body))

    def mask(self, late: LateSecrets) -> None:
        quotes_one = self._looker_for(late.secrets)
        for error in self.errors:
            if error.record.seq < late.seq and any(map(quotes_one, error.texts())):
                error.mask(late.secrets)

    def changed_bodies(self) -> dict[int, bytes]:
        return {each.record.seq: each.body for each in self.errors if each.is_changed}


def _looker_for(secrets: tuple[str, ...]) -> Callable[[str], bool]:
    """Says whether a text quotes one of them."""
    find = Quotations(secrets, remnants=True)
    return cache(lambda text: any(find(text)))
