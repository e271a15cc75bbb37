"""Each feature through each interface, on a small input and on one that is ten times larger.

The interfaces are the library, the async store, the HTTP client, the command line and the console. A command
runs in this process, so without Python's start, but it opens the store each time. Each figure is the best of
up to three trials. The first search includes filling the index, and `search` reads every hit.
"""

import functools
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import firstcause
from benchmarks.features import inputs
from benchmarks.features.catalog import ACROSS_RUNS, OF_ONE_RUN, Feature
from benchmarks.features.inputs import TRIALS, Subject
from benchmarks.features.interfaces import CONSOLE, INTERFACES, LIBRARY, Action
from benchmarks.figures import Figures, Setting, Table, seconds, settle_heap
from firstcause.api.local.store import LocalStore

STEPS, RUNS, GROWTH = 20, 6, 10
"""Of the small inputs: the steps of the run that a feature works on, or else the runs in the store."""
_ENOUGH_S = 0.15
_SIZES = {"small": 1, "large": GROWTH}
# These have a place in the full table only.
_MINOR = {"show", "a run's usage", "inbox", "the first why", "the first usage", "export as CSV"}


class Case(NamedTuple):
    feature: str
    interface: str
    database: str
    size: str


def measure(setting: Setting) -> Figures:
    times: dict[Case, float] = {}
    for size, factor in _SIZES.items():
        steps, runs = setting.scaled(STEPS * factor, 2), setting.scaled(RUNS * factor, TRIALS)
        with tempfile.TemporaryDirectory() as folder, _webhook() as webhook:
            exports = inputs.exports_of_long_runs(Path(folder), steps)
            for database in setting.databases:
                for features, fill in (
                    (OF_ONE_RUN, functools.partial(inputs.long_runs, steps=steps)),
                    (ACROSS_RUNS, functools.partial(inputs.short_runs, count=runs)),
                ):
                    for name, interface, time in _times(setting, database, fill, features, exports, webhook):
                        times[Case(name, interface, database, size)] = time * 1000
    return _figures(times, setting.databases)


def _times(
    setting: Setting,
    database: str,
    fill: Callable[[LocalStore], None],
    features: Sequence[Feature],
    exports: Sequence[Path],
    webhook: str,
) -> Iterator[tuple[str, str, float]]:
    """Each interface has a copy of the filled store to itself."""
    with setting.places.empty(database) as original:
        with firstcause.open(original) as store:
            fill(store)
            states = [store.state(f"run-{trial}") for trial in range(TRIALS)]
        for name, interface in INTERFACES.items():
            with ExitStack() as stack:
                offered = stack.enter_context(interface(stack.enter_context(setting.places.copy(original))))
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                subjects = [
                    Subject(run.run_id, "other", run.step, run.seq, export, folder / run.run_id, webhook)
                    for run, export in zip(states, exports, strict=True)
                ]
                settle_heap()
                for feature in features:
                    if action := offered(feature):
                        yield (
                            feature.name,
                            name,
                            _best(action, feature, name, subjects[: setting.scaled(TRIALS)]),
                        )


def _best(action: Action, feature: Feature, interface: str, subjects: Sequence[Subject]) -> float:
    """The first trial also prepares statements, which counts for little only in a slow feature."""
    # A page's first visit compiles its template, and may fill an index.
    needs_all = feature.is_built_on or interface == CONSOLE
    times: list[float] = []
    for subject in subjects:
        times.append(seconds(functools.partial(action, subject)))
        if feature.once or (sum(times) > _ENOUGH_S and not needs_all):
            break
    return min(times)


def _figures(times: dict[Case, float], databases: Sequence[str]) -> Figures:
    compact = Table(subject="Milliseconds, large input")
    full = Table(subject="Milliseconds")
    for name in (feature.name for feature in (*OF_ONE_RUN, *ACROSS_RUNS)):
        cases = {case: time for case, time in times.items() if case.feature == name}
        for case in sorted(cases, key=lambda case: list(INTERFACES).index(case.interface)):
            full.put(f"{name}: {case.interface}", f"{case.database}, {case.size}", cases[case])
        if name in _MINOR:
            continue
        large = [Case(name, LIBRARY, database, "large") for database in databases]
        for case in large:
            compact.put(name, case.database, cases[case])
        compact.put(name, "Growth", max(cases[case] / cases[case._replace(size="small")] for case in large))
        others = [time for case, time in cases.items() if case.size == "large" and case.interface != LIBRARY]
        compact.put(name, "Slowest other interface", max(others))
    return Figures(table=compact, details=full)


class _Receiver(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def _webhook() -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), _Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()
