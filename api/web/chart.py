"""The geometry of the charts of runs and of usage over time, in percent, so that they fit any width."""

from collections import defaultdict
from datetime import UTC, datetime, time
from typing import Any, NamedTuple

from firstcause.api.local.store import LocalStore
from firstcause.eventstore.clock import DAY, HOUR, to_micros, to_time
from firstcause.projections.causes.views import CauseBucket
from firstcause.projections.indexes.counts import EARLIEST, LATEST
from firstcause.projections.usage.views import Spent, UsageRow

BUCKETS = 48
_FEWEST_SLOTS = 24
_LOWEST_BAR = 2.5


class Bar(NamedTuple):
    bucket: CauseBucket
    x: float
    height: float
    caused_height: float


class Chart(NamedTuple):
    bars: list[Bar]
    slot: float
    start: datetime
    end: datetime
    peak: int
    runs: int
    with_first_cause: int


def chart_of(store: LocalStore, filters: dict[str, Any]) -> Chart | None:
    counted = {name: filters[name] for name in ("agent", "since", "until") if name in filters}
    if "since" in counted and "until" not in counted:
        counted["until"] = datetime.now(UTC)
    buckets = store.cause_chart(buckets=BUCKETS, **counted)
    if not (peak := max((bucket.runs for bucket in buckets), default=0)):
        return None
    # A young store has a bucket or two, which would be drawn as one wide block.
    span = buckets[0].end - buckets[0].start
    empty = max(_FEWEST_SLOTS - len(buckets), 0) if buckets[0].start.year > 1970 else 0
    slot = 100 / (len(buckets) + empty)

    return Chart(
        bars=[
            Bar(bucket, slot * place, _height(bucket.runs, peak), _height(bucket.with_first_cause, peak))
            for place, bucket in enumerate(buckets, empty)
            if bucket.runs
        ],
        slot=slot,
        start=buckets[0].start - span * empty,
        end=buckets[-1].end,
        peak=peak,
        runs=sum(bucket.runs for bucket in buckets),
        with_first_cause=sum(bucket.with_first_cause for bucket in buckets),
    )


class UsageBar(NamedTuple):
    start: datetime
    end: datetime
    spent: Spent
    x: float
    height: float


class UsageChart(NamedTuple):
    bars: list[UsageBar]
    slot: float
    start: datetime
    end: datetime
    peak: float
    in_dollars: bool
    """It is in tokens if no cost is known, since bars of no height would say that nothing was spent."""


def usage_chart(store: LocalStore, filters: dict[str, Any]) -> UsageChart | None:
    """From the first request to the last: by the hour for a day or two, and else by whole days."""
    if not (rows := store.usage(["day"], **filters)):
        return None
    days = (_start_of(rows[-1]) - _start_of(rows[0])) // DAY + 1
    width = DAY * -(-days // BUCKETS)
    if days * DAY <= BUCKETS * HOUR:
        width, rows = HOUR, store.usage(["hour"], **filters) or rows
    slots = max((_start_of(rows[-1]) - _start_of(rows[0])) // width + 1, _FEWEST_SLOTS)
    first = _start_of(rows[-1]) - (slots - 1) * width if slots == _FEWEST_SLOTS else _start_of(rows[0])
    places: defaultdict[int, list[UsageRow]] = defaultdict(list)
    for row in rows:
        places[(_start_of(row) - first) // width].append(row)
    sums = {place: _sum_of(some) for place, some in places.items()}
    in_dollars = any(spent.known_usd for spent in sums.values())
    sizes = {
        place: spent.known_usd if in_dollars else spent.input_tokens + spent.output_tokens
        for place, spent in sums.items()
    }
    peak = max(sizes.values())

    def edge(place: int) -> datetime:
        return to_time(min(max(first + place * width, EARLIEST), LATEST))

    bars = [
        UsageBar(edge(place), edge(place + 1), spent, 100 * place / slots, _height(sizes[place], peak))
        for place, spent in sums.items()
    ]
    return UsageChart(bars, 100 / slots, edge(0), edge(slots), peak, in_dollars)


def _start_of(row: UsageRow) -> int:
    start = datetime.combine(row.day, time(), UTC) if row.day else row.hour
    assert start, "the row is of a day or an hour"
    return to_micros(start)


def _sum_of(rows: list[UsageRow]) -> Spent:
    sums = {name: sum(getattr(row, name) for row in rows) for name in Spent.model_fields if name != "usd"}
    is_known = not sums["unpriced_requests"] and any(row.usd is not None for row in rows)
    return Spent(**sums, usd=sums["known_usd"] if is_known else None)


def _height(size: float, peak: float) -> float:
    return round(max(100 * size / peak, _LOWEST_BAR), 2) if size else 0
