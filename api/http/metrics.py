"""Prometheus metrics, kept apart for each tenant so that none learns of another's traffic."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from firstcause.projections.run.views import Backlog

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Metrics:
    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        self._requests = Counter(
            "firstcause_requests", "Requests answered.", ["operation", "status"], registry=registry
        )
        self._seconds = Histogram(
            "firstcause_request_seconds",
            "Time until the reply began.",
            ["operation"],
            buckets=_BUCKETS,
            registry=registry,
        )
        self.tails = Gauge("firstcause_open_tails", "Streams of the feed that are open.", registry=registry)
        self._backlog = {
            name: Gauge(f"firstcause_{metric}", meaning, registry=registry)
            for name, metric, meaning in (
                ("ready_runs", "ready_runs", "Runs that a worker could take now."),
                ("oldest_ready_s", "oldest_ready_seconds", "How long the first of them has waited."),
                ("waiting_decisions", "waiting_decisions", "Calls that wait for a decision."),
            )
        }
        self._series: dict[tuple[str, int], tuple[Counter, Histogram]] = {}

    def show(self, backlog: Backlog) -> None:
        for name, gauge in self._backlog.items():
            gauge.set(getattr(backlog, name))

    def answered(self, operation: str, status: int, seconds: float) -> None:
        series = self._series.get((operation, status))
        if series is None:
            series = self._requests.labels(operation, status), self._seconds.labels(operation)
            self._series[operation, status] = series
        series[0].inc()
        series[1].observe(seconds)
