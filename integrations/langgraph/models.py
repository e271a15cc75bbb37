"""Records a graph's model turns, as LangChain's callbacks tell of them."""

import threading
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, SystemMessage
from langchain_core.messages.ai import add_usage
from langchain_core.outputs import LLMResult
from langgraph.errors import GraphInterrupt

from firstcause import Cancelled, Paused, Refused, Run
from firstcause.adapter import (
    ModelCall,
    codec,
    failure_in,
    finishes,
    parent_call,
    reason_in_choice,
    reason_in_response,
)
from firstcause.integrations.langgraph.agents import advice_for
from firstcause.integrations.langgraph.questions import Questions

_FINISH_REASONS = ("finish_reason", "stop_reason", "stopReason", "done_reason")
# LangChain takes a stream that merely stops for a whole answer. These providers end each with a reason.
_ALWAYS_GIVE_A_REASON = ("openai", "anthropic")
SUMMARIZATION = "summarization"
"""The `lc_source` of the request with which LangChain's middleware gets a summary, and of the summary."""


@dataclass
class _Turn:
    call: ModelCall
    is_aside: bool = False
    """LangChain's middleware asks for itself. That costs tokens, and is no part of the conversation."""
    arguments: dict[Any, list[str]] = field(default_factory=lambda: defaultdict(list))
    reason: str | None = None
    """Taken from each chunk, since LangChain joins those that come twice into `stopstop`."""

    @property
    def is_cut_off(self) -> bool:
        """LangChain closes half-written JSON, so that `{"cents": 49` would pay 49 and not 4999."""
        try:
            for pieces in self.arguments.values():
                codec.parse("".join(pieces) or "{}")
        except ValueError:
            return True
        return False


class _Tokens(BaseCallbackHandler):
    """Runs on the event loop, so that it has each token before the caller can see it and leave."""

    run_inline = True

    def __init__(self, turns: dict[UUID, _Turn]) -> None:
        self._turns = turns

    def on_chat_model_start(self, *_: Any, **__: Any) -> None:
        """For a handler without this, LangChain makes text of the whole history at every step."""

    def on_llm_new_token(self, token: Any, *, run_id: UUID, chunk: Any = None, **_: Any) -> None:
        if (turn := self._turns.get(run_id)) is None:
            return
        turn.call.text.append(chunk.text if chunk else str(token))
        message = getattr(chunk, "message", None)
        if message is not None:
            reason = _reason_in((chunk.generation_info or {}) | message.response_metadata)
            turn.reason = finishes.worst_of(turn.reason, reason)
        for piece in getattr(message, "tool_call_chunks", ()):
            which = piece["id"] if piece.get("index") is None else piece["index"]
            turn.arguments[which].append(piece.get("args") or "")


