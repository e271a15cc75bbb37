"""Keeps the indexes of columns that repeat small: each holds only a value's first event in a block of a run.

A run names the same type, tool or model again and again, and an entry for each event would cost every append
a page in each index. A query finds the blocks by the index, and the events within the blocks.
"""

import operator

from sqlalchemy import ColumnElement, literal_column

from firstcause.eventstore.records import Record
from firstcause.eventstore.tables import events

BLOCK = 64
COLUMNS = ("type", "step", "tool", "provider", "model")
"""Bit n of an event's `firsts` puts it in the index of column n. A bit too many does no harm."""

_BITS = [1 << place for place in range(len(COLUMNS))]
_values_of = operator.attrgetter(*COLUMNS)


class Firsts:
    """Sees one run's events in order. It may begin at any of them."""

    __slots__ = ("_block", "_seen")

    def __init__(self) -> None:
        self._block = 0
        self._seen = _nothing_seen()

    def of(self, record: Record) -> int:
        # A query that passes over a fork's copies must still find the fork's own events.
        if record.seq // BLOCK != self._block or record.type == "run.forked":
            self._block, self._seen = record.seq // BLOCK, _nothing_seen()
        firsts = 0
        for bit, value, seen in zip(_BITS, _values_of(record), self._seen, strict=True):
            if value not in seen:
                seen.add(value)
                firsts |= bit
        return firsts


def _nothing_seen() -> list[set[object]]:
    """The values of each column. No index holds a null."""
    return [{None} for _ in COLUMNS]


def first_with(column: str, value: object) -> ColumnElement[bool]:
    """At least one event of each block that has this value. Spelt as in the index, or none would match."""
    bit = events.c.firsts.op("&")(literal_column(str(_BITS[COLUMNS.index(column)])))
    return (events.c[column] == value) & (bit != literal_column("0"))
