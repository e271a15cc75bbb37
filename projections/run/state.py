"""A run's working state. It holds what is open, so its size does not grow with the run."""

from dataclasses import dataclass, field
from typing import Any

from firstcause.eventstore.events import HaltReason, Mode, ToolGuards
from firstcause.eventstore.signals import Action, Effect
from firstcause.projections.run.calls import Call, Calls
from firstcause.projections.run.views import Cancellation, Status

STRICTNESS: dict[Effect, int] = {"read": 0, "idempotent_write": 1, "write": 2}


@dataclass(slots=True)
class RunState:
    run_id: str
    seq: int = 0
    agent: str | None = None
    mode: Mode = "guarded"
    parent: dict[str, Any] | None = None
    tools: dict[str, ToolGuards] = field(default_factory=dict)
    tools_wording: str | None = None
    declared_at: dict[str, int] = field(default_factory=dict)
    """By tool, the seq of the event that holds its newest declaration."""
    deadline: int | None = None
    started_at: int = 0
    updated_at: int = 0

    phase: Status = "running"
    """The status by the `run.*` events alone."""
    stop_reason: str | None = None
    """Only if it is a code. Free text is content, and is read from the event at `stop_seq`."""
    stop_seq: int = 0
    cancellation: Cancellation | None = None
    """One that stands. Ctrl-C's does not: running the program again goes on."""
    epoch: int = 0
    worker: str | None = None

    step: int = 0
    responded: bool = False
    """The current step has its response."""
    requested: bool = False
    requested_seq: int = 0
    request_dropped: bool = False
    """A new message followed a cancellation that the open request came before, so its calls never start."""
    named_step: int = -1
    """The newest step that has a call."""
    in_step_order: bool = True
    """No response or call has come for a step that was already over, or after a message that it never saw."""
    wants_model: bool = True
    unseen_message: bool = False
    """A message came after the open request, so its response does not answer it."""
    user_seq: int = 0
    user_messages: int = 0
    system_seq: int = 0
    """The newest system message."""
    request_seq: int = 0
    """The newest user's message that is surely a new request. Equal writes since then are duplicates."""
    next_turn: bool = False
    """A user's message has come that no model request has seen."""
    outside_message: bool = False
    """That message is not the worker's own, so completing the run does not answer it."""
    between_turns: bool = False
    """No worker has taken it since it completed."""
    provider: str | None = None
    model: str | None = None
    model_failures: int = 0
    model_action: Action | None = None
    model_error_seq: int = 0
    model_not_before: int | None = None
    input_tokens: int = 0
    output_tokens: int = 0

    guards_undeclared: bool = False
    """False until a run of the stored format 0001 is resumed: its undeclared tools could repeat unasked."""
    last_write: str | None = None
    """The identity of the write that started last."""
    recent_settings: list[list[str]] = field(default_factory=list)
    """The identity and the target of the writes that seem to set a value, in the order of their starts."""
    refused_writes: dict[str, list[Any]] = field(default_factory=dict)
    """By identity, the step and id of each write that was refused since `request_seq`."""
    repeated_writes: list[list[Any]] = field(default_factory=list)
    """The step and id of each write that took effect twice, until a person has seen to it."""
    cut_off_writes: list[list[Any]] = field(default_factory=list)
    """The step, id, attempt and worker of the newest few writes whose worker was lost while it ran them."""
    asked_at: int = 0
    """The time of the newest event that can raise a question for a person."""

    queued: list[list[Any]] = field(default_factory=list)
    """The seq and `message_id` of each message that waits for its turn, the oldest first."""
    ready_since: int = 0
    """When it last came to have work for a worker."""
    for_workers: bool = True
    assigned: bool = False
    """A `Worker` took it last."""
    parked: bool = False
    parked_until: int | None = None
    parked_for_person: bool = False
    nudged: bool = False
    """Somebody else has acted on it since its worker took it, so that worker's reason to park may be gone."""
    crashes: int = 0
    """How often its worker has died since it last made progress."""
    has_approval_timeouts: bool = False

    halted: HaltReason | None = None
    budget: dict[str, int] = field(default_factory=dict)
    allowance: dict[str, int] = field(default_factory=dict)
    """The budget that was last given. Reopening without a new one adds as much again."""
    steps: int = 0
    cost: int = 0
    """In billionths of a dollar, of the responses that a budget in dollars covered."""
    priced: bool = False
    unpriced: bool = False
    undercounted: bool = False
    """It has requests that version 0.1.0 counted, so its tokens must be counted again to be shown."""
    turn_steps: int = 0
    same_failures: dict[str, list[Any]] = field(default_factory=dict)
    """By a call's fingerprint: that of its newest error, how many steps of this turn had it, the last."""

    compacted_seq: int = 0
    """The newest compaction."""
    from_step: int = 0
    """The first step that no summary has replaced."""
    spared_steps: list[int] = field(default_factory=list)
    """Earlier ones that the model still sees: a call was open, or has had news since the summary."""
    steps_with_news: list[int] = field(default_factory=list)
    """Those that have had news since the model was last asked, which a summary in the making may lack."""

    forked_from: str | None = None
    forked_to: str | None = None
    """The fork that has taken its place. It is then closed for good."""
    fork_id: str | None = None
    """The fork whose known writes bind it: this run itself, or the one at the top."""
    family_id: str | None = None
    generation: int | None = None
    """Of a fork: the first run of its family, and how many forks that has had with this one."""
    fork_seq: int = 0
    """Where its copied history ends."""

    errors: int = 0
    first_early_error: int = 0
    """The seq of the first error that may quote arguments which came later, or are yet to come."""
    erased: bool = False
    legal_hold: bool = False
    newer_event: str | None = None
    """The type of an event that only a newer release understands."""
    calls: Calls = field(default_factory=Calls)

    @property
    def guarded(self) -> bool:
        return self.mode == "guarded"

    @property
    def status(self) -> Status:
        return "waiting" if self.phase == "running" and (self.calls.waiting or self.halted) else self.phase

    @property
    def is_run_by_a_call(self) -> bool:
        """Such a child goes on only when its parent's worker calls the tool again."""
        return bool(self.parent and self.parent.get("tool_call_id"))

    @property
    def step_to_request(self) -> int:
        return self.step + 1 if self.responded else self.step

    def first_step_to_keep(self, keep_steps: int) -> int:
        """For a compaction. What a summary has replaced stays replaced."""
        step = self.step_to_request - keep_steps
        if any(call.step == self.step for call in self.calls.open()):
            step = min(step, self.step)
        return max(step, self.from_step)

    def spec(self, tool: str | None) -> ToolGuards:
        return self.tools.get(tool or "", {})

    def effect_of(self, tool: str | None) -> Effect:
        return self.spec(tool).get("effect", "write")

    def find(self, call_id: str | None, step: int | None) -> Call | None:
        return None if call_id is None else self.calls.find(call_id, step, newest_step=self.step)

    def is_past_deadline(self, now: int) -> bool:
        return self.deadline is not None and now >= self.deadline

    def writes_once(self, tool: str | None) -> bool:
        """Whether a second equal call of this tool in one turn needs a decision."""
        spec = self.spec(tool)
        is_write = spec.get("effect") == "write" if spec else self.guards_undeclared
        return self.guarded and is_write and not spec.get("repeatable")

    def earlier_success(self, call: Call, identity: str) -> Call | None:
        """A model that asks twice for the same write in one turn has usually lost track of the first."""
        other = self.calls.last_claim(identity) if self.writes_once(call.tool) else None
        return other if other and other.key != call.key and other.claimed_seq > self.request_seq else None
