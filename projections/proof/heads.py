"""Where a run ends: what a seal pins."""

from typing import NamedTuple

from firstcause.eventstore.records import NO_HASH, Record

LISTED_RUNS = 500
"""How many of a store's first runs a seal lists one by one."""

_SEQ_BYTES = 4


class Head(NamedTuple):
    run_id: str
    seq: int
    hash: bytes

    @classmethod
    def at(cls, record: Record) -> "Head":
        return cls(record.run_id, record.seq, record.hash)

    def packed(self) -> bytes:
        return self.seq.to_bytes(_SEQ_BYTES) + self.hash + self.run_id.encode()

    @classmethod
    def unpacked(cls, item: bytes) -> "Head":
        end = _SEQ_BYTES + len(NO_HASH)
        return cls(
            item[end:].decode(errors="replace"), int.from_bytes(item[:_SEQ_BYTES]), item[_SEQ_BYTES:end]
        )
