"""The proxy's runs in the store: their ids, how one is read, and the events that go into them.

Each call is a run with one tool call. The calls that equal each other form a *series*, whose runs have the
ids NAME:TOOL:DIGEST:1, :2 and so on. The store gives an id out once, so of two proxies that both find a
series free, one begins its next run and the other must look again.
"""

import os
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from cachetools import LRUCache

from firstcause import Event, Refused, Store
from firstcause.adapter import CallState, RunSummary, beginning_of, codec, digest, json_safe, link_test
from firstcause.integrations.mcp.calls import Call
from firstcause.integrations.mcp.json_values import Json
from firstcause.integrations.mcp.replies import Answer, is_question
from firstcause.integrations.mcp.server_credentials import ServerCredentials

CALL_ID = "call"
CLIENT_LEFT = "x.mcp.client_left"
REPEAT = "x.mcp.repeat"
_LONGEST_TOOL_IN_AN_ID = 128
_SERIES_REMEMBERED = 10_000


@dataclass(frozen=True)
class Standing:
    """A run and its call. The run was read first, so an append at its `seq` fails if either has moved."""

    run: RunSummary
    call: CallState

    @property
    def run_id(self) -> str:
        return self.run.run_id

    @property
    def is_being_run(self) -> bool:
        return self.call.in_flight and self.run.held

    @property
    def is_open(self) -> bool:
        return self.run.status in ("running", "waiting")

    @property
    def lacks_its_end(self) -> bool:
        """It is open, or its call was settled after it had failed."""
        return self.is_open or (self.run.status == "failed" and self.call.settled is not None)

    @property
    def can_be_ended(self) -> bool:
        return self.lacks_its_end and not (self.run.erased or self.run.needs_adoption)

    @property
    def waits(self) -> bool:
        return self.is_open and self.call.action == "await_decision"

    @property
    def is_approved(self) -> bool:
        return self._may_go_on and self.call.can_withdraw == "approval"

    @property
    def may_be_sent_again(self) -> bool:
        """Its last attempt is known to have done nothing."""
        return self._may_go_on and self.call.action == "retry_write" and not self.call.refused_attempt

    @property
    def _may_go_on(self) -> bool:
        run = self.run
        is_barred = run.erased or run.needs_adoption or self.call.outcome_unknown
        return run.status in ("running", "failed") and not is_barred

    @property
    def left_no_trace(self) -> bool:
        """Nothing was done or decided in it that bears on an equal call."""
        return not (self.call.settled or self.call.refused_attempt or self.call.outcome_unknown)


def event_of_call(kind: str, **data: Any) -> Json:
    return {"id": new_id(), "type": kind, "tool_call_id": CALL_ID, "data": data}


def id_in(series: str, number: int) -> str:
    return f"{series}:{number}"


def new_id() -> str:
    return os.urandom(10).hex()


def state_digest(request_state: Any) -> str:
    """A server's `requestState` may be as good as a credential, so the log keeps only this."""
    return digest(b"", request_state, 16)


