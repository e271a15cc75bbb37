"""Checks an export's hashes, and the runs that a seal lists, without firstcause.

    python examples/check_export.py EXPORT SEAL

`firstcause verify` checks more: each line's `run_length`, which is the number of its run's events, the last
line's `digest`, which is the hash of the runs' last hashes in hex, and the runs that a seal only sums up.
"""

import hashlib
import json
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

FIELDS = (
    *("tenant", "run_id", "seq", "id", "type", "version", "step", "tool_call_id", "request_id", "caused_by"),
    *("at", "recorded_at", "recorded_by", "tool", "provider", "model", "category", "actor", "late"),
)
NOTHING = bytes(32)


def require(holds, problem):
    if not holds:
        sys.exit(problem)


def compact(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def hashed_text(part, name):
    text = part.get(f"{name}_text", compact(part[name]))
    require(compact(json.loads(text)) == compact(part[name]), f"a {name}_text differs from its {name}")
    return text.encode()


def digest(part):
    if "data" not in part:
        return bytes.fromhex(part["digest"])
    require(len(part["salt"]) == 32, "a salt is not 16 bytes long")
    return hashlib.sha256(bytes.fromhex(part["salt"]) + hashed_text(part, "data")).digest()


def micros(time):
    epoch = datetime(1970, 1, 1, tzinfo=UTC)
    return time and (datetime.fromisoformat(time) - epoch) // timedelta(microseconds=1)


def hash_of(event, previous):
    envelope = [micros(event[name]) if name in ("at", "recorded_at") else event[name] for name in FIELDS]
    return hashlib.sha256(
        previous
        + digest(event)
        + (digest(event["restricted"]) if "restricted" in event else NOTHING)
        + compact(envelope).encode()
        + (hashed_text(event, "facts") if event["facts"] else b"")
    ).digest()


def check(export, seal):
    *events, end = map(json.loads, Path(export).read_bytes().splitlines())
    require(end.get("events") == len(events), "the export is cut short")
    hashes = {}
    for event in events:
        run, seq = event["run_id"], event["seq"]
        hashes[run, seq] = hash_of(event, hashes.get((run, seq - 1), NOTHING))
        require(hashes[run, seq].hex() == event["hash"], f"event {seq} of run {run!r} has another hash")
    heads = json.loads(Path(seal).read_bytes())["heads"]
    for run, seq, sealed in heads:
        require(hashes.get((run, seq), b"").hex() == sealed, f"run {run!r} differs from the seal")
    print(f"{len(events)} events and {len(heads)} sealed runs are unchanged.")


if __name__ == "__main__":
    require(len(sys.argv) == 3, "usage: check_export.py EXPORT SEAL")
    check(*sys.argv[1:])
