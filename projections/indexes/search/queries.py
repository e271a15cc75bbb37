"""Goes from the events that the index names to those that hold the text."""

import heapq
import itertools
import time
from collections.abc import Iterable, Iterator

from sqlalchemy import ColumnElement, Connection, select

from firstcause.eventstore import log
from firstcause.eventstore.audit import find_run, unindexed
from firstcause.eventstore.clock import to_time
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.queries import bad_cursor, from_cursor, to_cursor
from firstcause.eventstore.records import MAX_SEQ, Record, event_key
from firstcause.eventstore.tables import events, runs
from firstcause.projections import run_index
from firstcause.projections.indexes.search.entries import ids_of, storage
from firstcause.projections.indexes.search.storage import Candidate, Span
from firstcause.projections.indexes.search.terms import Entry, digests_of, has_all, term_of_id
from firstcause.projections.indexes.search.text import snippet_of, text_of
from firstcause.projections.indexes.search.words import Phrase, Words
from firstcause.projections.run.views import RunQuery
from firstcause.projections.search import Hit, SearchPage, SearchQuery

PAGE_S = 2.0
_EVERYWHERE = Span(range(2**63 - 1))
_FEW_RUNS = 50
_EVENTS_AT_ONCE = 200


class Search:
    """One query. `not_saved` is what its filters need of the other indexes."""

    def __init__(
        self, now: ColumnElement[int], tenant: str, query: SearchQuery, not_saved: run_index.NotSaved
    ) -> None:
        self._now, self._tenant, self._query, self._not_saved = now, tenant, query, not_saved
        self._wanted = (Phrase if query.phrase else Words)(query.text)
        self._digests = digests_of(tenant, [term_of_id(query.text)] if query.is_id else self._wanted.terms)
        self._is_filtered = query.filters != RunQuery(newest_first=query.newest_first)

    def page(
        self, connection: Connection, unsaved: Iterable[list[Entry]], after: str | None, limit: int
    ) -> SearchPage:
        """Takes a snapshot, and the entries that the index lacks in it."""
        hits: list[Hit] = []
        candidates = self._candidates(connection, unsaved, after) if self._digests else iter(())
        ends_at = None
        for some in _batches(candidates, min(limit + 1, _EVENTS_AT_ONCE)):
            # Counted from here, so that each page gets somewhere however long its start took.
            ends_at = ends_at or time.monotonic() + PAGE_S
            records = self._records(connection, some)
            for candidate in some:
                if (record := records.get(candidate.event_key)) and (hit := self._hit(record)):
                    if len(hits) == limit:
                        return SearchPage(items=hits, next=to_cursor(hits[-1].run_id, hits[-1].seq))
                    hits.append(hit)
                if time.monotonic() > ends_at:
                    return SearchPage(
                        items=hits, next=to_cursor(candidate.run_id, candidate.event_key & MAX_SEQ)
                    )
        return SearchPage(items=hits)

    def _candidates(
        self, connection: Connection, unsaved: Iterable[list[Entry]], after: str | None
    ) -> Iterator[Candidate]:
        backwards = self._query.newest_first
        spans = self._spans(connection)
        if after is not None:
            run_id, seq = from_cursor(after)
            if (run := find_run(connection, self._tenant, run_id)) is None:
                raise bad_cursor()
            spans = [_past(span, event_key(run.run_no, seq), backwards) for span in spans]
        saved = (candidate for span in spans for candidate in self._saved(connection, span))
        others = [
            Candidate(entry.event_key, entry.run_id)
            for entry in itertools.chain.from_iterable(unsaved)
            if has_all(entry, self._digests) and any(entry.event_key in span.keys for span in spans)
        ]
        return iter(heapq.merge(saved, sorted(others, reverse=backwards), reverse=backwards))

    def _spans(self, connection: Connection) -> list[Span]:
        """If the filters leave few runs, a common word is looked for in those alone."""
        query = self._query
        if query.run_id is not None:
            run = find_run(connection, self._tenant, query.run_id)
            return [Span.of_run(run)] if run else []
        if self._is_filtered:
            rows = run_index.read_page(
                connection, self._now, self._tenant, query.filters, None, _FEW_RUNS + 1, self._not_saved
            )
            if len(rows) <= _FEW_RUNS:
                chosen = sorted((RunKey(row.run_no, row.run_id) for row in rows), reverse=query.newest_first)
                return list(map(Span.of_run, chosen))
        return [_EVERYWHERE]

    def _saved(self, connection: Connection, span: Span) -> Iterator[Candidate]:
        stored, backwards = storage(connection, self._tenant), self._query.newest_first
        while span.keys:
            candidates, has_more = stored.matching(self._digests, span, backwards=backwards)
            yield from candidates
            if not has_more:
                return
            span = _past(span, candidates[-1].event_key, backwards)

    def _records(self, connection: Connection, candidates: list[Candidate]) -> dict[int, Record]:
        """By their keys, those that are of runs which the filters choose."""
        run_ids = {candidate.run_id for candidate in candidates}
        if self._is_filtered:
            chosen = run_index.conditions(self._now, self._tenant, self._query.filters, self._not_saved, None)
            run_ids = set(
                connection.scalars(select(runs.c.run_id).where(runs.c.run_id.in_(run_ids), *chosen))
            )
        keys = [candidate.event_key for candidate in candidates if candidate.run_id in run_ids]
        found = log.RECORDS.add_columns(events.c.event_key).where(
            events.c.run_id.in_(run_ids),
            events.c.event_key.in_(keys),
            unindexed(events.c.tenant) == self._tenant,
        )
        return {row[-1]: log.to_record(row[:-1]) for row in connection.execute(found)} if keys else {}

    def _hit(self, record: Record) -> Hit | None:
        text = text_of(record)
        if self._query.is_id:
            found = (0, 0) if self._query.text in ids_of(record) else None
        else:
            found = self._wanted.find(text)
        if found is None:
            return None
        snippet, match = snippet_of(text, *found)
        return Hit(
            run_id=record.run_id,
            seq=record.seq,
            type=record.type,
            step=record.step,
            tool_call_id=record.tool_call_id,
            tool=record.tool,
            at=to_time(record.happened_at),
            snippet=snippet,
            match=match,
        )


def _past(span: Span, key: int, backwards: bool) -> Span:
    start, stop = span.keys.start, span.keys.stop
    return span._replace(keys=range(start, min(stop, key)) if backwards else range(max(start, key + 1), stop))


def _batches(items: Iterator[Candidate], size: int) -> Iterator[list[Candidate]]:
    while batch := list(itertools.islice(items, size)):
        yield batch
        size = min(2 * size, _EVENTS_AT_ONCE)
