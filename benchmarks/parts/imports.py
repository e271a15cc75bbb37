"""Import and OTLP intake, against release 0.1.0. The two take turns on the same input and an empty store.

The inputs are runs of tau-bench and LiveMCPBench, runs of AgentRx, which were not used for tuning, and GenAI
traces made with the OpenTelemetry SDK, as a file and as protobuf requests to `serve`. The command's time
includes starting Python and creating the store. SQLite, where the two are closest, gets three rounds.
"""

import functools
import io
import itertools
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks import work
from benchmarks.figures import Figures, Setting, Table, interleaved, seconds
from benchmarks.places import SQLITE
from tests.support import traces
from tests.support.service import http_client

RELEASE, GROWTH, GOAL = "deb9784", 10, 2
_ROOT = Path(__file__).resolve().parents[2]
_OLD, _NEW = "0.1.0", "now"
_TAU = "tau-airline/gpt-4o-airline.json"
_LIVE_MCP = "livemcpbench/claude-sonnet-4-20250514_Qwen3-Embedding-0.6B.json"
_AGENT_RX = "agentrx-tau-retail/tau_dataset_passed.json"
_STEPS_A_RUN, _SPANS_A_REQUEST, _RUNS_TO_WARM_UP = 5, 100, 5
# It stays up between trials, as a program that imports does. Opening the store is not timed.
_IMPORTER = """
import json, sys, time
import firstcause
from firstcause.api.importers.files import Imported, import_files

for line in sys.stdin:
    target, path = json.loads(line)
    with firstcause.open(target) as store:
        start = time.perf_counter()
        runs = sum(isinstance(each, Imported) and each.new for each in import_files(store, [path]))
        print(json.dumps([runs, time.perf_counter() - start]), flush=True)
"""

Trial = Callable[["_Version", str], float]
"""The seconds that one version takes, with an empty store at this target."""


class _Version:
    """One tree's code, in processes of its own."""

    def __init__(self, tree: Path) -> None:
        self._environment = os.environ | {"PYTHONPATH": str(tree / "src"), "PYTHONDONTWRITEBYTECODE": ""}
        self._importer = self._start("-c", _IMPORTER)

    def _start(self, *arguments: str) -> "subprocess.Popen[str]":
        pipe, command = subprocess.PIPE, [sys.executable, *arguments]
        return subprocess.Popen(command, env=self._environment, stdin=pipe, stdout=pipe, text=True)

    def close(self) -> None:
        self._importer.communicate()

    def import_files(self, target: str, path: Path, runs: int) -> float:
        assert self._importer.stdin and self._importer.stdout
        print(json.dumps([target, str(path)]), file=self._importer.stdin, flush=True)
        imported, took = json.loads(self._importer.stdout.readline())
        _check(imported, runs)
        return float(took)

    def command(self, target: str, path: Path, runs: int) -> float:
        lines: list[str] = []
        arguments = ("-m", "firstcause", "import", str(path), "--db", target, "--json")
        took = seconds(lambda: lines.extend(self._start(*arguments).communicate()[0].splitlines()))
        _check(len(lines), runs)
        return took

    def receive(self, target: str, requests: list[bytes], runs: int) -> float:
        """The first request only warms the server up."""
        with self._start("-m", "firstcause", "serve", "--db", target, "--port", "0", "--json") as server:
            try:
                assert server.stdout
                said = json.loads(server.stdout.readline())
                with http_client(said["url"], said["admin_token"]) as client:
                    _post(client, requests[:1])
                    took = seconds(lambda: _post(client, requests[1:]))
                    stored = client.get("/v1/runs", params={"status": "completed", "limit": 1000}).json()
            finally:
                server.kill()
        _check(len(stored["items"]), runs + 1)
        return took


def _post(client: Any, requests: list[bytes]) -> None:
    for body in requests:
        client.post("/v1/traces", content=body, headers={"content-type": traces.PROTOBUF}).raise_for_status()


def _check(stored: int, expected: int) -> None:
    if stored != expected:
        raise RuntimeError(f"{stored} runs were stored, of {expected}")


def measure(setting: Setting) -> Figures:
    figures = Figures(table=Table(subject="Runs a second"))
    with tempfile.TemporaryDirectory() as folder, _versions(Path(folder)) as versions:
        _warm_up(setting, versions, Path(folder))
        for name, small, make, has_goal in _CASES:
            for runs in (setting.scaled(small), setting.scaled(small) * GROWTH):
                trial = make(Path(folder) / "input.jsonl", runs)
                for database in setting.databases:
                    trials = {
                        label: functools.partial(_on_an_empty_store, setting, database, trial, version)
                        for label, version in versions.items()
                    }
                    times = interleaved(trials, setting.scaled(3) if database == SQLITE else 1)
                    for label, time in times.items():
                        figures.table.put(f"{name}, {runs:,} runs", f"{database}, {label}", runs / time)
                    if has_goal and runs > setting.scaled(small):
                        ratio = times[_OLD] / times[_NEW]
                        figures.aim(f"{name}: speed against {_OLD}", database, ratio, "at least", GOAL)
    return figures


