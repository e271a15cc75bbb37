"""The digests in PostgreSQL's text search.

A GIN index never drops a key, not even in a vacuum. So it is given no digests, only serial numbers that stand
for them. `search_aliases` says which, and loses a digest's row with the last event that has it.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from sqlalchemy import ARRAY, BigInteger, ColumnElement, any_, cast, func, literal, select, text
from sqlalchemy.types import NullType

from firstcause.eventstore.audit import unindexed
from firstcause.eventstore.log import RunKey
from firstcause.projections.indexes.search import storage
from firstcause.projections.indexes.search.storage import (
    Matches,
    Span,
    Storage,
    in_order,
    rows_of,
    to_matches,
)
from firstcause.projections.indexes.search.terms import Entry, packed, unpacked
from firstcause.projections.tables import search_aliases, search_terms

# A tsvector holds less than a megabyte. It is given no positions, so their limits do not apply.
_TERMS_IN_A_PART = 50_000
_IN_PARTS = "0"
"""Marks each row of an event that has too many terms for one. It is no alias."""
_COMMON = 10
_stored, _aliases = search_terms.c, search_aliases.c
_COUNTED = "unnest(CAST(:digests AS bigint[]), CAST(:uses AS bigint[])) AS counted (digest, uses)"
# Shuffled, or the aliases on either side of a forgotten one would tell its digest.
_ADD_USES = text(
    f"INSERT INTO {search_aliases.fullname} AS known (tenant, digest, uses) "
    f"SELECT :tenant, digest, uses FROM {_COUNTED} ORDER BY random() "
    "ON CONFLICT (tenant, digest) DO UPDATE SET uses = known.uses + excluded.uses "
    "RETURNING digest, alias, uses"
)
_ADD_ROWS = text(
    f"INSERT INTO {search_terms.fullname} (tenant, run_id, event_key, part, terms) "
    "SELECT :tenant, run_id, event_key, part, CAST(terms AS tsvector) FROM unnest("
    "CAST(:run_ids AS text[]), CAST(:keys AS bigint[]), CAST(:parts AS integer[]), "
    "string_to_array(:terms, ',')) AS given (run_id, event_key, part, terms)"
)


class InPostgres(Storage):
    def add(self, entries: Sequence[Entry]) -> None:
        digests = [unpacked(each.digests) for each in entries]
        counted = self._add_uses(Counter(itertools.chain.from_iterable(digests)))
        alias_of = {digest: f"{alias:x}" for digest, alias, _ in counted}
        rows = [
            (entry.run_id, entry.event_key, *part)
            for entry, its_digests in zip(entries, digests, strict=True)
            for part in enumerate(_parts([alias_of[each] for each in its_digests]))
        ]
        run_ids, keys, parts, terms = map(list, zip(*rows, strict=True))
        columns = {"run_ids": run_ids, "keys": keys, "parts": parts, "terms": ",".join(terms)}
        self._connection.execute(_ADD_ROWS, {"tenant": self._tenant, **columns})

    def of_runs(self, runs: Sequence[RunKey]) -> list[Entry]:
        found = select(_stored.event_key, _stored.run_id, _stored.terms)
        found = found.where(rows_of(runs), _stored.tenant == self._tenant)
        aliases: dict[tuple[int, str], list[int]] = {}
        for key, run_id, lexemes in self._connection.execute(found):
            aliases.setdefault((key, run_id), []).extend(_aliases_in(lexemes))
        named = select(_aliases.alias, _aliases.digest).where(
            _among(_aliases.alias, set().union(*aliases.values())), unindexed(_aliases.tenant) == self._tenant
        )
        digest_of = dict(self._connection.execute(named).all()) if aliases else {}
        return sorted(
            Entry(*event, packed({digest_of.get(each, 0) for each in of_event}))
            for event, of_event in aliases.items()
        )

    def matching(self, digests: bytes, span: Span, *, backwards: bool) -> Matches:
        """GIN gives its rows in no order, so all are read and sorted. A common term is quicker without it."""
        from sqlalchemy.dialects.postgresql import TSQUERY

        rarest_first = select(func.to_hex(_aliases.alias), _aliases.uses).order_by(_aliases.uses)
        rarest_first = rarest_first.where(
            _aliases.tenant == self._tenant, _among(_aliases.digest, unpacked(digests))
        )
        known = self._connection.execute(rarest_first).all()
        if len(known) < len(unpacked(digests)):
            return Matches([], has_more=False)
        words, at_once = [word for word, _ in known], storage.KEYS_AT_ONCE
        wanted = cast(literal(f"{' & '.join(words)} | {_IN_PARTS} & {words[0]}"), TSQUERY)
        is_match = _stored.terms.bool_op("@@")(wanted) & (_stored.tenant == self._tenant)
        key, places = _stored.event_key, select(_stored.event_key, _stored.run_id)
        if span.run_id is not None:
            found = places.where(is_match, *span.holds(key)).order_by(in_order(key, backwards))
        else:
            if known[0].uses > at_once:
                nearest = places.add_columns(is_match.label("is_match")).where(*span.holds(key))
                tried = nearest.order_by(in_order(key, backwards)).limit(at_once).subquery()
                among = select(tried.c.event_key, tried.c.run_id).where(tried.c.is_match)
                rows = self._connection.execute(among.order_by(in_order(tried.c.event_key, backwards))).all()
                if len(rows) >= _COMMON:
                    return to_matches(rows, has_more=True)
            # With no statistics of terms, the planner expects so many rows that it would compile the query.
            self._connection.exec_driver_sql("SET LOCAL jit = off; SET LOCAL enable_seqscan = off")
            found = places.where(is_match, *span.holds(unindexed(key)))
            found = found.order_by(in_order(unindexed(key), backwards))
        rows = self._connection.execute(found.limit(at_once)).all()
        return to_matches(rows, has_more=len(rows) == at_once)

    def remove(self, runs: Sequence[RunKey], entries: Sequence[Entry]) -> None:
        uses = Counter(each for entry in entries for each in unpacked(entry.digests))
        counted = self._add_uses({digest: -count for digest, count in uses.items()})
        # By alias: with no statistics of digests, the planner would read the whole table for many of them.
        unused = [alias for _, alias, left in counted if left <= 0]
        self._connection.execute(search_aliases.delete().where(_among(_aliases.alias, unused)))
        super().remove(runs, entries)

    def clear(self) -> None:
        super().clear()
        self._connection.execute(search_aliases.delete().where(_aliases.tenant == self._tenant))

    def is_whole(self) -> bool:
        terms = func.length(func.ts_delete(_stored.terms, cast(_IN_PARTS, _stored.tenant.type)))
        stored = self._connection.scalar(select(func.sum(terms)).where(_stored.tenant == self._tenant))
        counted = select(func.sum(_aliases.uses)).where(_aliases.tenant == self._tenant)
        return (stored or 0) == (self._connection.scalar(counted) or 0)

    def _add_uses(self, uses: dict[int, int]) -> Sequence[Any]:
        """Gives each digest with its alias and its uses in all."""
        counted = {"tenant": self._tenant, "digests": _array(uses), "uses": _array(uses.values())}
        return self._connection.execute(_ADD_USES, counted).all()


def _among(column: ColumnElement[Any], numbers: Collection[int]) -> ColumnElement[bool]:
    """One parameter, however many there are. It has no type, since text would be cast anew for each row."""
    return column == any_(cast(literal(_array(numbers), NullType()), ARRAY(BigInteger)))


def _array(numbers: Iterable[int]) -> str:
    """The driver takes many times as long over a list."""
    return f"{{{','.join(map(str, numbers))}}}"


def _parts(aliases: list[str]) -> Iterator[str]:
    starts = range(0, len(aliases), _TERMS_IN_A_PART)
    mark = f" {_IN_PARTS}" if len(starts) > 1 else ""
    for start in starts:
        yield " ".join(aliases[start : start + _TERMS_IN_A_PART]) + mark


def _aliases_in(lexemes: str) -> list[int]:
    try:
        return [int(each, 16) for each in lexemes.replace("'", "").split() if each != _IN_PARTS]
    except ValueError:  # not written here, as `verify` will say
        return []
