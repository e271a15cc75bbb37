"""The peak memory of refusing an event that is too large, by each way in: `python -m benchmarks.oversize`."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import httpx

from tests.support.service import COMMAND

_MIB = 2**20
_MB_PER_RSS_UNIT = (1 if sys.platform == "darwin" else 1024) / 1e6
# What an array in the event holds, and how large it is. A server reads no body of over 32 MiB.
SHAPES = {
    "20 MiB of empty objects": ("{},", 20 * _MIB),
    "31 MiB of nested arrays": ("[" * 50 + "]" * 50 + ",", 31 * _MIB),
    "31 MiB of small objects": ('{"ab":"cd","e":1.5},', 31 * _MIB),
    "31 MiB of short strings": ('"\u0436",', 31 * _MIB),
    "31 MiB of both": ('{"":"\u0436"},' + '"\u0436",' * 3, 31 * _MIB),
    "400 MiB of rows": ('{"id":123456,"name":"a row of a table","tags":["a"]},', 400 * _MIB),
    "400 MiB in one string": ("", 400 * _MIB),
}
_APPEND = """
import json, resource, sys, firstcause
event = json.load(open(sys.argv[1], encoding="utf-8"))
with firstcause.open(sys.argv[2]) as store:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    try:
        store.append("run", event)
    except firstcause.Refused as refusal:
        assert refusal.code == "too_large"
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


def _pieces(before: str, shape: str, after: str) -> Iterator[bytes]:
    """In pieces, since a child process starts out with its parent's peak."""
    item, size = SHAPES[shape]
    piece = ((item or "x") * (_MIB // len((item or "x").encode()))).encode()
    yield (before + ("[" if item else '"')).encode()
    yield from (piece for _ in range(size // _MIB))
    yield (("0]" if item else '"') + after).encode()


def _written(folder: str, before: str, shape: str, after: str) -> str:
    path = Path(folder, "event.json")
    with path.open("wb") as file:
        file.writelines(_pieces(before, shape, after))
    return str(path)


def _peak_of(process: subprocess.Popen[str]) -> float:
    return os.wait4(process.pid, 0)[2].ru_maxrss * _MB_PER_RSS_UNIT


def _command(*arguments: str) -> float:
    with subprocess.Popen(
        [COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        assert process.stdout and "an event may hold at most" in process.stdout.read()
        return _peak_of(process)


def _served(db: str, shape: str) -> float:
    token = subprocess.check_output([COMMAND, "token", "create", "--role", "writer", "--db", db], text=True)
    command = [COMMAND, "serve", "--db", db, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stdout or () if "Listening on" in line).split()[-1]
            body = _pieces('{"events":[{"type":"x.a","data":{"a":', shape, "}}]}")
            headers = {"Authorization": f"Bearer {token.strip()}"}
            reply = httpx.post(f"{url}/v1/runs/run/events", content=body, headers=headers, timeout=None)
            assert reply.status_code == 413
        finally:
            server.terminate()
        return _peak_of(server)


def main() -> None:
    print("| Megabytes | `append` | `import` | `serve` | `store.append`, added to the peak |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for shape, (_, size) in SHAPES.items():
        with tempfile.TemporaryDirectory() as folder:
            db = str(Path(folder, "store.db"))
            served = _served(db, shape)
            history = _written(folder, '{"messages":[{"role":"user","content":', shape, "}]}")
            imported = _command("import", history, "--db", db)
            event = _written(folder, '{"type":"x.a","data":{"a":', shape, "}}")
            appended = _command("append", "run", event, "--db", db)
            library = ""
            if size < 100 * _MIB:
                copied = int(subprocess.check_output([sys.executable, "-c", _APPEND, event, db]))
                library = f"{copied * _MB_PER_RSS_UNIT:.0f}"
        print(f"| {shape} | {appended:.0f} | {imported:.0f} | {served:.0f} | {library} |", flush=True)


if __name__ == "__main__":
    main()
