"""Appending, reading and holding runs."""

from collections.abc import Mapping
from typing import Any

from firstcause.api.remote.base import RemoteBase
from firstcause.api.remote.connection import params_of, run_path, segment
from firstcause.api.surface.log import PAGE
from firstcause.eventstore import codec
from firstcause.eventstore.queries import EventQuery, Page, checked
from firstcause.eventstore.stored import Event
from firstcause.projections.drafts import Batch, draft_all, each_of, plain
from firstcause.projections.run.views import CallState, Heartbeats, Lease, RunQuery, RunSummary, State
from firstcause.recorder.store import LEASE_S, Claim, Hold


class RemoteLog(RemoteBase):
    def append(
        self, run_id: str, events: Batch, expected_seq: int | None = None, epoch: int | None = None
    ) -> list[Event]:
        body = {
            "events": _with_ids(events),
            **codec.json_safe({"expected_seq": expected_seq, "epoch": epoch}),
        }
        return list(map(Event.model_validate, self.server.post(run_path(run_id, "/events"), body)))

    def observe(self, run_id: str, events: Batch, expected_seq: int | None = None) -> list[Event]:
        path, lines = run_path(run_id, "/import"), map(codec.dumps, _with_ids(events))
        answered = self.server.post_lines(path, lines, params_of(expected_seq=expected_seq))
        # An event that the run repeats is answered each time.
        stored = {event.seq: event for event in map(Event.model_validate, answered)}
        return [stored[seq] for seq in sorted(stored)]

    def event_page(self, query: EventQuery, after: str | None = None, limit: int = PAGE) -> Page[Event]:
        return Page[Event].model_validate(
            self.server.get("/v1/events", params_of(query, after=after, limit=limit))
        )

    def run_page(self, query: RunQuery, after: str | None = None, limit: int = PAGE) -> Page[RunSummary]:
        labels = codec.dumps(codec.json_safe(query.labels)).decode() if query.labels else None
        params = params_of(query.model_copy(update={"labels": {}}), labels=labels, after=after, limit=limit)
        return Page[RunSummary].model_validate(self.server.get("/v1/runs", params))

    def run(self, run_id: str) -> RunSummary:
        return RunSummary.model_validate(self.server.get(run_path(run_id)))

    def state(self, run_id: str, at_seq: int | None = None) -> State:
        return State.model_validate(self.server.get(run_path(run_id, "/state"), params_of(at_seq=at_seq)))

    def call(self, run_id: str, tool_call_id: str, step: int | None = None) -> CallState:
        path = run_path(run_id, f"/calls/{segment('tool_call_id', tool_call_id)}")
        return CallState.model_validate(self.server.get(path, params_of(step=step)))

    def transcript(
        self, run_id: str, format: str = "openai", *, last_steps: int | None = None
    ) -> dict[str, Any]:
        params = params_of(format=format, last_steps=last_steps)
        return dict(self.server.get(run_path(run_id, "/transcript"), params))

    def begin(self, run_id: str, events: Batch, hold: Hold) -> Lease:
        body = {"events": _with_ids(events), "worker": hold.worker, "lease_s": hold.lease_s}
        return Lease.model_validate(self.server.post(run_path(run_id, "/start"), body))

    def claim(self, run_id: str, claim: Claim) -> Lease:
        body = {**codec.json_safe(claim), "id": claim.id}
        return Lease.model_validate(self.server.post(run_path(run_id, "/resume"), body))

    def heartbeat(self, run_id: str, epoch: int, lease_s: float = LEASE_S) -> Lease:
        lease_s = checked(Hold, lease_s=lease_s).lease_s
        body = codec.json_safe({"epoch": epoch, "lease_s": lease_s})
        return Lease.model_validate(self._beat(run_path(run_id, "/heartbeat"), body, lease_s))

    def heartbeats(self, epochs: Mapping[str, int], lease_s: float | None = None) -> Heartbeats:
        body = codec.json_safe({"epochs": epochs, "lease_s": lease_s})
        return Heartbeats.model_validate(self._beat("/v1/heartbeats", body, lease_s or 0))

    def _beat(self, path: str, body: Any, lease_s: float) -> Any:
        """A heartbeat that got no answer is sent again while the lease still runs."""
        return self.server.post(path, body, timeout_s=max(lease_s / 3, 2))

    def release(self, run_id: str, epoch: int) -> None:
        self.server.post(run_path(run_id, "/release"), codec.json_safe({"epoch": epoch}))


def _with_ids(events: Batch) -> list[dict[str, Any]]:
    """The events as JSON. Each gets its id here, once, so that a resend cannot double it."""
    batch = each_of(events)
    draft_all(batch)  # JSON would hide some faults, such as a step that is NaN
    return [
        {name: value if name == "data" else codec.json_safe(value) for name, value in plain(event).items()}
        for event in batch
    ]
