"""Lines up two sequences in O(n log n) time and O(n) memory, however much they differ or repeat."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

_DRIFT = 16
"""The n-th occurrence of an item is matched only with those from the (n - 16)-th to the (n + 16)-th."""


class _Match(NamedTuple):
    left: int
    right: int
    before: "_Match | None"


def matches(left: Sequence[Hashable], right: Sequence[Hashable]) -> list[tuple[int, int]]:
    """The places of a common subsequence. It is a longest one, unless repeats drift further than `_DRIFT`."""
    shorter = min(len(left), len(right))
    start = next((place for place in range(shorter) if left[place] != right[place]), shorter)
    rest = [(start + one, start + other) for one, other in _hunt_szymanski(left[start:], right[start:])]
    return [(place, place) for place in range(start)] + rest


def _hunt_szymanski(left: Sequence[Hashable], right: Sequence[Hashable]) -> list[tuple[int, int]]:
    places: dict[Hashable, list[int]] = defaultdict(list)
    for place, item in enumerate(right):
        places[item].append(place)
    seen: Counter[Hashable] = Counter()
    # For each length, the subsequence of that length which ends earliest on the right.
    ends: list[int] = []
    best: list[_Match] = []
    for place, item in enumerate(left):
        nth = seen[item]
        seen[item] += 1
        for other in reversed(places[item][max(nth - _DRIFT, 0) : nth + _DRIFT + 1]):
            length = bisect_left(ends, other)
            if length == len(ends) or other < ends[length]:
                ends[length : length + 1] = [other]
                best[length : length + 1] = [_Match(place, other, best[length - 1] if length else None)]
    found, match = [], best[-1] if best else None
    while match:
        found.append((match.left, match.right))
        match = match.before
    return found[::-1]


def stretches(
    matched: Sequence[tuple[int, int]], lengths: tuple[int, int]
) -> Iterator[tuple[range, range, tuple[int, int] | None]]:
    """Each match, after the unmatched places of both sides that come before it. The last has no match."""
    left = right = 0
    for match in matched:
        yield range(left, match[0]), range(right, match[1]), match
        left, right = match[0] + 1, match[1] + 1
    yield range(left, lengths[0]), range(right, lengths[1]), None
