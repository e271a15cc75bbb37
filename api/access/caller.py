"""The store as the holder of one token may use it."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from firstcause.api.access.tokens import Token
from firstcause.api.local.appends import Append, commit
from firstcause.api.local.store import LocalStore
from firstcause.api.operations import Operation
from firstcause.api.pages import PAGE
from firstcause.api.roles import GRANTS, IN_WORDS, Permission, permission_to_append, roles_that_may
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.queries import EventQuery, Page
from firstcause.eventstore.stored import Event
from firstcause.projections.drafts import Draft, draft_all
from firstcause.projections.providers import provider_of_format
from firstcause.projections.run.views import Fork, ForkRequest, Lease, RunQuery, RunSummary, State
from firstcause.projections.secrets.redaction import mask
from firstcause.recorder.store import Claim, LeaseTerms

TAKES_DECISION = ("await_decision", "human", "request_access")


class Caller:
    """Has a method of an operation's name wherever the role's part depends on the content."""

    def __init__(self, store: LocalStore, token: Token) -> None:
        self.token = token
        self.store = store.acting_as(token.tenant, token.name)
        """Confined to the token's tenant and writing under its name, but with no check of the role."""

    def may(self, permission: Permission) -> bool:
        return permission in GRANTS[self.token.role]

    def require(self, permission: Permission) -> None:
        if not self.may(permission):
            roles = " or ".join(roles_that_may(permission))
            detail = f"the role {self.token.role} may not {IN_WORDS[permission]}: that takes {roles}"
            raise Refused("forbidden", detail, {"role": self.token.role, "needs": permission})

    def require_to_append(self, event_types: Iterable[object]) -> None:
        for event_type in event_types:
            self.require(permission_to_append(event_type))

    def perform(self, operation: Operation, /, *args: Any, **arguments: Any) -> Any:
        """Any operation, if the role allows it. The token's name stands in for a missing `actor`."""
        self.require(operation.permission)
        if "actor" in arguments:
            arguments["actor"] = arguments["actor"] or self.token.name
        owner = self if operation.name in vars(Caller) else self.store
        call = operation.signature.bind(owner, *args, **arguments)
        result = getattr(owner, operation.name)(*call.args[1:], **call.kwargs)
        return self.shown(result) if isinstance(result, Event) else result

    def shown(self, event: Event) -> Event:
        """An exact event as this role may see it."""
        return event if self.may("read_exact") else event.model_copy(update={"data": mask(event.data)})

    def append(
        self, run_id: str, events: list[Any], expected_seq: int | None = None, epoch: int | None = None
    ) -> list[Event]:
        return self.commit(self.prepare(run_id, events, expected_seq, epoch))

    def commit(self, pending: Append) -> list[Event]:
        return [self.shown(event) for event in commit(self.store, pending)]

    def prepare(self, run_id: str, events: list[Any], expected_seq: int | None, epoch: int | None) -> Append:
        """An append that the role allows, not yet committed."""
        if epoch is not None:  # it speaks for the worker that holds the run
            self.require("write")
        drafts = draft_all(self._admitted(events))
        return Append(self.store.writer, self.store.author, run_id, drafts, expected_seq, epoch)

    def observe(self, run_id: str, events: list[Any], expected_seq: int | None = None) -> list[Event]:
        self.require("write")
        # An imported decision was somebody else's, so it is not signed with this token's name.
        self.require_to_append(map(_type_of, events))
        return self.store.observe(run_id, events, expected_seq)

    def draft_observed(self, event: Any) -> list[Draft]:
        self.require_to_append([_type_of(event)])
        return draft_all([event])

    def begin(self, run_id: str, events: list[Any], terms: LeaseTerms) -> Lease:
        self.require("write")
        return self.store.begin(run_id, self._admitted(events), terms)

    def claim(self, run_id: str, claim: Claim) -> Lease:
        """Only an admin may send `decisions` with it."""
        self.require("write")
        if claim.decisions:
            self.require("decide")
        signed = [
            each.model_copy(update={"actor": each.actor or self.token.name}) for each in claim.decisions
        ]
        return self.store.claim(run_id, claim.model_copy(update={"decisions": signed}))

    def fork_run(self, run_id: str, request: ForkRequest) -> Fork:
        """Whoever may reopen a run may fork it. Telling the model something new is a writer's business."""
        self.require("intervene" if request.system is None else "write")
        signed = request.model_copy(update={"actor": request.actor or self.token.name})
        return self.store.fork_run(run_id, signed)

    def _admitted(self, events: list[Any]) -> list[Any]:
        self.require_to_append(map(_type_of, events))
        return [self._signed(event) if _type_of(event) == "decision.recorded" else event for event in events]

    def _signed(self, decision: dict[str, Any]) -> dict[str, Any]:
        data = decision.get("data")
        if not isinstance(data, dict) or data.get("actor") is not None:
            return decision
        return {**decision, "data": {**data, "actor": self.token.name}}

    def transcript(
        self, run_id: str, format: str = "openai", last_steps: int | None = None
    ) -> dict[str, Any]:
        """Exact for writers and admins, and masked for others."""
        transcript = self.store.transcript(run_id, format, last_steps=last_steps)
        transcript = provider_of_format(format).with_base64(transcript)
        return transcript if self.may("read_exact") else dict(mask(transcript))

    def run_page(self, query: RunQuery, after: str | None = None, limit: int = PAGE) -> Page[RunSummary]:
        """Only writers and admins filter by a label that looks like a credential: a match confirms it."""
        if mask(query.labels) != query.labels:
            self.require("read_exact")
        return self.store.run_page(query, after, limit)

    def event_page(self, query: EventQuery, after: str | None = None, limit: int = PAGE) -> Page[Event]:
        """For an approver, `exact` on one run unmasks just the arguments that they are asked to judge."""
        if query.restricted:
            self.require("read_restricted")
        if not query.exact or self.may("read_exact"):
            return self.store.event_page(query, after, limit)
        if query.run_id is None or not self.may("decide"):
            self.require("read_exact")
        page = self.store.event_page(query, after, limit)
        waiting = self._waiting_calls(page.items[0].run_id) if page.items else {}
        items = [_masked_but_for(event, waiting.get(event.seq, set())) for event in page.items]
        return Page(items=items, next=page.next)

    def _waiting_calls(self, run_id: str) -> dict[int, set[str]]:
        """The ids of the calls that take a decision now, by the event that holds their arguments."""
        waiting: dict[int, set[str]] = {}
        state = self.store.state(run_id)
        due = [
            (each.tool_call_id, each.step)
            for each in state.next
            if each.tool_call_id and each.action in TAKES_DECISION
        ]
        for call_id, step in due + calls_given_up(self.store, state):
            call = self.store.call(run_id, call_id, step)
            waiting.setdefault(call.named_seq, set()).add(call_id)
        return waiting


def calls_given_up(store: LocalStore, state: State) -> list[tuple[str, int]]:
    """The ids and steps of the calls that a run failed over, and that a person may still decide."""
    if state.status != "failed" or state.mode != "guarded":
        return []
    found = []
    failures = store.events(state.run_id, state.step, type="tool.failed")
    for call_id in dict.fromkeys(event.tool_call_id for event in failures if event.tool_call_id):
        with suppress(Refused):  # a failure may name a call that was never made
            if store.call(state.run_id, call_id, state.step).action in TAKES_DECISION:
                found.append((call_id, state.step))
    return found


def _type_of(event: Any) -> object:
    return event.get("type") if isinstance(event, dict) else getattr(event, "type", None)


def _masked_but_for(event: Event, call_ids: set[str]) -> Event:
    data = mask(event.data)
    if event.tool_call_id in call_ids and "arguments" in data:
        data["arguments"] = event.data["arguments"]
    elif call_ids and data.get("tool_calls"):
        for shown, exact in zip(data["tool_calls"], event.data["tool_calls"], strict=True):
            if exact["id"] in call_ids:
                shown.update(exact)
    return event.model_copy(update={"data": data})
