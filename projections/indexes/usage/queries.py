"""Reads usage across runs from the sums, so the cost does not grow with the number of requests."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, func, select

from firstcause.eventstore import codec
from firstcause.eventstore.audit import unindexed
from firstcause.eventstore.clock import DAY, HOUR, to_time
from firstcause.eventstore.database import Database
from firstcause.projections.indexes import consumer, counts
from firstcause.projections.indexes.usage import INDEX
from firstcause.projections.indexes.usage.entries import CHARGES, SPANS, Posting, changes_for
from firstcause.projections.indexes.usage.labels import Family, Label, all_runs, key_digest
from firstcause.projections.policy import Price
from firstcause.projections.run_index import label_digest
from firstcause.projections.tables import charges, usage_counts
from firstcause.projections.usage.charges import Charge
from firstcause.projections.usage.totals import SUMS, Kind, Lot, Pricer, lot_of, sizes_of, spent_fields
from firstcause.projections.usage.views import UsageQuery, UsageRow

_NAMES = ("agent", "provider", "model")
_MODELS_A_STATEMENT = 500


class Group(NamedTuple):
    """What one row of the answer adds up. A field that `by` does not name is None."""

    start: int | None
    agent: str | None
    provider: str | None
    model: str | None
    label: Label | None


Totals = defaultdict[Group, Counter[str]]


def usage(database: Database, tenant: str, query: UsageQuery, prices: Sequence[Price]) -> list[UsageRow]:
    """In order of time, and then the dearest first."""
    pricer, label_key = Pricer(prices), query.label_key()
    with consumer.caught_up(database, tenant, INDEX) as (connection, unsaved):
        pending = changes_for(connection, tenant, [entry for batch in unsaved for entry in batch]).postings
        totals = _Sums(connection, tenant, query, label_key, pricer).totals(pending)
        if label_key and not query.labels:
            everything = _Sums(connection, tenant, query, None, pricer).totals(pending)
            totals = _with_the_unlabelled(totals, everything)

    def place(group: Group) -> tuple[Any, ...]:
        total = totals[group]
        return group.start or 0, -total["cost"], -total["input"] - total["output"], repr(group)

    return [
        _row(query, group, totals[group]) for group in sorted(totals, key=place) if totals[group]["requests"]
    ]


def _with_the_unlabelled(labelled: Totals, everything: Totals) -> Totals:
    for group, total in labelled.items():
        rest = everything[group._replace(label=None)]
        if group.label and group.label.text is None:  # a surplus
            rest.update(total)
        else:
            rest.subtract(total)
            everything[group] = total
    return everything


def _row(query: UsageQuery, group: Group, total: Counter[str]) -> UsageRow:
    keys: dict[str, Any] = group._asdict() | {"label": group.label and group.label.text}
    if group.start is not None:
        keys |= {"day": to_time(group.start).date(), "hour": to_time(group.start)}
    return UsageRow(**{name: keys[name] for name in query.fields}, **spent_fields(total))


class _Sums:
    """The priced totals of the runs that have a label of one key or, with no key, of all runs."""

    def __init__(
        self, connection: Connection, tenant: str, query: UsageQuery, label_key: str | None, pricer: Pricer
    ) -> None:
        self._connection = connection
        self._tenant = tenant
        self._pricer = pricer
        self._by = query.fields
        self._window = counts.window(query.since, query.until)
        self._width = HOUR if "hour" in query.by else DAY if "day" in query.by else None
        self._names = {name: value for name in _NAMES if (value := getattr(query, name))}
        self._is_labelled = label_key is not None
        self._key = key_digest(tenant, label_key)
        self._label = next((label_digest(tenant, *label) for label in query.labels.items()), None)
        self._totals: Totals = defaultdict(Counter)

    def totals(self, pending: Iterable[Posting]) -> Totals:
        spans = [span for span in SPANS if span <= (self._width or span)]
        for span, part in counts.cover(self._window, spans):
            if span is None:
                self._add_charges(part)
            else:
                self._add_spans(span, part)
        self._add_postings(posting for posting in pending if posting.charge.at in self._window)
        return self._totals

    def _add_spans(self, span: int, part: range) -> None:
        """A model whose price changes within a sum is read again in finer sums, and at last by request."""
        uneven = self._add_even(span, part, self._width, None)
        for finer in (each for each in SPANS[1:-1] if each <= span):
            if uneven:
                uneven = self._add_even(finer, part, finer, uneven)
        if uneven:
            self._add_charges(part, uneven)

    def _add_even(self, span: int, part: range, width: int | None, models: set[str] | None) -> set[str]:
        """Returns the models that it had to leave out."""
        lots = list(self._lots(span, part, width, models))
        uneven = {lot.kind.model for lot, _ in lots if not self._pricer.is_even(lot)}
        for lot, label in lots:
            if lot.kind.model not in uneven:
                self._add(lot, label)
        return uneven

    def _lots(
        self, span: int, part: range, width: int | None, models: set[str] | None
    ) -> Iterator[tuple[Lot, Label]]:
        row = usage_counts.c
        keys = [*(row[name] for name in Kind._fields), row.label, row.label_text]
        summed = select(
            *keys, func.min(row.start), func.max(row.start), *(func.sum(row[name]) for name in SUMS)
        )
        # A label's digest tells its tenant and key, so that one value among millions has an index to itself.
        whose = (
            [row.label == self._label]
            if self._label
            else [row.tenant == self._tenant, row.label_key == self._key]
        )
        summed = summed.where(*whose, row.span == span, row.start.between(part.start, part.stop - 1))
        summed = summed.where(*self._named(row, models))
        summed = summed.group_by(*keys, *([counts.start_of(row.start, width)] if width else []))
        for agent, provider, model, size, label, text, first, last, *sums in self._connection.execute(summed):
            if models is None or model in models:
                kind = Kind(agent, provider, model, size)
                times = range(max(first, counts.EARLIEST), last + span)
                lot = Lot(kind, times, sizes_of(kind), dict(zip(SUMS, map(int, sums), strict=True)))
                yield lot, Label(self._key.hex(), label.hex(), codec.loads(text))

    def _add_charges(self, part: range, models: set[str] | None = None) -> None:
        row = charges.c
        within = CHARGES.where(row.tenant == self._tenant, row.at.between(part.start, part.stop - 1))
        rows = self._connection.execute(within.where(*self._named(row, models)))
        found = [Charge._make(each) for each in rows if models is None or each.model in models]
        run_ids = {charge.run_id for charge in found} if self._is_labelled else set()
        family, everything = Family(self._connection, self._tenant, run_ids), all_runs(self._tenant)
        self._add_postings(Posting(charge, everything | family.counted(charge.run_id)) for charge in found)

    def _named(self, row: Any, models: Collection[str] | None) -> Iterator[Any]:
        yield from (unindexed(row[name]) == value for name, value in self._names.items())
        if models and len(models) <= _MODELS_A_STATEMENT:
            yield unindexed(row.model).in_(sorted(models))

    def _add_postings(self, postings: Iterable[Posting]) -> None:
        for charge, labels, sign in postings:
            if all(getattr(charge, name) == value for name, value in self._names.items()):
                for label in filter(self._is_wanted, labels):
                    self._add(lot_of(charge), label, sign)

    def _is_wanted(self, label: Label) -> bool:
        return label.digest == self._label.hex() if self._label else label.key == self._key.hex()

    def _add(self, lot: Lot, label: Label, sign: int = 1) -> None:
        start = None if self._width is None else lot.times.start // self._width * self._width
        agent, provider, model = (
            getattr(lot.kind, name) or None if name in self._by else None for name in _NAMES
        )
        total = self._totals[Group(start, agent, provider, model, label if self._is_labelled else None)]
        (total.update if sign > 0 else total.subtract)(self._pricer.priced(lot))