def _on_an_empty_store(setting: Setting, database: str, trial: Trial, version: _Version) -> float:
    with setting.places.empty(database) as target:
        return trial(version, target)


def _warm_up(setting: Setting, versions: dict[str, _Version], folder: Path) -> None:
    """So that both run from bytecode, and have built what they build at first use."""
    for make in (_by_command, functools.partial(_by_function, _TAU), _trace_file):
        trial = make(folder / "input.jsonl", _RUNS_TO_WARM_UP)
        for version in versions.values():
            _on_an_empty_store(setting, setting.databases[0], trial, version)


@contextmanager
def _versions(folder: Path) -> Iterator[dict[str, _Version]]:
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=_ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as members:
        members.extractall(folder / RELEASE, filter="data")
    versions = {_OLD: _Version(folder / RELEASE), _NEW: _Version(_ROOT)}
    try:
        yield versions
    finally:
        for version in versions.values():
            version.close()


def _write_histories(source: str, path: Path, runs: int) -> None:
    """A real record is used again once all have been, under another number and so as another run."""
    if work.DATA.is_dir():
        records = json.loads((work.DATA / source).read_bytes())
    else:
        task = {"role": "user", "content": work.TASK}
        turns = ([said for step in steps for said in step.messages()] for steps in _steps_of_runs(runs))
        records = [{"messages": [task, *each]} for each in turns]
    with path.open("w", encoding="utf-8") as file:
        for number, record in zip(range(runs), itertools.cycle(records)):
            print(json.dumps({**record, "number": number}), file=file)


def _steps_of_runs(runs: int) -> Iterator[list[work.Step]]:
    return (work.some_steps(_STEPS_A_RUN, run * _STEPS_A_RUN) for run in range(runs))


def _spans(runs: int) -> list[list[Any]]:
    """By run, from the OpenTelemetry SDK. Each request to the model repeats the history, as real ones do."""
    by_run = []
    for steps in _steps_of_runs(runs):
        tracing, history = traces.Tracing(), [traces.says("user", work.TASK)]
        with tracing.agent():
            for step in steps:
                tracing.turn(history, traces.calls(step.call_id, step.tool, **step.arguments))
                with tracing.tool(step.call_id, step.tool, step.arguments, step.result):
                    history.append(traces.returns(step.call_id, step.result))
            tracing.turn(history, traces.says("assistant", steps[-1].reply))
        by_run.append(tracing.spans)
    return by_run


def _by_function(source: str, path: Path, runs: int) -> Trial:
    _write_histories(source, path, runs)
    return lambda version, target: version.import_files(target, path, runs)


def _by_command(path: Path, runs: int) -> Trial:
    _write_histories(_TAU, path, runs)
    return lambda version, target: version.command(target, path, runs)


def _trace_file(path: Path, runs: int) -> Trial:
    path.write_text("".join(json.dumps(traces.as_export(spans)) + "\n" for spans in _spans(runs)))
    return lambda version, target: version.import_files(target, path, runs)


def _trace_requests(_: Path, runs: int) -> Trial:
    """As a batching exporter sends them, so some traces are spread over two requests."""
    first, *others = _spans(runs + 1)
    spans = [span for its_spans in others for span in its_spans]
    batches = (spans[start : start + _SPANS_A_REQUEST] for start in range(0, len(spans), _SPANS_A_REQUEST))
    requests = [traces.as_protobuf(batch) for batch in (first, *batches)]
    return lambda version, target: version.receive(target, requests, runs)


# The name, the runs of the smaller input, what makes a trial, and whether it is to be twice as fast.
_CASES: tuple[tuple[str, int, Callable[[Path, int], Trial], bool], ...] = (
    ("`import_files`, tau-bench", 150, functools.partial(_by_function, _TAU), True),
    ("`import_files`, LiveMCPBench", 150, functools.partial(_by_function, _LIVE_MCP), True),
    ("`import_files`, AgentRx", 150, functools.partial(_by_function, _AGENT_RX), True),
    ("`firstcause import`, tau-bench", 250, _by_command, True),
    ("`import_files`, OTLP", 10, _trace_file, False),
    ("`POST /v1/traces`", 10, _trace_requests, False),
)
