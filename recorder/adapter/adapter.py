"""An integration's store, tools and options."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any, Unpack

from firstcause.eventstore.errors import Refused
from firstcause.projections.drafts import message_event
from firstcause.recorder import stand_in
from firstcause.recorder.adapter.invocation import Invocation
from firstcause.recorder.adapter.run_log import RunLog
from firstcause.recorder.opening import StartOptions
from firstcause.recorder.store import AnyStore, RunStore, blocking_store
from firstcause.recorder.tools import Tool, ToolLike, tool_from, tools_by_name


class Adapter:
    """What the user told an integration. It serves any number of runs, on any threads.

    `approver` is the same remote store, opened with a token that may record decisions. The other options are
    those of `store.start`.
    """

    can_be_replayed = False
    """Set by an integration that takes `AsyncModelCall.recorded`, and runs no tool but through `guard`."""
    sends_own_instructions = True
    """Cleared by an integration that sends the log's system prompt. Only then can a fork be given another."""

    def __init__(
        self, store: AnyStore, approver: AnyStore | None = None, **options: Unpack[StartOptions]
    ) -> None:
        if fixed := options.keys() & {"message", "message_id", "system"}:
            raise TypeError(f"unexpected keyword argument {min(fixed)!r}")
        self._store = blocking_store(store)
        self._approver = None if approver is None else blocking_store(approver)
        given: Iterable[ToolLike] = options.pop("tools", ())
        self.tools = tools_by_name(given)
        self.options: dict[str, Any] = dict(options)

    @property
    def store(self) -> RunStore:
        """During a replay, that is the replay's own."""
        replaying = stand_in.current.get()
        return replaying.store if replaying else self._store

    @property
    def approver(self) -> RunStore | None:
        return None if self.is_in_a_replay else self._approver

    def join_a_replay(self) -> None:
        """Stops a replay that this integration cannot serve. Taking a run does this, if nothing has yet."""
        if not self.can_be_replayed:
            self.refuse_a_replay("the integration of its framework has no replay")
        if replaying := stand_in.current.get():
            replaying.has_adapter = True

    def refuse_a_replay(self, reason: str) -> None:
        """Before anything that could act unguarded. Outside a replay it does nothing."""
        if replaying := stand_in.current.get():
            replaying.give_up(reason)

    @property
    def is_in_a_replay(self) -> bool:
        return stand_in.current.get() is not None

    def declare(self, found: Mapping[str, Mapping[str, Any]]) -> list[Tool]:
        """What the framework knows of its tools, with the user's own declarations laid over it."""
        tools = dict(self.tools)
        for name, known in found.items():
            own = tools.get(name)
            declared = own.spec.model_dump(exclude_unset=True) if own else {"name": name}
            if declared.get("on_error") == "fail-run":  # a `Tool` says so even when the user did not
                del declared["on_error"]
            merged = tool_from({**known, **declared})
            # A copy keeps what no spec can hold: the receipt, and an approval rule that is a function.
            tool = tools[name] = copy(own or merged)
            tool.spec, tool.function = merged.spec, None
        return list(tools.values())

    def decide(self, run_id: str, decisions: Sequence[Mapping[str, Any]]) -> None:
        """Records all of them, or none."""
        events = []
        for decision in decisions:
            data = dict(decision)
            call = {name: data.pop(name, None) for name in ("tool_call_id", "step")}
            events.append({"id": data.pop("id", None), "type": "decision.recorded", **call, "data": data})
        with _naming_the_approver():
            (self.approver or self.store).append(run_id, events)

    def open_a_turn(self, log: RunLog, invocation: Invocation) -> None:
        """After a completed run, for what may be its last request again: that turn's writes still count."""
        last = log.events[-1]
        events = [*invocation.with_message, message_event(invocation.message, repeats=True)]
        try:
            self.store.append(last.run_id, events, expected_seq=log.seq)
        except Refused as refusal:
            if refusal.code != "seq_conflict":
                raise
            raise Refused("run_held", f"another worker has changed run {last.run_id} meanwhile") from None

    def log_of(self, run_id: str, known: RunLog | None = None) -> RunLog:
        """Empty if there is no such run. Of a `known` log, only what has been added since is read."""
        try:
            return RunLog.read(self.store, run_id, known)
        except Refused as refusal:
            if refusal.code != "not_found":
                raise
            return RunLog([])


@contextmanager
def _naming_the_approver() -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        if refusal.data.get("needs") != "decide":
            raise
        advice = "; give the integration approver=firstcause.open(url, token=<an approver's token>)"
        raise Refused(refusal.code, refusal.detail + advice, refusal.data) from None
