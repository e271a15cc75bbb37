"""Takes hold of a run: a new one, or one that exists."""

import os
import secrets
import socket
import time
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from functools import partial
from typing import Any, TypedDict

from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.events import Budget
from firstcause.eventstore.queries import checked
from firstcause.projections.drafts import message_event, plain
from firstcause.projections.run.views import Lease
from firstcause.projections.secrets.echoes import secrets_of
from firstcause.projections.secrets.redaction import redact_text
from firstcause.recorder import assignment
from firstcause.recorder.context import CallContext
from firstcause.recorder.held_run import HeldRun
from firstcause.recorder.journal import OUTAGE_S, Hook, Journal
from firstcause.recorder.keeper import POLL_S
from firstcause.recorder.outcomes import Cancelled, Misdeclared, Paused, Suspended
from firstcause.recorder.run import AsyncRun, Opening, Run, opening_run
from firstcause.recorder.stand_in import stand_in_of
from firstcause.recorder.store import LEASE_S, Claim, Decision, LeaseTerms, RunStore, moment_of
from firstcause.recorder.tools import ToolLike, tools_by_name

Decisions = Iterable[Decision | Mapping[str, Any]]


class Options(TypedDict, total=False):
    tools: Iterable[ToolLike]
    message: Any
    """The user's message."""
    message_id: str | None
    """A known id is a retry of its message, and a new id is a new message."""
    deadline: datetime | timedelta | str | None
    budget: Budget | None
    """For a run that has none yet. Only `reopen` changes one."""
    worker: str | None
    """A name for people to read. A random suffix makes it this `Run`'s alone."""
    lease_s: float
    wait_s: float
    """How long to wait for another worker's lease to end."""
    outage_s: float
    """How long to keep sending an outcome to a store that cannot be reached."""
    on_event: Hook | None


class StartOptions(Options, total=False):
    agent: str | None
    system: Any
    labels: Mapping[str, str | int | float | bool]
    parent: Mapping[str, Any] | None


class Opener:
    def __init__(
        self,
        store: RunStore,
        run_id: str | None,
        options: Mapping[str, Any],
        *,
        known: type = StartOptions,
        parent: HeldRun | None = None,
    ) -> None:
        if unknown := options.keys() - known.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        run_id = f"run_{secrets.token_hex(8)}" if run_id is None else run_id
        assigned = assignment.current.get()
        self.is_job = assigned is not None and assigned.run_id == run_id and not assigned.runs
        self.assignment = assigned if self.is_job else parent.assignment if parent else None
        if assigned and self.is_job:
            options = {**assigned.options, **options}
        if stand_in := stand_in_of(store):
            options = stand_in.admit(run_id, options)
        self.store, self.run_id, self.options = store, run_id, options
        self.takes_queued = True
        self.own_instructions = False
        self.is_known_to_exist = False
        self.journal = Journal(store, run_id, options.get("outage_s", OUTAGE_S), options.get("on_event"))
        self.held = HeldRun(self.journal, tools_by_name(options.get("tools") or ()), parent, _open_child)
        if stand_in:
            stand_in.held = self.held
        name = options.get("worker") or f"{socket.gethostname()}:{os.getpid()}"
        self.terms = checked(
            LeaseTerms, worker=f"{name[:200]}:{secrets.token_hex(4)}", lease_s=options.get("lease_s", LEASE_S)
        )
        self.deadline = moment_of(options.get("deadline"))
        self.message, self.message_id = options.get("message"), options.get("message_id")
        if self.message_id is not None and self.message is None:
            raise Refused("invalid_request", "message_id: it needs its message")
        self.is_retry = False
        self.with_message: list[Any] = []
        """Events to store just before the message, if that is new."""
        self.specs = [tool.spec for tool in self.held.tools.values()]

    def start(self) -> HeldRun:
        given = {name: self.options.get(name) for name in ("agent", "labels", "parent", "budget")}
        given |= {"tools": self.specs, "deadline": self.deadline, "own_instructions": self.own_instructions}
        events = [{"type": "run.started", "data": {name: value for name, value in given.items() if value}}]
        if (system := self.options.get("system")) is not None:
            events.append(message_event(system, "system"))
        if self.message is not None:
            events += [*self.with_message, message_event(self.message, message_id=self.message_id)]
        batch = [plain(event) for event in events]
        lease = self.journal.retrying(lambda: self.store.begin(self.run_id, batch, self.terms))
        return self._keep(lease)

    def resume(self, decisions: Decisions, take_over: bool) -> HeldRun:
        try:
            return self._claim(decisions, take_over, self.message, reopen=True)
        except Refused as refusal:
            if "halted" in refusal.data and self.message is None and not decisions:
                raise Paused(self.run_id, [], refusal.data["halted"]) from None
            if refusal.code != "run_stopped" or not refusal.data.get("message_seq"):
                raise
            return self._stopped(refusal)

    def _claim(self, decisions: Decisions, take_over: bool, message: Any, *, reopen: bool) -> HeldRun:
        claim = checked(
            Claim,
            **self.terms.model_dump(),
            decisions=list(decisions or ()),
            message=codec.json_safe(message),
            message_id=self.message_id,
            with_message=[plain(event) for event in self.with_message],
            reopen=reopen,
            take_over=take_over,
            tools=self.specs,
            deadline=self.deadline,
            budget=self.options.get("budget"),
            system=codec.json_safe(self.options.get("system")),
            if_ready=self.is_job,
            shares_worker=bool(self.assignment and not self.assignment.is_alone),
            takes_queued=self.takes_queued,
            own_instructions=self.own_instructions,
        )
        give_up_at = time.monotonic() + self.options.get("wait_s", 0)
        while True:
            if self.journal.is_heard:
                self.journal.reported_seq = self.journal.retrying(lambda: self.store.run(self.run_id)).seq
            try:
                lease = self.journal.retrying(lambda: self.store.claim(self.run_id, claim))
                break
            except Refused as refusal:
                if refusal.code != "run_held" or time.monotonic() >= give_up_at:
                    raise
            time.sleep(POLL_S)
        self.is_retry = lease.is_retry
        return self._keep(lease)

    def start_or_resume(self, decisions: Decisions, take_over: bool, *, delivers: bool = False) -> HeldRun:
        """On a run that exists, the message counts only if it has an id or the caller `delivers` it."""
        decisions = list(decisions or ())
        try:
            if not (decisions or self.is_job or self.is_known_to_exist):
                return self.start()
        except Refused as refusal:
            if not refusal.data.get("exists"):
                raise
        message = self.message if delivers or self.message_id else None
        try:
            return self._claim(decisions, take_over, message, reopen=False)
        except Refused as refusal:
            if refusal.code == "run_stopped" and not isinstance(refusal, Suspended):
                return self._stopped(refusal)
            self.is_retry = bool(refusal.data.get("message_seq"))
            if "halted" in refusal.data and not decisions and (message is None or self.is_retry):
                raise Paused(self.run_id, [], refusal.data["halted"]) from None
            # `Paused` would pass for an acknowledgement of a message or of decisions that were not stored.
            if refusal.code == "decision_required" and not decisions and (message is None or self.is_retry):
                waiting = [each for each in self.journal.state().next if each.action == "await_decision"]
                if waiting:
                    raise Paused(self.run_id, waiting) from None
                return self.start_or_resume((), take_over, delivers=delivers)  # decided just now
            raise

    def _stopped(self, refusal: Refused) -> HeldRun:
        """A completed run, with nothing to do. Raises for a cancelled one."""
        state = self.journal.state()
        if refusal.data.get("status") == "cancelled":
            raise Cancelled(self.run_id, redact_text(state.stop_reason or "user"), on_opening=True) from None
        self.journal.epoch = state.epoch
        self.held.retried_seq = refusal.data.get("message_seq")
        self.is_retry = bool(self.held.retried_seq)
        self.held.was_complete = self.held.closed = True
        return self.held

    def _keep(self, lease: Lease) -> HeldRun:
        held = self.held
        self.journal.epoch, held.lease_s = lease.epoch, lease.lease_s
        held.deadline, held.parent_deadline = lease.deadline, lease.parent_deadline
        held.in_fork = lease.in_fork
        self.journal.fold_from_the_start(lease.events)
        for each in lease.settling:
            held.first_seen[each.step, each.tool_call_id, each.attempt] = time.monotonic() - each.seconds
        held.assignment = self.assignment
        held.keep()
        try:
            if self.assignment:
                self.assignment.add(held, lease)
                held.check()
            self.journal.reported_seq = self.journal.reported_seq if self.journal.is_heard else lease.seq
            self.journal.report([])
        except BaseException:
            held.stays_ready = True
            held.close()
            raise
        return held


