"""Prometheus metrics. A tenant is shown its own alone, so that none learns of another's traffic."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from firstcause.projections.run.views import Backlog

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
"""If a process starts with this variable, the library counts in files there, which any process can add up."""

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_BACKLOG = (
    ("ready_runs", "firstcause_ready_runs", "Runs that a worker could take now."),
    ("oldest_ready_s", "firstcause_oldest_ready_seconds", "How long the first of them has waited."),
    ("waiting_decisions", "firstcause_waiting_decisions", "Calls that wait for a decision."),
)
_NO_TENANT = ""


class Metrics:
    def __init__(self) -> None:
        registry = CollectorRegistry()
        self._requests = Counter(
            "firstcause_requests", "Requests answered.", ["tenant", "operation", "status"], registry=registry
        )
        self._seconds = Histogram(
            "firstcause_request_seconds",
            "Time until the reply began.",
            ["tenant", "operation"],
            buckets=_BUCKETS,
            registry=registry,
        )
        self._tails = Gauge(
            "firstcause_open_tails",
            "Streams of the feed that are open.",
            ["tenant"],
            registry=registry,
            multiprocess_mode="livesum",
        )
        self._series: dict[tuple[str, str, int], tuple[Counter, Histogram]] = {}
        self._counted: Collector = registry
        if SHARED_FOLDER in os.environ:
            self._counted = MultiProcessCollector(None)  # type: ignore[no-untyped-call]
            # Opens the files now, so that no request fails for want of them.
            self.answered(_NO_TENANT, "", 0, 0)
            self._tails.labels(_NO_TENANT)

    def answered(self, tenant: str, operation: str, status: int, seconds: float) -> None:
        series = self._series.get((tenant, operation, status))
        if series is None:
            series = self._requests.labels(tenant, operation, status), self._seconds.labels(tenant, operation)
            self._series[tenant, operation, status] = series
        series[0].inc()
        series[1].observe(seconds)

    def open_tail(self, tenant: str) -> AbstractContextManager[object]:
        return self._tails.labels(tenant).track_inprogress()

    def text_for(self, tenant: str, backlog: Backlog) -> bytes:
        self._tails.labels(tenant)  # so that it reads 0 before the first
        return generate_latest(_OfTenant(self._counted, tenant, backlog))


@dataclass
class _OfTenant(Collector):
    counted: Collector
    tenant: str
    backlog: Backlog

    def collect(self) -> Iterator[Metric]:
        for metric in self.counted.collect():
            metric.samples = [
                sample._replace(
                    labels={name: text for name, text in sample.labels.items() if name != "tenant"}
                )
                for sample in metric.samples
                if sample.labels.get("tenant") == self.tenant
            ]
            yield metric
        for field, name, meaning in _BACKLOG:
            yield GaugeMetricFamily(name, meaning, getattr(self.backlog, field))
