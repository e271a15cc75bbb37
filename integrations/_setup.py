"""Takes a run for one call of a framework, with that call's message or decisions."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, Unpack

from firstcause import AsyncStore, Paused, Refused, Run, State, Store, Tool
from firstcause.eventstore.events import new_event_id
from firstcause.integrations._nesting import Nest
from firstcause.integrations._past import EARLIER, WITH_DECISION, Past
from firstcause.integrations._pauses import children_of
from firstcause.integrations._taken import Taken
from firstcause.projections.drafts import message_event
from firstcause.projections.run.views import Next
from firstcause.recorder.awaiting import to_the_end
from firstcause.recorder.calls import RUNNABLE
from firstcause.recorder.keeper import POLL_S
from firstcause.recorder.opening import Opener, Options, StartOptions
from firstcause.recorder.tools import ToolLike, tools_by_name


@dataclass
class Wish:
    """What one call of a framework asks of a run."""

    agent: str | None = None
    tools: list[Tool] = field(default_factory=list)
    system: str | None = None
    message: Any = None
    message_id: str | None = None
    implied_id: Callable[[Past], str | None] = lambda _: None
    """For a message that was given no id."""
    earlier: list[Any] = field(default_factory=list)
    """Kept only if this call starts the run."""
    with_message: list[dict[str, Any]] = field(default_factory=list)
    """Events to store with the message, if that is new."""
    decisions: Callable[[Past], list[dict[str, Any]]] = lambda _: []
    with_decisions: list[dict[str, Any]] = field(default_factory=list)
    """Events to store with the decisions, if those are new. `Past.sent` reads them."""


class Setup:
    """What the user told an integration."""

    def __init__(
        self, store: Store | AsyncStore, approver: Store | AsyncStore | None, **options: Unpack[StartOptions]
    ) -> None:
        if fixed := options.keys() & {"message", "message_id", "system"}:
            raise TypeError(f"unexpected keyword argument {min(fixed)!r}")
        self.store = store.sync if isinstance(store, AsyncStore) else store
        self.approver = approver.sync if isinstance(approver, AsyncStore) else approver
        given: Iterable[ToolLike] = options.pop("tools", ())
        self.tools = tools_by_name(given)
        self.options: dict[str, Any] = dict(options)

    def declare(self, found: Mapping[str, Mapping[str, Any]]) -> list[Tool]:
        """What the framework knows of its tools, with the user's own declarations laid over it."""
        tools = dict(self.tools)
        for name, known in found.items():
            own = tools.get(name)
            declared = own.spec.model_dump(exclude_unset=True) if own else {"name": name}
            if declared.get("on_error") == "fail-run":  # a `Tool` says so even when the user did not
                del declared["on_error"]
            merged = Tool(**{**known, **declared})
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

    def open_a_turn(self, past: Past, wish: Wish) -> None:
        """After a completed run, for what may be its last request again: that turn's writes still count."""
        last = past.events[-1]
        events = [*wish.with_message, message_event(wish.message, repeats=True)]
        try:
            self.store.append(last.run_id, events, expected_seq=past.seq)
        except Refused as refusal:
            if refusal.code != "seq_conflict":
                raise
            raise Refused("run_held", f"another worker has changed run {last.run_id} meanwhile") from None

    async def take_async(self, run_id: str | Nest, wish: Wish) -> Taken:
        return await to_the_end(partial(self.take, run_id, wish), undo=lambda taken: taken.let_go())

    def take(self, run_id: str | Nest, wish: Wish) -> Taken:
        options = {"agent": wish.agent, **self.options, "tools": wish.tools, "system": wish.system}
        give_up_at = time.monotonic() + options.pop("wait_s", 0)
        while True:
            try:
                if not isinstance(run_id, Nest):
                    return self._open(run_id, wish, options)
                inherited = {key: options[key] for key in options.keys() - {"parent", "deadline"}}
                inherited["agent"] = wish.agent
                return self._prepared(run_id.call.child(run_id.name_for(wish.agent), **inherited), wish, None)
            except Refused as refusal:
                # The wish is judged afresh each time: the holder may have been granting the same one.
                if refusal.code != "run_held" or time.monotonic() >= give_up_at:
                    raise
                time.sleep(POLL_S)

    def past_of(self, run_id: str) -> Past:
        try:
            return Past(self.store.events(run_id, exact=True))
        except Refused as refusal:
            if refusal.code != "not_found":
                raise
            return Past([])

    def _open(self, run_id: str, wish: Wish, options: dict[str, Any]) -> Taken:
        past = self.past_of(run_id)
        if past.message is None and wish.message is None:
            raise Refused("not_found", f"there is no run {run_id} to go on with, and no message to start it")
        if wish.message_id is None:
            wish = replace(wish, message_id=wish.implied_id(past))
        decisions = wish.decisions(past)
        is_other = wish.message is not None and not past.may_hold(wish.message, wish.message_id)
        if past.events and (decisions or is_other) and not _is_cancelled(state := self.store.state(run_id)):
            due = [each for each in state.next if each.tool_call_id]
            if is_other:
                self._check_nothing_is_dropped(run_id, due, decisions)
            else:
                self._decide_all(run_id, due, decisions, wish.with_decisions, options)
        # Decisions go with the turn that asked for them, whatever message is sent along.
        delivers = wish.message is not None and (is_other or not decisions)
        said = {"message": wish.message, "message_id": wish.message_id} if delivers else {}
        opener = Opener(self.store, run_id, options | said)
        opener.with_message = _before_the_message(wish, past)
        try:
            run = Run(opener.start_or_resume((), take_over=False, delivers=True))
        except Paused as paused:
            return Taken(
                self, run_id, None, self.past_of(run_id), paused.calls, is_retry=wish.message is not None
            )
        return self._prepared(run, wish, opener.is_retry or (wish.message is not None and not delivers))

    def _decide_all(
        self, run_id: str, due: list[Next], decisions: list[Any], along: list[Any], options: dict[str, Any]
    ) -> None:
        decided = {(each["step"], each["tool_call_id"]) for each in decisions}
        waiting = {(each.step, each.tool_call_id) for each in due if each.action == "await_decision"}
        if waiting - decided:
            resuming: Any = {key: options[key] for key in options.keys() & Options.__annotations__.keys()}
            self.store.resume(run_id, **resuming).close()  # which refuses, and logs that it did
        new = next((each for each in decisions if (each["step"], each["tool_call_id"]) in waiting), None)
        if along and new:
            # An approver may store nothing but decisions. So these go first, and count once theirs follows.
            link = {WITH_DECISION: new.setdefault("id", new_event_id())}
            self.store.append(run_id, [each | {"data": each["data"] | link} for each in along])
        self.decide(run_id, decisions)

    def _check_nothing_is_dropped(self, run_id: str, due: list[Next], decisions: list[Any]) -> None:
        """The model would move on, past a call that a person has allowed or has yet to decide."""
        if not (dropped := due[0] if due and decisions else self._dropped_from(run_id, due)):
            return
        if self.store.run(run_id).held:
            raise Refused("run_held", f"another worker has run {run_id}")
        call = f"call {dropped.tool_call_id} ({dropped.tool})"
        if dropped.action == "await_decision" and not decisions:
            raise Refused("decision_required", f"{call} of a sub-agent of run {run_id} waits for a decision")
        raise Refused(
            "invalid_request", f"{call} is not done: go on with run {run_id} without a message first"
        )

    def _dropped_from(self, run_id: str, due: list[Next]) -> Next | None:
        """The store itself refuses a message while one of the run's own calls waits for a decision."""
        for each in due:
            call = self.store.call(run_id, each.tool_call_id or "", each.step)
            if call.decision == "approve" and (each.action in RUNNABLE or call.outcome_unknown):
                return each
        for child in children_of(self.store, run_id, due):
            below = [each for each in self.store.state(child).next if each.tool_call_id]
            waiting = next((each for each in below if each.action == "await_decision"), None)
            if dropped := waiting or self._dropped_from(child, below):
                return dropped
        return None

    def _prepared(self, run: Run, wish: Wish, is_retry: bool | None) -> Taken:
        """`is_retry` is None for a child run, which gets its message here."""
        store = run.store
        try:
            if not run.was_complete and (waiting := run.settle()):
                raise Paused(run.run_id, waiting)
            past = Past(store.events(run.run_id, exact=True))
            is_retry = past.message is not None if is_retry is None else is_retry
            if past.message is None:
                # In one batch, so that no crash leaves the message without what came before it.
                run.append([*_before_the_message(wish, past), message_event(wish.message)])
                past = Past(store.events(run.run_id, exact=True))
        except BaseException as error:
            run.leave(error)
            raise
        return Taken(self, run.run_id, None if run.was_complete else run.aio, past, is_retry=is_retry)


def _before_the_message(wish: Wish, past: Past) -> list[dict[str, Any]]:
    is_first = past.message is None and wish.earlier
    return [*([{"type": EARLIER, "data": {"items": wish.earlier}}] if is_first else []), *wish.with_message]


def _is_cancelled(state: State) -> bool:
    is_late = (
        state.status != "completed" and state.deadline is not None and state.deadline <= datetime.now(UTC)
    )
    return is_late or state.cancellation is not None


@contextmanager
def _naming_the_approver() -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        if refusal.data.get("needs") != "decide":
            raise
        advice = "; give the integration approver=firstcause.open(url, token=<an approver's token>)"
        raise Refused(refusal.code, refusal.detail + advice, refusal.data) from None
