"""Stands between Phaseo's loop and the user's model client."""

import threading
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from phaseo_agent import AgentMessage, AgentModelRequest, AgentModelResponse, GatewayAgentClient

from firstcause import Run
from firstcause.adapter import ModelCall, finishes
from firstcause.integrations.phaseo.overhearing import Overheard
from firstcause.integrations.phaseo.results import fields_of


class Client:
    """`logged` is the response of an unfinished step. The loop gets it in the model's place."""

    def __init__(
        self, run: Run, inner: Any, logged: AgentModelResponse | None, cancel: threading.Event | None
    ) -> None:
        self._run, self._inner, self._cancel = run, inner, cancel
        self.logged = logged
        self._call = ModelCall(run)
        self._paused: list[tuple[int, AgentMessage]] = []
        """Each with its place among the loop's messages, which lack it."""

    def check(self) -> None:
        """Raises if the stream was cancelled, or the run was, or another worker has it."""
        if self._cancel and self._cancel.is_set():
            raise InterruptedError("Agent stream cancelled")
        if self._run.must_stop:
            self._run.check()

    def start_a_call(self, model: Any) -> None:
        """Before the user's `on_event` hears of the request, which the log may not allow."""
        self._call = ModelCall(self._run, model=str(model) if model else None, explain=_failure_behind)
        self._call.start()

    def generate(self, request: AgentModelRequest) -> AgentModelResponse:
        response = self.logged or self._ask(request)
        while self._goes_on_after(response, request):
            response = self._ask(request)
        return response

    def stream(self, request: AgentModelRequest) -> Iterator[dict[str, Any]]:
        if self.logged or not hasattr(self._inner, "stream"):
            yield {"type": "response.completed", "response": self.generate(request)}
            return
        completed = yield from self._ask_for_a_stream(request)
        while self._goes_on_after(completed["response"], request):
            completed = yield from self._ask_for_a_stream(request)
        yield completed

    def _goes_on_after(self, response: AgentModelResponse, request: AgentModelRequest) -> bool:
        """Phaseo's loop would take a paused reply for the answer, so it never sees one."""
        if not finishes.is_to_be_continued(response.finish_reason) or response.message.tool_calls:
            return False
        self.check()
        self._paused.append((len(request.messages), response.message))
        self.logged = None
        self.start_a_call(request.model)
        return True

    def _with_paused_replies(self, request: AgentModelRequest) -> AgentModelRequest:
        messages = list(request.messages)
        for place, message in reversed(self._paused):
            messages.insert(place, message)
        return replace(request, messages=messages)

    def _ask(self, request: AgentModelRequest) -> AgentModelResponse:
        overheard = Overheard(self._inner)
        with self._call as call:
            response: AgentModelResponse = overheard.client.generate(self._with_paused_replies(request))
        call.responded(**fields_of(response), error=overheard.failure)
        return response

    def _ask_for_a_stream(self, request: AgentModelRequest) -> Generator[Any, None, dict[str, Any]]:
        completed: dict[str, Any] | None = None
        overheard = Overheard(self._inner)
        with self._call as call, ExitStack() as stack:
            events = overheard.client.stream(self._with_paused_replies(request))
            stack.callback(getattr(events, "close", lambda: None))
            for event in events:
                if event.get("type") == "response.completed":
                    # The gateway's client makes one up, without `raw`, when the stream ends in any other way.
                    is_made_up = isinstance(self._inner, GatewayAgentClient) and "raw" not in event
                    completed = None if is_made_up and not overheard.failure else event
                    continue
                if event.get("type") == "response.output_text.delta":
                    call.text.append(str(event.get("delta", "")))
                self.check()
                yield event
            if completed is None:
                self.check()
                raise ConnectionError(finishes.ENDED_EARLY["message"])
        call.responded(**fields_of(completed["response"]), error=overheard.failure)
        return completed


def _failure_behind(error: BaseException) -> Any:
    """Phaseo stops a stream that was cancelled with an `InterruptedError`."""
    return {"code": "cancelled"} if isinstance(error, InterruptedError) else error