class Callbacks(BaseCallbackHandler):
    """What a tool asks of a model is that tool's own business, and is left out."""

    raise_error = True

    def __init__(self, run: Run, questions: Questions, *, holds_summaries: bool) -> None:
        self._run, self._questions, self._holds_summaries = run, questions, holds_summaries
        self._summarising: dict[UUID, dict[str, Any]] = {}
        self.summary_cost: dict[str, Any] = {}
        """The usage, provider and model behind a summary that is not in the log yet."""
        self.compacted: tuple[str, int] | None = None
        """The id of the summary that the model is being sent, and its seq in the log."""
        self.newest_reply: tuple[str | None, int | None] | None = None
        """Of those that made calls: its message's id, and its step."""
        self._outside = parent_call()
        self._turns: dict[UUID, _Turn] = {}
        self.handlers: list[BaseCallbackHandler] = [self, _Tokens(self._turns)]
        self._recording = threading.Lock()
        self._instructions: list[Any] = []
        self.is_abandoned = False
        """The caller has left the stream, so the model's answer is read no further."""
        self.raised: dict[str | None, BaseException] = {}
        """What each call's tool raised, before LangGraph made text of it."""

    @property
    def is_inside_a_call(self) -> bool:
        return parent_call() is not self._outside

    def on_chat_model_start(
        self,
        serialized: dict[str, Any],
        messages: list[list[BaseMessage]],
        *,
        run_id: UUID,
        metadata: dict[str, Any] | None = None,
        **_: Any,
    ) -> None:
        if self.is_inside_a_call:
            return
        known = metadata or {}
        provider, model, source = known.get("ls_provider"), known.get("ls_model_name"), known.get("lc_source")
        if source == SUMMARIZATION and self._holds_summaries:
            self._summarising[run_id] = {"provider": provider, "model": model}
            return
        instructions = [each.content for each in messages[0][:4] if isinstance(each, SystemMessage)]
        context: dict[str, Any] = {"instructions": instructions} if instructions != self._instructions else {}
        if source:
            context, instructions = {"purpose": source}, self._instructions
        elif self.compacted:
            context["compacted_seq"] = self.compacted[1]
        params = {
            name: known[f"ls_{name}"] for name in ("temperature", "max_tokens") if f"ls_{name}" in known
        }
        call = ModelCall(self._run, provider, model, params=params, context=context)
        try:
            call.start()
        except Paused as paused:
            if paused.halted:
                raise
            # A call waits on another branch of the graph.
            raise GraphInterrupt(self._questions.about(paused)) from None
        self._instructions, self._turns[run_id] = instructions, _Turn(call, is_aside=bool(source))

    def on_llm_new_token(self, token: Any, *, run_id: UUID, **_: Any) -> None:
        if run_id not in self._turns:
            return
        if self.is_abandoned:
            raise Cancelled(self._run.run_id, "interrupt")
        if self._run.must_stop:
            self._run.check()

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        with self._recording:
            turn, summariser = self._turns.pop(run_id, None), self._summarising.pop(run_id, None)
            if not (turn or summariser):
                return
            generation = response.generations[0][0]
            message = getattr(generation, "message", None) or AIMessage(generation.text)
            known = (response.llm_output or {}) | (generation.generation_info or {})
            known |= message.response_metadata
            usage, model = (
                getattr(message, "usage_metadata", None),
                known.get("model_name") or known.get("model"),
            )
            if turn is None:
                spent = add_usage(self.summary_cost.get("usage"), usage)
                self.summary_cost = (
                    (summariser or {}) | ({"model": model} if model else {}) | {"usage": spent}
                )
                return
            reason = turn.reason or _reason_in(known)
            calls = () if turn.is_aside else getattr(message, "tool_calls", ())
            reply = turn.call.responded(
                content=None if turn.is_aside else message.text or None,
                tool_calls=[
                    {"id": c["id"], "name": c["name"], "arguments": c["args"]} for c in calls if c["id"]
                ],
                finish_reason=reason,
                error=_error_in(message, turn, reason) if finishes.is_complete(reason) else None,
                usage=usage,
                model=model,
                request_id=_request_id(message, known),
            )
            if calls:
                self.newest_reply = message.id, reply.step

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        with self._recording:
            if turn := self._turns.pop(run_id, None):
                turn.call.failed(error)

    def end_turns(self) -> None:
        """For requests that the graph left behind."""
        for run_id in list(self._turns):
            self.on_llm_error(GeneratorExit(), run_id=run_id)
        with self._recording:  # one may be on its way to the log from another thread
            return

    def on_tool_start(
        self, serialized: dict[str, Any], input_str: str, *, metadata: Any = None, **_: Any
    ) -> None:
        tool = self._run.tools.get(serialized["name"])
        if not self.is_inside_a_call and (tool is None or tool.spec.effect != "read"):
            advice = f"{advice_for(metadata)}, or declare it a read"
            raise Refused("invalid_request", f"tool {serialized['name']} would run unguarded: {advice}")

    def on_tool_error(self, error: BaseException, *, tool_call_id: str | None = None, **_: Any) -> None:
        self.raised[tool_call_id] = error


def _reason_in(known: dict[str, Any]) -> str | None:
    reason = next((known[name] for name in _FINISH_REASONS if known.get(name)), None)
    reason = reason_in_choice(known | {"finish_reason": reason})
    # Other models mean other things by `status`.
    status = known.get("status")
    if finishes.is_known_as_unfinished(status) or (status == "completed" and not reason):
        reason = reason_in_response(known)
    return str(reason) if reason else None


def _error_in(message: BaseMessage, turn: _Turn, reason: str | None) -> dict[str, Any] | None:
    """What is wrong with a reply whose finish reason tells of nothing."""
    if (
        turn.call.text
        and not reason
        and message.response_metadata.get("model_provider") in _ALWAYS_GIVE_A_REASON
    ):
        return finishes.ENDED_EARLY
    call_ids = [call["id"] for call in getattr(message, "tool_calls", ())]
    has_calls = call_ids or "function_call" in message.additional_kwargs
    if getattr(message, "invalid_tool_calls", None) or (finishes.promises_calls(reason) and not has_calls):
        return finishes.LOST_CALL
    if turn.is_cut_off:
        return finishes.unfinished("incomplete")
    return failure_in(message.content, call_ids)


def _request_id(message: BaseMessage, known: dict[str, Any]) -> Any:
    headers = known.get("headers") or {}
    own = None if (message.id or "").startswith("lc_") else message.id
    return known.get("request_id") or headers.get("x-request-id") or known.get("id") or own
