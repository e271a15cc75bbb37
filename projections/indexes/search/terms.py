"""A term is stored as a digest of four bytes, which differs from tenant to tenant.

So no tenant's words slow another's search, and no database has a say in what a word is. Two terms may
share a digest, which costs only the reading of an event that turns out not to match.
"""

import itertools
import struct
import zlib
from collections.abc import Iterable
from typing import NamedTuple

WIDTH = 4
RESERVED = bytes(WIDTH)
"""The digest of no term."""


class Entry(NamedTuple):
    event_key: int
    run_id: str
    digests: bytes
    """Sorted, one after the other."""


def term_of_id(whole_id: str) -> str:
    """No word begins so."""
    return f" {whole_id}"


def digests_of(tenant: str, terms: Iterable[str]) -> bytes:
    seed = itertools.repeat(zlib.crc32(tenant.encode()))
    numbers = set(map(zlib.crc32, map(str.encode, terms), seed))
    if 0 in numbers:
        numbers = numbers - {0} | {1}
    return struct.pack(f">{len(numbers)}I", *sorted(numbers))


def as_words(digests: bytes) -> str:
    """As a database's text search takes them."""
    return digests.hex(" ", WIDTH)


def has_all(entry: Entry, digests: bytes) -> bool:
    """Bytes that lie across two digests may pass for one. Like a shared digest, that does no harm."""
    return all(digests[at : at + WIDTH] in entry.digests for at in range(0, len(digests), WIDTH))
