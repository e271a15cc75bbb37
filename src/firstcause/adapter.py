"""For whoever integrates an agent framework. See docs/adapter.md."""

from firstcause.eventstore import codec
from firstcause.eventstore.codec import json_safe
from firstcause.projections.classification import signal_of
from firstcause.projections.conversation.answers import with_edit_noted
from firstcause.projections.providers import failure_in, finishes, render
from firstcause.projections.providers.history import Answer, History
from firstcause.projections.providers.history import Call as LoggedCall
from firstcause.projections.providers.history import Message as LoggedMessage
from firstcause.projections.providers.history import Reply as LoggedReply
from firstcause.projections.providers.openai import reason_in_choice
from firstcause.projections.providers.responses import reason_in_response
from firstcause.projections.proxy_policy import Condition, ProxyPolicy, ProxyReceipt, ProxyTool
from firstcause.projections.run.digests import digest
from firstcause.projections.run.views import CallState, Next, RunSummary
from firstcause.projections.secrets.echoes import secrets_of
from firstcause.projections.secrets.redaction import mask, redact, redact_text
from firstcause.recorder.adapter.adapter import Adapter
from firstcause.recorder.adapter.arguments import (
    Received,
    as_object,
    fields_of,
    own_copy,
    received,
)
from firstcause.recorder.adapter.changed_arguments import Confirm, ask_about, changed_now, guard_as_received
from firstcause.recorder.adapter.extras import needs_extra
from firstcause.recorder.adapter.invocation import Invocation
from firstcause.recorder.adapter.model_calls import AsyncModelCall, ModelCall
from firstcause.recorder.adapter.overhearing import Overheard
from firstcause.recorder.adapter.pauses import QUESTION, ask_a_person, pause_of
from firstcause.recorder.adapter.recording import Recording
from firstcause.recorder.adapter.run_log import WITH_DECISION, RunLog
from firstcause.recorder.adapter.sub_agents import ParentCall, inside_call, parent_call
from firstcause.recorder.adapter.taking import take_run, take_run_async
from firstcause.recorder.adapter.threads import outlasting_its_threads
from firstcause.recorder.adapter.turns import EachTurn, taking_turns
from firstcause.recorder.awaiting import to_the_end as in_a_thread
from firstcause.recorder.error_results import ErrorResult, error_in, unless_an_error
from firstcause.recorder.journal import beginning_of
from firstcause.recorder.opening import StartOptions
from firstcause.recorder.outcomes import Suspended
from firstcause.recorder.replies import ProviderError, as_dict, reply_of
from firstcause.recorder.schemas import Mismatch, arguments_in
from firstcause.recorder.screening import needs_approval
from firstcause.recorder.store import CallStart, Claim, LeaseTerms, RunStore
from firstcause.recorder.worker.job import TakesTurns, Turn

__all__ = [
    "QUESTION",
    "WITH_DECISION",
    "Adapter",
    "Answer",
    "AsyncModelCall",
    "CallStart",
    "CallState",
    "Claim",
    "Condition",
    "Confirm",
    "EachTurn",
    "ErrorResult",
    "History",
    "Invocation",
    "LeaseTerms",
    "LoggedCall",
    "LoggedMessage",
    "LoggedReply",
    "Mismatch",
    "ModelCall",
    "Next",
    "Overheard",
    "ParentCall",
    "ProviderError",
    "ProxyPolicy",
    "ProxyReceipt",
    "ProxyTool",
    "Received",
    "Recording",
    "RunLog",
    "RunStore",
    "RunSummary",
    "StartOptions",
    "Suspended",
    "TakesTurns",
    "Turn",
    "arguments_in",
    "as_dict",
    "as_object",
    "ask_a_person",
    "ask_about",
    "beginning_of",
    "changed_now",
    "codec",
    "digest",
    "error_in",
    "failure_in",
    "fields_of",
    "finishes",
    "guard_as_received",
    "in_a_thread",
    "inside_call",
    "json_safe",
    "mask",
    "needs_approval",
    "needs_extra",
    "outlasting_its_threads",
    "own_copy",
    "parent_call",
    "pause_of",
    "reason_in_choice",
    "reason_in_response",
    "received",
    "redact",
    "redact_text",
    "render",
    "reply_of",
    "secrets_of",
    "signal_of",
    "take_run",
    "take_run_async",
    "taking_turns",
    "unless_an_error",
    "with_edit_noted",
]
