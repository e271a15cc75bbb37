"""Bounds the content that one page holds in memory. A small event is always read whole."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from sqlalchemy import ColumnElement, Connection, case, func, select

from firstcause.eventstore import log
from firstcause.eventstore.audit import unindexed
from firstcause.eventstore.bodies import text_of
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.records import Record
from firstcause.eventstore.tables import BODY_OF_EVENT, bodies, events

SMALL_BYTES = 16 * 2**10
LARGE_BYTES_A_PAGE = 16 * 2**20
_SIZE = func.length(bodies.c.content)


def _of_body(value: ColumnElement[Any]) -> ColumnElement[Any]:
    # A subquery and no join, so that each body is looked up by its key.
    return select(value).where(BODY_OF_EVENT).scalar_subquery()


class Allowance:
    """Large events use it up in the order in which they are read."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._room = LARGE_BYTES_A_PAGE
        self.left_out: set[tuple[str, int]] = set()
        """The run's id and the seq of each event that came without its content."""

    def read(
        self, runs: Sequence[RunKey], *chosen: ColumnElement[bool], newest: int | None = None
    ) -> list[Record]:
        """The chosen events of these runs, the newest first. With `newest`, only so many."""
        of_runs = events.c.run_id.in_([run.run_id for run in runs])
        small = _of_body(case((_SIZE <= SMALL_BYTES, bodies.c.content)))
        found = log.ENVELOPES.add_columns(small, events.c.event_key).where(of_runs, *chosen)
        rows = self._connection.execute(found.order_by(unindexed(events.c.event_key).desc()).limit(newest))
        by_key = {row[-1]: log.to_record(row[:-1]) for row in rows}
        large = self._large_bodies(of_runs, [key for key, record in by_key.items() if not record.content])
        for key, record in by_key.items():
            content = large.pop(key, record.content)
            if content is None or not self._admits(content):
                self.left_out.add((record.run_id, record.seq))
                content = b""
            record.content = content
        return list(by_key.values())

    def lacks(self, record: Record) -> bool:
        return (record.run_id, record.seq) in self.left_out

    def _large_bodies(self, of_runs: ColumnElement[bool], keys: list[int]) -> dict[int, bytes | None]:
        """None for each that is too large even as it is stored."""
        if not keys:
            return {}

        def read(value: ColumnElement[Any], wanted: list[int]) -> dict[int, Any]:
            found = select(events.c.event_key, _of_body(value)).where(of_runs, events.c.event_key.in_(wanted))
            return {row[0]: row[1] for row in self._connection.execute(found) if row[1] is not None}

        sizes, fitting, room = read(_SIZE, keys), [], self._room
        for key in sorted(sizes, reverse=True):
            if sizes[key] <= room:
                fitting.append(key)
                room -= sizes[key]
        return dict.fromkeys(sizes) | read(bodies.c.content, fitting)

    def _admits(self, content: bytes) -> bool:
        with suppress(ValueError):  # whoever shows a damaged body reports it
            if (size := len(text_of(content) or b"")) > SMALL_BYTES:
                if size > self._room:
                    return False
                self._room -= size
        return True
