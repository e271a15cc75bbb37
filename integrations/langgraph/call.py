"""One call of a `ToolNode`: between LangGraph's messages and interrupts, and what the log keeps."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import ToolException
from langgraph.errors import GraphInterrupt
from langgraph.prebuilt.tool_node import ToolCallRequest, msg_content_output
from pydantic import BaseModel, ValidationError

from firstcause import CallContext, Failed, Paused, Refused, Rejected, Stopped, Unavailable
from firstcause.integrations._nesting import Nest, nested_in
from firstcause.integrations.langgraph.values import Values
from firstcause.integrations.langgraph.visit import Visit
from firstcause.projections.views import CallState

OUTPUT = "x.langgraph.output"
"""All that a tool returned, when that was more than content: an artifact, or a `Command`."""
HANDLED = "x.langgraph.handled"
"""The node's `handle_tool_errors` took this call's failure, so it goes to the model."""

_SCRATCHPAD = "__pregel_scratchpad"


class NodeCall:
    def __init__(self, visit: Visit, request: ToolCallRequest) -> None:
        self.visit, self.run, self.request = visit, visit.run, request
        self.id, self.name = request.tool_call["id"] or "", request.tool_call["name"]
        self.logged: CallState | None = None
        self.output: Any = None
        self._answers: list[Any] = []

    def _state(self) -> CallState:
        return self.run.store.call(self.run.run_id, self.id)

    def message(self, content: Any, status: str = "success") -> ToolMessage:
        shown: Any = msg_content_output(content)
        return ToolMessage(shown, name=self.name, tool_call_id=self.id, status=status)

    def _note(self, kind: str, data: dict[str, Any]) -> None:
        self.run.append([{"type": kind, "step": self._state().step, "tool_call_id": self.id, "data": data}])

    def _noted(self, kind: str) -> Any:
        noted = self.run.store.events(
            self.run.run_id, self._state().step, self.id, type=kind, last=1, exact=True
        )
        return next((event.data for event in noted), None)

    def find(self) -> ToolMessage | None:
        """The answer to a call that was rejected, for which none of the user's code runs."""
        try:
            self.logged = self._state()
        except Refused as refusal:
            if refusal.code != "not_found":
                raise
        if self.logged and self.logged.settled == "rejected":
            return self.message(self.visit.past.answers[self.logged.step, self.id].content, "error")
        return None

    @contextmanager
    def own_interrupts(self) -> Iterator[None]:
        """The calls of one node share LangGraph's list of answers, so any of them could take another's."""
        if self.logged:
            self._answers = list(self.visit.questions.answers_for((self.logged.step, self.id)))
        token = var_child_runnable_config.set(self._answering_from(self._answers))
        try:
            yield
        finally:
            var_child_runnable_config.reset(token)

    def _answering_from(self, left: list[Any]) -> RunnableConfig:
        config = self.request.runtime.config
        own = replace(
            config["configurable"][_SCRATCHPAD],
            resume=[],
            interrupt_counter=count().__next__,
            get_null_resume=partial(_next_of, left),
        )
        config["configurable"] = config["configurable"] | {_SCRATCHPAD: own}
        return config

    def screened(self, request: ToolCallRequest) -> dict[str, Any]:
        """The call as `guard` takes it. Raises `Failed` if it cannot be run as the model wrote it."""
        call = request.tool_call
        named = {"name": call["name"], "arguments": call["args"], "not_run": (GraphInterrupt,)}
        if self.logged is None or self.logged.attempts or self.logged.settled:
            return named
        if request.tool is None:
            known = ", ".join(tool.name for tool in request.runtime.tools)
            error = {"code": "bad_argument", "message": f"There is no such tool. The tools are: {known}."}
            raise self.run.refuse_arguments(self.id, error)
        schema = request.tool.tool_call_schema
        if isinstance(schema, type) and issubclass(schema, BaseModel):
            try:
                schema.model_validate(call["args"])
            except ValidationError as mismatch:
                raise self.run.refuse_arguments(self.id, mismatch) from None
        return named

    @contextmanager
    def running(self, context: CallContext) -> Iterator[None]:
        raised = self.visit.callbacks.raised
        raised.pop(self.id, None)
        # Each attempt gets the same answers: those that the user's wrapper has left.
        self._answering_from(self._answers.copy())
        with nested_in(Nest(context, self.visit.setup)):
            try:
                yield
            except ToolException as error:  # the node's own wrapping of a ValidationError
                raise raised.pop(self.id, error) from None

    def result_of(self, output: Any) -> Any:
        """What the log keeps of the node's output. Raises what the tool raised, if the node hid that."""
        if isinstance(output, ToolMessage) and output.status == "error":
            error = self.visit.callbacks.raised.pop(self.id, None) or ToolException(output.text)
            if not isinstance(error, Paused):
                self._note(HANDLED, {})
            raise error
        self.output = output
        if isinstance(output, ToolMessage) and output.artifact is None:
            return output.content
        values = Values()
        self._note(OUTPUT, {"output": values.encode(output), "pieces": values.unsent})
        return next((each.content for each in _messages_in(output) if each.tool_call_id == self.id), None)

    def output_for(self, result: Any) -> Any:
        if self.output is not None:
            return self.output
        if (kept := self._noted(OUTPUT)) is None:
            return self.message(result)
        values = Values()
        values.learn(kept["pieces"])
        return values.decode(kept["output"])

    def message_for(self, ending: Failed | Rejected) -> ToolMessage:
        if isinstance(ending, Failed) and not ending.to_model and self._noted(HANDLED) is None:
            raise ending
        return self.message(str(ending), "error")

    def as_interrupt(self, stop: Exception) -> Exception:
        """A pause, or the tool's own question, as the interrupt that asks it. Any other stop as it is."""
        try:
            if isinstance(stop, Paused):
                return GraphInterrupt(self.visit.questions.about(stop))
            if isinstance(stop, GraphInterrupt) and stop.args[0]:
                if self.logged is None:
                    self.run.request_approval(
                        self.id, name=self.name, arguments=self.request.tool_call["args"]
                    )
                return GraphInterrupt([self.visit.questions.asked_in(self._state(), stop.args[0][0])])
        except (Stopped, Refused, Unavailable) as failure:
            return failure
        return stop


def _next_of(answers: list[Any], consume: bool = False) -> Any:
    if not answers:
        return None
    return answers.pop(0) if consume else answers[0]


def _messages_in(output: Any) -> Iterator[ToolMessage]:
    if isinstance(output, ToolMessage):
        yield output
    elif isinstance(output, list | dict):
        for each in output.values() if isinstance(output, dict) else output:
            yield from _messages_in(each)
    elif update := getattr(output, "update", None):
        yield from _messages_in(update)
