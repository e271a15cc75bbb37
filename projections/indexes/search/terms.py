"""A term is stored as a digest of four bytes, which differs from tenant to tenant.

So no tenant's words slow another's search, and no database has a say in what a word is. Two terms may
share a digest, which costs only the reading of an event that turns out not to match.
"""

import functools
import struct
import zlib
from collections.abc import Collection, Iterable
from typing import NamedTuple

from firstcause.projections.indexes.search.words import chunks_of, terms_in

WIDTH = 4
_CHUNKS_KEPT = 50_000


class Entry(NamedTuple):
    event_key: int
    run_id: str
    digests: bytes
    """Sorted, one after the other."""


def term_of_id(whole_id: str) -> str:
    """No word begins so."""
    return f" {whole_id}"


def digests_of(tenant: str, terms: Iterable[str]) -> bytes:
    return packed(set(_numbers(tenant, terms)))


class Digester:
    """Works out each chunk of text once, since most recur. It holds text, so it is not kept for long."""

    def __init__(self, tenant: str) -> None:
        self._tenant = tenant
        self._of_chunk = functools.lru_cache(_CHUNKS_KEPT)(
            lambda chunk: _numbers(tenant, terms_in(chunk.decode()))
        )

    def of_event(self, text: str, ids: Iterable[str]) -> bytes:
        numbers = set(_numbers(self._tenant, map(term_of_id, ids)))
        for chunks in chunks_of(text):
            numbers.update(*map(self._of_chunk, chunks))
        return packed(numbers)


def _numbers(tenant: str, terms: Iterable[str]) -> list[int]:
    seed = zlib.crc32(tenant.encode())
    return [zlib.crc32(term.encode(), seed) for term in terms]


def packed(numbers: Collection[int]) -> bytes:
    return struct.pack(f">{len(numbers)}I", *sorted(numbers))


def unpacked(digests: bytes) -> tuple[int, ...]:
    return struct.unpack(f">{len(digests) // WIDTH}I", digests)


def each_digest(digests: bytes) -> list[bytes]:
    return [digests[at : at + WIDTH] for at in range(0, len(digests), WIDTH)]


def has_all(entry: Entry, digests: bytes) -> bool:
    """Bytes that lie across two digests may pass for one. Like a shared digest, that does no harm."""
    return all(each in entry.digests for each in each_digest(digests))
