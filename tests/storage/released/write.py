"""Writes a release's archives with that release's own code. Run it once, in a checkout of the release:

    PYTHONPATH=src:. python THIS_FOLDER/write.py

manual.tar.xz holds its README, docs and examples. paused.tar.xz holds a SQLite file and a dump of PostgreSQL,
each with its seal, export and ledgers, and with what the release itself answered about it.
quoting.tar.xz holds the same of a store whose errors quote secret arguments, and children.tar.xz
of one whose child runs quote their parent's.
"""

import json
import os
import socket
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from functools import partial
from pathlib import Path

import drive
from opentelemetry.trace import StatusCode

import firstcause
from firstcause import Policy
from tests.support import story, traces
from tests.support.postgres import Postgres

CHECKOUT = Path.cwd()
VERSION = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["version"]
RELEASE = Path(__file__).resolve().parent / VERSION


def fail(store, run_id, message):
    error = {"code": "not_found", "message": message}
    call = {"tool_call_id": "c1", "data": {"name": "lookup", "arguments": {}}}
    events = [
        {"type": "run.started", "data": {"agent": "support", "mode": "observed"}},
        {"type": "tool.started", **call},
        {"type": "tool.failed", "tool_call_id": "c1", "data": {"error": error}},
    ]
    store.append(run_id, events)


def run_python(db, folder, *arguments):
    environment = os.environ | {"FIRSTCAUSE_DB": db, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, check=True)


def fill_with_paused_runs(db, folder):
    python = partial(run_python, db, folder)
    python("-m", "firstcause", "import", RELEASE / "export.jsonl")
    for way in drive.WAYS:
        python(drive.__file__, "pause", CHECKOUT / "examples" / f"refund_{way}.py")
    with firstcause.open(db) as store:
        for run_id in ("indexed", "recovers"):
            fail(store, run_id, "there is no such order")
        # The index of causes is left behind the log: one entry is out of date, and one is missing.
        store.first_causes()
        again = {"tool_call_id": "c2", "data": {"name": "lookup", "arguments": {}}}
        success = {"type": "tool.succeeded", "tool_call_id": "c2", "data": {"result": "found"}}
        store.append("recovers", [{"type": "tool.started", **again}, success])
        fail(store, "not-indexed", "there is no such order")


def fill_with_quoted_secrets(db, folder):
    secret = "swordfish"
    said = f"cannot bind with {secret} today"
    error, observed = {"message": said, "code": f"bad-{secret}"}, story.run_started(mode="observed")
    asked, failed = story.called("lookup", arguments={"password": secret}), story.failed(error=error)
    stories = {
        "guarded": [story.run_started(), story.said(), asked, story.started(), failed, story.answered()],
        "seen": [observed, asked, story.failed(error=error, seen=said, raw={"text": said})],
        "of-a-model": [observed, asked, story.event("model.failed", error=error)],
        "of-a-run": [observed, asked, story.event("run.failed", error=error, stop_reason=said)],
        "early": [observed, failed, asked],
        "unnamed": [observed, story.failed(error={"message": "cannot bind with marlinspike"})],
    }
    with firstcause.open(db) as store:
        for run_id, events in stories.items():
            store.append(run_id, events)
    with firstcause.open(db, policy=Policy(max_wait_s=7)) as store:
        store.append("own-policy", [observed, asked, failed])
        # An inner agent's error is only in the note of its span.
        tracing = traces.Tracing()
        with tracing.agent():
            tracing.turn([traces.says("user", "Log in")], traces.calls("c1", password=secret))
            with tracing.agent("inner") as inner:
                inner.set_status(StatusCode.ERROR, said)
        traces.send(store, tracing.spans)
        store.first_causes()


def fill_with_quoting_children(db, folder):
    def below(run_id, **step):
        return story.run_started(mode="observed", parent={"run_id": run_id, "tool_call_id": "c1", **step})

    asked = story.called("lookup", arguments={"password": "swordfish"})
    failed = story.failed(error={"message": "cannot bind with swordfish today"})
    with firstcause.open(db) as store:
        store.append("parent", [story.run_started(mode="observed"), asked])
        store.append("child", [below("parent", step=0), story.called("lookup"), failed])
        store.append("grandchild", [below("child"), story.called("lookup"), failed])


def seal_and_export(db, folder):
    with firstcause.open(db) as store:
        (folder / "seal.json").write_text(store.seal().model_dump_json())
    run_python(db, folder, "-m", "firstcause", "export", "--output", "export.jsonl")
    exported = (folder / "export.jsonl").read_text()
    assert not any(mark in exported for mark in (str(CHECKOUT), sys.prefix, socket.gethostname()))


def note_answers(db, folder):
    """After the store has been saved, since asking brings its index up to date."""
    with firstcause.open(db) as store:
        runs = {
            run.run_id: [run.status, [event.hash for event in store.events(run.run_id)]]
            for run in store.runs()
        }
        causes = [[g.tool, g.category, g.runs, g.recovered_runs, g.examples] for g in store.first_causes()]
    (folder / "expected.json").write_text(json.dumps({"runs": runs, "first_causes": causes}))


def write_sqlite(folder, fill):
    db = folder.parent / "working.db"
    fill(str(db), folder)
    seal_and_export(str(db), folder)
    (folder / "store.db").write_bytes(db.read_bytes())
    note_answers(str(db), folder)


def write_postgres(folder, fill):
    with Postgres() as server:
        fill(server.url, folder)
        seal_and_export(server.url, folder)
        options = ["--inserts", "--no-owner", "--file", folder / "dump.sql"]
        subprocess.run([server.binaries / "pg_dump", *options, server.url], check=True)
        note_answers(server.url, folder)


def pack(name, root, *patterns):
    def without_owner(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(RELEASE / name, "w:xz") as archive:
        for path in sorted(path for pattern in patterns for path in root.glob(pattern) if path.is_file()):
            archive.add(path, path.relative_to(root), filter=without_owner)


def pack_stores(name, fill):
    with tempfile.TemporaryDirectory() as scratch:
        for backend, write in (("sqlite", write_sqlite), ("postgres", write_postgres)):
            Path(scratch, backend).mkdir()
            write(Path(scratch, backend), fill)
        pack(name, Path(scratch), "*/*")


if __name__ == "__main__":
    assert Path(firstcause.__file__).is_relative_to(CHECKOUT), "this is not the release's code"
    pack("manual.tar.xz", CHECKOUT, "README.md", "docs/*.md", "examples/*")
    pack_stores("paused.tar.xz", fill_with_paused_runs)
    pack_stores("quoting.tar.xz", fill_with_quoted_secrets)
    pack_stores("children.tar.xz", fill_with_quoting_children)