class Runs:
    def __init__(self, store: Store, name: str, secrets: Collection[str]) -> None:
        self.store, self.name = store, name
        self.credentials = ServerCredentials(secrets)
        self._lengths: LRUCache[str, int] = LRUCache(_SERIES_REMEMBERED)
        self._memory_lock = threading.Lock()

    # Ids

    def prefix_of(self, tool: str) -> str:
        return f"{self.name}:{tool[:_LONGEST_TOOL_IN_AN_ID]}:"

    @cached_property
    def _key(self) -> bytes:
        return bytes.fromhex(self.store.digest_key().hex)

    def series_of(self, call: Call) -> str:
        """Every reader sees a run's id, and it outlives an erasure. So the digest is keyed."""
        return self._series_under(self._key, call)

    def restored_series_of(self, call: Call) -> list[str]:
        """Those that other stores would have given it. A restore may bring one at any time."""
        return [self._series_under(bytes.fromhex(key), call) for key in self.store.digest_key().restored]

    def _series_under(self, key: bytes, call: Call) -> str:
        return self.prefix_of(call.tool.name) + digest(key, [call.tool.name, call.compared], 10)

    def lone_id(self, call: Call) -> str:
        """For a call that is compared with no other."""
        return self.prefix_of(call.tool.name) + new_id()

    def length_of_series(self, series: str) -> int:
        """Runs are never deleted, so a series has no gaps, and its end is found by doubling and halving."""
        with self._memory_lock:
            taken = self._lengths.get(series, 0)
        stride = 1
        while self.find(id_in(series, taken + stride)):
            taken, stride = taken + stride, stride * 2
        while stride := stride // 2:
            if self.find(id_in(series, taken + stride)):
                taken += stride
        with self._memory_lock:
            self._lengths[series] = taken
        return taken

    # Reading

    def find(self, run_id: str) -> RunSummary | None:
        try:
            return self.store.run(run_id)
        except Refused as refusal:
            if refusal.code != "not_found":
                raise
            return None

    def standing(self, run_id: str) -> Standing:
        """A run with a parent only holds that parent's place in another series."""
        while True:
            run = self.store.run(run_id)
            if run.parent:
                run_id = run.parent.run_id
                continue
            call = self.store.call(run_id, CALL_ID)
            if not (call.in_flight and (call.started_epoch or 0) > run.epoch):  # it began between the reads
                return Standing(run, call)

    def newest(self, run_id: str, kind: str) -> Event | None:
        return next(self.store.events(run_id, type=kind, last=1, exact=True), None)

    def arguments(self, standing: Standing) -> Json:
        """Those with which its call ran or will run: the client's, or a person's in their place."""
        arguments: Json = self._at(standing.run_id, standing.call.named_seq).data.get("arguments") or {}
        return arguments

    def answer(self, standing: Standing) -> Json:
        """The data of the event that holds its result, decision or error. Empty once that is erased."""
        seq = standing.call.answer_seq
        return {} if seq is None else self._at(standing.run_id, seq).data

    def _at(self, run_id: str, seq: int) -> Event:
        return next(self.store.events(run_id, after_seq=seq - 1, exact=True))

    def age_s(self, standing: Standing) -> float | None:
        """Since a proxy ended the run, by the store's clock at both moments.

        Where none can, it is since the run's newest event. None if that tells nothing of an earlier write.
        """
        if standing.lacks_its_end or standing.run.status == "cancelled":
            if standing.can_be_ended or standing.left_no_trace:
                return None
            return (self.now() - standing.run.updated_at).total_seconds()
        end = self.newest(standing.run_id, f"run.{standing.run.status}")
        return (self.now() - end.at).total_seconds() if end else None

    def overwriter(self, earlier: Standing, call: Call) -> str | None:
        """A run that has written since, and may have undone what the earlier one did."""
        if not call.tool.is_compared:
            return None
        whatever_they_pass, by_their_arguments = call.guessed_undoers()
        if run_id := self.writer_since(earlier, [*call.tool.declared_undoers, *whatever_they_pass]):
            return run_id
        is_linked = None
        for start in self._starts_since(earlier, by_their_arguments):
            is_linked = is_linked or link_test(self.arguments(earlier), self.answer(earlier).get("result"))
            if is_linked(start.data.get("arguments") or self.arguments(self.standing(start.run_id))):
                return start.run_id
        return None

    def writer_since(self, earlier: Standing, tools: Iterable[str]) -> str | None:
        """A run in which one of these tools has written since. The search ends at the first."""
        return next((start.run_id for start in self._starts_since(earlier, tools)), None)

    def _starts_since(self, earlier: Standing, tools: Iterable[str]) -> Iterator[Event]:
        """Those of these tools that a proxy of this name has made."""
        if (since := earlier.call.started_at) is None:
            return
        for tool in tools:
            for start in self.store.events(type="tool.started", tool=tool, since=since, recorded=True):
                if start.run_id != earlier.run_id and start.run_id.startswith(self.prefix_of(tool)):
                    yield start

    def now(self) -> datetime:
        return self.store.clock().now

    # Writing

    def opening(self, call: Call, *, with_schema: bool = False, parent: str | None = None) -> Json:
        """The store checks a person's own arguments against the schema, so a call that waits brings it."""
        tool = call.tool
        # An idempotent write is a write to the store, which then asks for its receipt as for any other.
        spec: Json = {"name": tool.name, "effect": "write" if tool.writes else "read"}
        if with_schema and tool.schema:
            spec["schema"] = self.credentials.out_of_result(tool.schema)
        data = {"agent": self.name, "tools": [spec], "labels": dict(call.labels), "for_workers": False}
        return {"type": "run.started", "data": data | ({"parent": {"run_id": parent}} if parent else {})}

    def ending(self, stop_reason: str = "completed") -> Json:
        data = {"stop_reason": stop_reason}
        return {"id": new_id(), "type": "run.completed", "at": self.now(), "data": data}

    def failing(self, caused_by: str | None = None) -> Json:
        data = {"stop_reason": "tool_failed"}
        return {"id": new_id(), "type": "run.failed", "at": self.now(), "caused_by": caused_by, "data": data}

    def kept(self, result: Any) -> Json:
        """The fields under which an event holds this result."""
        if is_question(result) and result.get("requestState") is not None:
            result = result | {"requestState": state_digest(result["requestState"])}
        result = self.credentials.out_of_result(result)
        with suppress(Refused):
            if len(codec.dumps(json_safe({"result": result}))) < codec.MAX_EVENT_BYTES - 1024:
                return {"result": result}
        return {"result": beginning_of(result), "truncated": True}

    def close(self, standing: Standing) -> None:
        """Ends a run in which nothing more will happen."""
        call = standing.call
        if call.settled:
            end = self.ending("completed" if call.settled == "succeeded" else call.settled)
        else:
            end = self.failing()
        self.store.append(standing.run_id, [end], expected_seq=standing.run.seq)

    def withdraw_repeat(self, standing: Standing) -> None:
        data = {"reason": "nobody allowed this repeat, and the earlier call no longer stands in its way"}
        self.store.append(standing.run_id, [{"type": "run.cancelled", "data": data}], standing.run.seq)

    def note_answer(self, call: Call, answer: Answer) -> None:
        """Records a call that was not forwarded, and has no other run of its own."""
        note = {"tool": call.tool.name, "arguments": call.arguments, "why": answer.why, "see": answer.run_id}
        events = [self.opening(call), {"type": "x.mcp.not_forwarded", "data": note}]
        self.store.append(self.lone_id(call), [*events, self.ending("not forwarded")])
