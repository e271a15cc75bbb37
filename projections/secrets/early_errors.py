"""Masks an error that was stored before the arguments which it quotes.

Such an *early error* has the fact `early`. Its content is hashed, and so it stays. But once the arguments
come, its body gets a masked copy of that content, which is what every reader is given (`bodies.text_of`).
So no read has to look for arguments. The copy follows from the log alone, like any projection.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from sqlalchemy import Connection

from firstcause.eventstore import bodies, codec, log
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.records import COPIED, EARLY, Record, as_written, content_of
from firstcause.projections.secrets.echoes import (
    MAY_ECHO,
    arguments_named_in,
    error_without_echoes,
    secrets_of,
    without_echoes,
)

_CLASSIFIED = "error.classified"
_TAKEN_FROM_THE_ERROR = ("safe_message", "code", "fields", "basis")


class LateSecrets(NamedTuple):
    """Those in the arguments that one event gives."""

    seq: int
    secrets: Collection[str]


def late_secrets_in(record: Record, data: Any) -> LateSecrets | None:
    named = arguments_named_in(record.type, record.tool_call_id, data)
    secrets = dict.fromkeys(each for _, arguments in named for each in secrets_of(arguments))
    return LateSecrets(record.seq, secrets) if secrets else None


def mask_stored(connection: Connection, run: RunKey, first_seq: int, late: Collection[LateSecrets]) -> None:
    """In the transaction that stores the arguments. `first_seq` is that of the run's first early error."""
    found = log.read_with_facts(connection, run, [*MAY_ECHO, _CLASSIFIED], after=first_seq - 1)
    changed = {}
    for record in (each for each in found if EARLY in each.facts):
        with suppress(ValueError):  # a damaged body must not keep arguments out of the log
            if (content := _masked(record, record.content, late)) != record.content:
                changed[record.seq] = content
    log.replace_contents(connection, run, changed)


class MaskedCopies:
    """Works out which masked copies a run's bodies should have. Give it each event in order."""

    def __init__(self) -> None:
        self._early: list[Record] = []
        self._due: dict[int, bytes] = {}
        self._needless: dict[int, bytes] = {}

    def add(self, record: Record) -> None:
        if EARLY in record.facts:
            self._early.append(record)
            self._due[record.seq] = bodies.as_written(record.content)
            return
        if bodies.has_masked_copy(record.content):
            record = as_written(record)
            self._needless[record.seq] = record.content
        # A fork copies the errors as they are shown, so its copies of the arguments have nothing to add.
        if not self._early or COPIED in record.facts:
            return
        if late := late_secrets_in(record, content_of(record)[0]):
            for error in self._early:
                self._due[error.seq] = _masked(error, self._due[error.seq], [late])

    def corrections(self) -> dict[int, bytes]:
        """By seq, the right body of each event that was given with another."""
        wrong = (each.seq for each in self._early if each.content != self._due[each.seq])
        return self._needless | {seq: self._due[seq] for seq in wrong}


def _masked(error: Record, body: bytes, late: Iterable[LateSecrets]) -> bytes:
    """Event by event, so that it makes no difference how the arguments were split among appends."""
    if (text := bodies.text_of(body)) is None:
        return body
    data = before = codec.loads(text)
    for seq, secrets in late:
        if seq > error.seq:
            data = _without(error.type, data, secrets)
    return body if data == before else bodies.with_masked_copy(body, codec.dumps(data))


def _without(kind: str, data: dict[str, Any], secrets: Collection[str]) -> dict[str, Any]:
    if kind != _CLASSIFIED:
        return error_without_echoes(kind, data, secrets)
    return data | {
        name: without_echoes(data[name], secrets) for name in _TAKEN_FROM_THE_ERROR if name in data
    }
