"""For whoever integrates an agent framework. docs/guides/frameworks.md builds a small integration on it.

Taking a run
- `take_run` stores an `Invocation`'s message or decisions, checks receipts and takes the lease. The
  `Recording` then `is_held`, has calls `waiting` for a person, or `was_complete`. Without asyncio, use
  `recording.run.sync`.
- A decision must name its step, which `RunLog.step_meant_by` finds. With `arguments`, it changes them.
- `log.turns` holds each `LoggedMessage` and `LoggedReply`, with its `LoggedCall`s and their `Answer`s.
  `render(History(turns), format)` gives them in a provider's form.
- Keep what only your framework knows in events named `x.<framework>.*`, as plain JSON so that masking can
  read them. `log.of_type` gives them back.
- Set `adapter.sends_own_instructions` to False if the framework sends the system prompt that the log has. A
  fork can then replace that prompt.
- `known_call`, `known_next` and `known_types` say what the worker knows of its run, mostly without a read.

Model calls
- `ModelCall` and `AsyncModelCall` record one request. Call `responded` before any of its tools run. If a
  stream merely stops, call `failed(finishes.ENDED_EARLY)`.
- If the framework drops the finish reason, `Overheard` listens to the provider, and `finishes` judges it.
- `preceded_by` stores events of your own in the request's commit.

Tool calls
- If the framework validates arguments, call `received`, and pass its `shown` to `guard` as `arguments` and
  its `compared` as `received`. If hooks may change them at the last moment, use `guard_as_received`.
- If it has approvals of its own, use `recording.run.request_approval`, or `ask_a_person` for a question that
  is about no call.
- If a person changed the arguments, give `log.edited_arguments` to the framework before it validates, and
  tell the model `with_edit_noted`.
- If it times tools out, use `outlasting_its_threads`.
- If a result may say that it is an error, as in MCP, use `unless_an_error` or raise `ErrorResult`.
- Inside a guarded tool, give `parent_call()` to `take_run` in place of an id to make a child run. `pause_of`
  finds what a run or its children wait for.
- `recording.watched` interrupts the framework when the run is cancelled from elsewhere.

The worker
- `worker.add` takes any object with a method `take_turn(turn)`. Put the `Turn`'s message and its id in the
  `Invocation`, and call `take_run` in the same context. `taking_turns` binds further options.
- `Suspended` says that the worker has let go of the run. Let it stop the framework, and pass it to
  `recording.leave`.
- A `Paused` with `halted` has no calls. It must reach the caller as it is, not as the framework's own pause.

Replay
- Set `adapter.can_be_replayed` only if every tool runs through `guard`, and keep no reference to a store
  other than `adapter.store`.
- Ask the model only if `call.recorded()` gives None. Call `adapter.refuse_a_replay` before anything that
  would act outside `guard`, and `adapter.join_a_replay` before any use of the store that precedes `take_run`.
"""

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
from firstcause.projections.run import tool_names
from firstcause.projections.run.digests import digest
from firstcause.projections.run.views import CallState, Next, RunSummary
from firstcause.projections.secrets.echoes import secrets_of, without_echoes
from firstcause.projections.secrets.redaction import mask, redact, redact_text
from firstcause.projections.write_subjects import link_test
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
from firstcause.recorder.adapter.known import known_call, known_next, known_types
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
    "known_call",
    "known_next",
    "known_types",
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
    "without_echoes",
    "signal_of",
    "take_run",
    "take_run_async",
    "taking_turns",
    "tool_names",
    "link_test",
    "unless_an_error",
    "with_edit_noted",
]