def _open_child(
    call: CallContext, name: str, options: StartOptions, is_async: bool
) -> Run | Opening[AsyncRun]:
    take = partial(child_of, call, name)
    return opening_run(call.held.store, take, options) if is_async else Run(take(options))


def child_of(call: CallContext, name: str, options: StartOptions) -> HeldRun:
    """Only the parent's worker runs the child, so whoever else holds it has lost the parent."""
    parent = call.held
    parent.refresh()
    _check_it_can_run_again(call)
    link = {"run_id": call.run_id, "step": call.step, "tool_call_id": call.tool_call_id}
    given = {"lease_s": parent.lease_s, **options, "parent": link}
    _follow_the_parent(parent, call.child_id(name))
    opener = Opener(parent.store, call.child_id(name), given, parent=parent)
    opener.journal.secrets = [*parent.journal.secrets, *secrets_of(call.arguments)]
    return opener.start_or_resume((), take_over=True)


def _follow_the_parent(parent: HeldRun, child_id: str) -> None:
    """A child shares its parent's cancellations, also one that never reached it, and goes on with it."""
    store, ask = parent.store, parent.journal.retrying
    cancelled = parent.journal.newest("run.cancelled")
    if cancelled is None:
        return
    try:
        child = ask(lambda: store.run(child_id))
    except Refused as refusal:
        if refusal.code != "not_found":
            raise
        return
    if child.status in ("running", "waiting") and child.updated_at < cancelled.recorded_at:
        missed = plain({"type": "run.cancelled", "data": cancelled.data | {"with_parent": True}})
        ask(lambda: store.append(child_id, [missed]))
    if ask(lambda: store.state(child_id)).cancellation == "with_parent":
        reopened = plain({"type": "run.reopened", "data": {"reason": "its parent went on"}})
        ask(lambda: store.append(child_id, [reopened]))


def _check_it_can_run_again(call: CallContext) -> None:
    """A child goes on only when its tool is called again, and that would repeat whatever else the tool does.

    A framework's tool is let be: there any agent that it runs becomes a child, without its author asking.
    """
    tool = call.held.tools.get(call.tool or "")
    if tool is None or tool.function is None or tool.receipt:
        return
    if call.held.journal.call(call.tool_call_id, call.step).effect == "write":
        raise Misdeclared(
            "invalid_request",
            f"tool {tool.name} is a write, so its child run could not go on after a pause or a crash: "
            'declare it effect="idempotent_write" if all else in it is safe to repeat, and start a new run',
        )
