"""What both kinds of replay share: a scratch copy of the run, the calls of the handler, and the verdict."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any, NoReturn

from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.events import Budget
from firstcause.eventstore.signals import Classification
from firstcause.eventstore.stored import Event
from firstcause.projections.classification import signal_of, split_error
from firstcause.projections.drafts import message_event, present
from firstcause.projections.policy import RecordedPolicy
from firstcause.projections.run.calls import Call
from firstcause.projections.run.views import CallState, State
from firstcause.projections.secrets.echoes import secrets_of, without_echoes
from firstcause.projections.secrets.redaction import mask
from firstcause.recorder.held_run import HeldRun
from firstcause.recorder.opening import Opener
from firstcause.recorder.outcomes import Stopped, Suspended
from firstcause.recorder.replay.script import Arrival, RecordedCall, Script, call_in
from firstcause.recorder.replay.views import Divergence, Kind, Replay
from firstcause.recorder.replica import Replica
from firstcause.recorder.run import Run
from firstcause.recorder.store import LONGEST_LEASE_S, RunStore
from firstcause.recorder.worker.job import Agent, TakesTurns, Turn, given_output, not_a_coroutine

Await = Callable[[Coroutine[Any, Any, Any]], Any]

# The others would tell somebody, or make the replay depend on the clock.
_KEPT_OPTIONS = ("tools", "system", "message", "message_id")
_OF_THE_REAL_RUN = ("seen_seq", "deadline", "budget")


class Player(ABC):
    """A `StandIn`. It plays the world around the code too: the user, the approvers and the worker."""

    is_live = False

    def __init__(self, script: Script, store: RunStore, agent: Agent, wait_for: Await) -> None:
        self.script, self.store, self.run_id = script, store, script.run_id
        self._agent, self._wait_for = agent, wait_for
        self.has_adapter = False
        self.held: Any = None
        self.divergence: Divergence | None = None
        self.attempts = 0
        self.lock = threading.RLock()
        """Calls may run side by side."""
        self._obstacle: Refused | None = None
        self._message: Event | None = None
        self._replica: Replica | None = None
        """Of the last hold, so that the next need not fold the whole run again."""
        self._said = self._counted_seq = 0

    def play(self) -> Replay:
        self._start()
        try:
            with suppress(Suspended):
                self._play()
        finally:
            if self.held:
                self.held.close()
        if self._obstacle:
            raise self._obstacle
        completed = self.newest("run.completed")
        return Replay(
            run_id=self.run_id,
            matches=self.divergence is None,
            divergence=self.divergence,
            requests=sum(1 for _ in self.store.events(self.run_id, type="model.requested")),
            attempts=self.attempts,
            output=mask(completed and completed.data.get("output")),
            recorded_output=mask(self.script.output),
        )

    @abstractmethod
    def _play(self) -> None: ...

    @abstractmethod
    def _most_steps(self) -> int | None: ...

    @abstractmethod
    def _completes(self) -> bool:
        """Whether a handler that returns has ended the run, as under a `Worker`."""

    @abstractmethod
    def _recorded_call(self, step: int | None, tool_call_id: str) -> RecordedCall | None: ...

    def _start(self) -> None:
        started, steps = self.script.started.data, self._most_steps()
        data = present(agent=started.get("agent"), labels=started.get("labels"))
        events = [{"type": "run.started", "data": data | present(budget=steps and Budget(steps=steps))}]
        options = self._agent.options
        if "system" in options:
            events += [message_event(options["system"], "system")] * (options["system"] is not None)
        elif not isinstance(self._agent.handler, TakesTurns):
            events += [message_event(each, "system") for each in self.script.system]
        self.store.append(self.run_id, events)

    # The scratch run

    @property
    def state(self) -> State:
        return self.store.state(self.run_id)

    def newest(self, type: str, **query: Any) -> Event | None:
        return next(self.store.events(self.run_id, type=type, last=1, exact=True, **query), None)

    def call_now(self, step: int | None, tool_call_id: str) -> dict[str, Any]:
        journal = self.held.journal
        call: Call | CallState | None = None
        if not self.held.closed:  # the attempt that has just started brought its replica up to date
            with journal.replica() as replica:
                call = replica.state.find(tool_call_id, step)
        call = call or journal.call(tool_call_id, step)
        return call_in(journal.at(call.named_seq), call.tool, tool_call_id)

    def force(self, step: int | None, tool_call_id: str | None, verdict: Classification | None) -> None:
        """The next such failure gets its recorded classification, which read what a record may lack."""
        policy = self.store.policy
        assert isinstance(policy, RecordedPolicy)
        policy.expect(step, tool_call_id, verdict and verdict.model_copy(update={"wait_s": None}))

    def deliver(self, arrival: Arrival) -> bool:
        """Whether the run took it. What it refuses shows as a divergence where it matters."""
        event = arrival.event
        if arrival.ordinal:
            if self._user_messages() >= arrival.ordinal:
                return False
            if isinstance(self._agent.handler, TakesTurns):  # a framework must be given its message
                earlier, self._message = self._message, event
                return self.append(earlier) if earlier else True
        return self.append(event)

    def _user_messages(self) -> int:
        for event in self.store.events(self.run_id, type="message.added", after_seq=self._counted_seq):
            self._counted_seq = event.seq
            self._said += event.facts["role"] == "user"
        return self._said

    def append(self, event: Event, **changes: Any) -> bool:
        if event.type == "write.inherited":  # which only a fork's store can write
            naming = {name: event.data[name] for name in ("name", "arguments") if name in event.data}
            self.append(event.model_copy(update={"type": "approval.requested", "data": naming}), **changes)
            supplied = {"decision": "supply", "result": event.data.get("result")}
            event = event.model_copy(update={"type": "decision.recorded", "data": supplied})
        data = {name: value for name, value in event.data.items() if name not in _OF_THE_REAL_RUN}
        if "seen_seq" in event.data:  # the scratch run numbers its events differently
            data["seen_seq"] = self.state.seq
        sent = present(type=event.type, step=event.step, tool_call_id=event.tool_call_id, data=data)
        if event.type == "message.added":
            sent = present(id=event.id, type=event.type, data=data)
        elif event.type == "error.reclassified":
            error = self.script.at(event.facts["error_seq"])
            copy = self.newest(error.type, step=error.step, tool_call_id=error.tool_call_id)
            sent = present(type=event.type, data=data, caused_by=copy and copy.id)
        try:
            self.store.append(self.run_id, [sent | changes])
        except Refused:
            return False
        return True

    # The handler

    def call_the_handler(self) -> Exception | None:
        """Returns what it raised, unless that is one of the ways in which a run stops."""
        error = None
        try:
            self._call()
        except (Stopped, Suspended):
            pass
        except Exception as raised:
            error = raised
        if self.held:
            self.held.close()
        self.check_goes_on()
        return error

    def _call(self) -> None:
        handler = self._agent.handler
        if isinstance(handler, TakesTurns):
            message, self._message = self._message, None
            turn = Turn(self.run_id)
            if message:
                turn = Turn(self.run_id, message.data["content"], message.id)
                queued = {"message_id": turn.message_id, "content": turn.message}
                self.store.append(self.run_id, [{"type": "message.queued", "data": queued}])
            taken = handler.take_turn(turn)
            if self._agent.is_async:
                self._wait_for(taken)
            return
        try:
            tools = {"tools": self._agent.options.get("tools")}
            held = Opener(self.store, self.run_id, tools).resume((), take_over=True)
        except Refused as refusal:
            if refusal.code in ("run_stopped", "decision_required"):
                return
            raise
        held.journal.hand_on = self._keep
        replica, self._replica = self._replica, None
        if replica:
            held.journal.fold_on(replica)
        self._work_on(held, handler)

    def _keep(self, replica: Replica | None) -> None:
        self._replica = replica or self._replica

    def _work_on(self, held: HeldRun, handler: Callable[..., Any]) -> None:
        with Run(held) as run:
            is_async = self._agent.is_async
            output = self._wait_for(handler(run.aio)) if is_async else not_a_coroutine(handler(run))
            if not run.closed and self._completes():
                run.complete(*given_output(output))

    # Stopping

    def check_goes_on(self) -> None:
        if self.divergence or self._obstacle:
            raise Suspended(self.run_id)

    def diverge(self, kind: Kind, step: int | None, detail: str, recorded: Any, replayed: Any) -> NoReturn:
        self.divergence = self.divergence or Divergence(
            kind=kind,
            step=step or 0,
            detail=mask(detail),
            recorded=mask(codec.json_safe(recorded)),
            replayed=mask(codec.json_safe(replayed)),
        )
        self._stop()

    def give_up(self, reason: str) -> NoReturn:
        self._obstacle = self._obstacle or Refused(
            "invalid_request", f"run {self.run_id} cannot be replayed: {reason}"
        )
        self._stop()

    def _stop(self) -> NoReturn:
        if self.held:
            self.held.is_suspended = True  # so that code which catches this can begin nothing more
        raise Suspended(self.run_id)

    def how_it_stopped(self, error: Exception | None) -> dict[str, Any]:
        if error is not None:
            return {"raised": type(error).__name__, "message": self._message_of(error)}
        state = self.state
        if state.status in ("completed", "failed") and (ending := self.newest(f"run.{state.status}")):
            return ending_in(ending)
        return present(status=state.status, halted=state.halted)

    def has_failed_as(self, recorded: Event, error: Exception | None) -> bool:
        now = [self.how_it_stopped(None), *([{"exception": signal_of(error).exception}] if error else [])]
        return _kind_of(ending_in(recorded)) in map(_kind_of, now)

    def _message_of(self, error: Exception) -> Any:
        """As a store would keep it. The code has seen the exact arguments, and its error may quote them."""
        calls = [[call.asked, call.ran] for call in self.script.calls.values()]
        shown, _ = split_error(codec.json_safe(signal_of(error).model_dump(exclude_none=True)))
        return without_echoes(shown.get("message"), secrets_of(calls))

    # The rest of `StandIn`

    def admit(self, run_id: str, options: Mapping[str, Any]) -> Mapping[str, Any]:
        if run_id != self.run_id:
            self.give_up("its code opens another run, of which the record knows nothing")
        return {name: options[name] for name in _KEPT_OPTIONS if name in options} | {
            "lease_s": LONGEST_LEASE_S
        }

    def is_next(self, intent: Mapping[str, Any]) -> bool:
        return False

    def take_notes(self, step: int | None, tool_call_id: str, type: str) -> list[Event]:
        with self.lock:
            if (call := self._recorded_call(step, tool_call_id)) is None:
                return []
            taken = [note for note in call.notes if note.type == type]
            call.notes = [note for note in call.notes if note.type != type]
            return taken


def _kind_of(ending: Mapping[str, Any]) -> tuple[Any, ...]:
    """What tells two failures apart. A message does not, since it often holds a time or an id."""
    names = ("exception",) if "exception" in ending else ("status", "code", "stop_reason")
    return tuple(map(ending.get, names))


def ending_in(event: Event) -> dict[str, Any]:
    if event.type == "run.completed":
        return {"status": "completed", "output": event.data.get("output")}
    error = event.data.get("error") or {}
    shown = {name: error.get(name) for name in ("exception", "code", "message")}
    return present(status="failed", stop_reason=event.data.get("stop_reason"), **shown)
