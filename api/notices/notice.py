"""What a receiver is told."""

import hashlib
from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from firstcause.eventstore import codec
from firstcause.eventstore.stored import Event, View
from firstcause.projections.run.views import Status

NoticeType = Literal[
    "call.waiting", "write.unknown", "write.repeated", "run.halted", "run.parked", "run.failed"
]


class Cause(View):
    run_id: str = Field(description="The run that failed, or the child run in which the trouble began.")
    seq: int
    title: str
    tool: str | None
    category: str
    message: str
    advice: str


class Details(View):
    run_id: str
    agent: str | None
    status: Status = Field(description="The run's status when the notice was sent.")
    step: int | None = None
    tool_call_id: str | None = None
    tool: str | None = None
    arguments: Any = Field(default=None, description="With credentials masked.")
    arguments_cut: bool = Field(default=False, description="Some of the arguments are shortened or left out.")
    operation_id: str | None = None
    expires_at: datetime | None = Field(default=None, description="When the call is rejected, if undecided.")
    reason: str | None = None
    first_cause: Cause | None = None
    link: str | None = Field(default=None, description="The console's page, if its address is known.")


class Notice(View):
    """Its JSON is the body of a webhook."""

    id: str = Field(description="The same each time that this notice is sent, to any receiver.")
    type: NoticeType
    timestamp: datetime = Field(description="When the event behind it was recorded.")
    data: Details


def notice_id(kind: NoticeType, event: Event, *more: str | int | None) -> str:
    """An event's hash covers its tenant, its run and all before it, so no other store gives this id."""
    return "msg_" + hashlib.sha256(codec.dumps([kind, event.hash, *more])).hexdigest()[:32]
