"""One call of a `ToolNode`: between LangGraph's messages and interrupts, and what the log keeps."""

from collections.abc import Callable, Iterator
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

from firstcause import (
    CallContext,
    Failed,
    NotApplied,
    Paused,
    Refused,
    Rejected,
    Stopped,
    Tool,
    Unavailable,
)
from firstcause.adapter import (
    CallState,
    ErrorResult,
    ParentCall,
    Suspended,
    inside_call,
    known_call,
    own_copy,
    with_edit_noted,
)
from firstcause.integrations.langgraph.checked_tool import CheckedTool, known_of
from firstcause.integrations.langgraph.recording import GraphRecording
from firstcause.integrations.langgraph.values import Values

OUTPUT = "x.langgraph.output"
"""All that a tool returned, when that was more than content: an artifact, or a `Command`."""
HANDLED = "x.langgraph.handled"
"""The node's `handle_tool_errors` took this call's failure, so it goes to the model."""

STOPS = (GraphInterrupt, Stopped, Refused, Unavailable)

_SCRATCHPAD = "__pregel_scratchpad"

Inject = Callable[[ToolCallRequest, Any], Any]


def is_a_stop(error: BaseException) -> bool:
    """A failure is none: what becomes of that is for the user's wrapper to say."""
    return isinstance(error, STOPS) and not isinstance(error, Failed)


class UnknownTool(LookupError):
    code = "bad_argument"


class NodeCall:
    answers_by_approval = True
    """An approval that the log asked for also answers the call's first interrupt."""

    def __init__(self, recording: GraphRecording, request: ToolCallRequest, inject: Inject) -> None:
        self.recording, self.run, self.request, self._inject = recording, recording.run, request, inject
        self.id, self.name = request.tool_call["id"] or "", request.tool_call["name"]
        self.logged: CallState | None = None
        self.output: Any = None
        self.abandoned: ToolCallRequest | None = None
        """A write that began, and whose outcome the user's wrapper has not waited for."""
        self.stop: Exception | None = None
        """What must stop the node, even if the user's wrapper has caught it."""
        self._answers: list[Any] = []
        self._checked: CheckedTool | None = None
        self._mismatch: Any = None
        self._is_replayed = False
        self._edit: dict[str, Any] | None = None

    @property
    def writes(self) -> bool:
        declared = self.run.tools.get(self.name)
        return (self.logged.effect if self.logged else declared and declared.spec.effect) != "read"

    def _state(self) -> CallState:
        return known_call(self.run, self.id)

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
            return self.message(self.recording.log.answers[self.logged.step, self.id].content, "error")
        self._is_replayed = bool(self.logged and self.logged.settled and self._is_as_the_model_made_it())
        self._edit = self.recording.log.edited_arguments(self.id, self.logged.step) if self.logged else None
        if self._edit is not None:
            edited: Any = self.request.tool_call | {"args": own_copy(self._edit)}
            self.request = self.request.override(tool_call=edited)
        return None

    def _is_as_the_model_made_it(self) -> bool:
        made = {"id": self.id, "name": self.name, "arguments": self.request.tool_call["args"]}
        step = self.logged.step if self.logged else None
        replies = self.run.store.events(self.run.run_id, step, type="model.responded", exact=True)
        return any(made in (reply.data.get("tool_calls") or ()) for reply in replies)

    @contextmanager
    def own_interrupts(self) -> Iterator[None]:
        """The calls of one node share LangGraph's list of answers, so any of them could take another's."""
        if self.logged:
            self._answers = list(
                self.recording.questions.answers_for(self.logged, by_approval=self.answers_by_approval)
            )
        with answering_from(self.request.runtime.config, self._answers):
            yield

    def screened(self, request: ToolCallRequest) -> dict[str, Any]:
        """The call as `guard` takes it. Raises `Failed` if it cannot be run as it is written."""
        if self._is_replayed:  # a wrapper or a validator may give other arguments each time
            self._is_replayed = False
            return {}
        call, tool = request.tool_call, request.tool
        named: dict[str, Any] = {"name": tool.name if tool else call["name"], "not_run": (GraphInterrupt,)}
        named["step"] = self.logged.step if self.logged else None
        self._checked = self._mismatch = None
        try:
            if tool:
                self._checked = CheckedTool(tool, call, partial(self._inject, request))
                if tool.name not in self.run.tools:  # a wrapper brought it in
                    self.run.add_tools(Tool(**known_of(tool)))
                arguments = self._checked.arguments
                return named | {"arguments": arguments.shown, "received": arguments.compared}
            known = ", ".join(each.name for each in request.runtime.tools)
            raise UnknownTool(f"There is no such tool. The tools are: {known}.")
        except STOPS:
            raise
        except Exception as mismatch:
            self._mismatch = mismatch
        if self.logged and not ((now := self._state()).attempts or now.settled):
            raise self.run.refuse_arguments(self.id, self._mismatch)
        return named | {"arguments": call["args"]}

    @contextmanager
    def answering(self) -> Iterator[None]:
        """Around each time that the user's wrapper has the call run."""
        self.stop = None
        try:
            yield
        except Exception as error:
            self.abandoned = None
            if is_a_stop(error):
                self.stop = error
            raise
        self.abandoned = None

    @contextmanager
    def running(self, context: CallContext, request: ToolCallRequest) -> Iterator[ToolCallRequest]:
        """Around one attempt. Gives the request that LangGraph is to run."""
        if self._checked is None:
            raise NotApplied("its arguments are not valid") from self._mismatch
        self.abandoned = request if self.writes else None
        raised = self.recording.callbacks.raised
        raised.pop(self.id, None)
        # Each attempt gets the same answers: those that the user's wrapper has left.
        _give_answers(self.request.runtime.config, self._answers.copy())
        with inside_call(ParentCall(context, self.recording.adapter)):
            try:
                yield request.override(tool=self._checked.for_an_attempt())
            except ToolException as error:  # the node's own wrapping of a ValidationError
                raise raised.pop(self.id, error) from None

    def result_of(self, output: Any) -> Any:
        """What the log keeps of the node's output. Raises what the tool raised, if the node hid that."""
        if isinstance(output, ToolMessage) and output.status == "error":
            raised = self.recording.callbacks.raised.pop(self.id, self._checked and self._checked.raised)
            # That is how LangChain, and its MCP adapters, say that a result is an error for the model.
            is_a_result = isinstance(raised, ToolException) and not (raised.__cause__ or raised.__context__)
            error = raised if raised and not is_a_result else ErrorResult(str(raised or output.text))
            if not isinstance(error, Paused | Suspended):
                self._note(HANDLED, {})
            raise error
        self.output = output
        if isinstance(output, ToolMessage) and output.artifact is None:
            return output.content
        values = Values()
        self._note(OUTPUT, {"output": values.encode(output), "pieces": values.unsent})
        return next((each.content for each in tool_messages_in(output) if each.tool_call_id == self.id), None)

    def output_for(self, result: Any) -> Any:
        return self._with_its_edit(self._output_for(result))

    def _with_its_edit(self, output: Any) -> Any:
        if self._edit is None:
            return output
        output = own_copy(output)
        for each in tool_messages_in(output):
            if each.tool_call_id == self.id:
                each.content = with_edit_noted(each.content, self._edit)
        return output

    def _output_for(self, result: Any) -> Any:
        if self.output is not None:
            return self.output
        if (kept := self._noted(OUTPUT)) is None:
            return self.message(result)
        values = Values()
        values.learn(kept["pieces"])
        return values.decode(kept["output"])

    def message_for(self, ending: Failed | Rejected) -> ToolMessage:
        # After the tool's own interrupt, the log takes a person's invalid arguments for a failed attempt.
        is_told = self._edit is not None and self._mismatch is not None
        if isinstance(ending, Failed) and not (ending.to_model or is_told) and self._noted(HANDLED) is None:
            raise ending
        return self.message(with_edit_noted(str(ending), self._edit), "error")

    def as_interrupt(self, stop: Exception) -> Exception:
        """A pause, or the tool's own question, as the interrupt that asks it. Any other stop as it is."""
        try:
            if isinstance(stop, Paused) and not stop.halted:
                return GraphInterrupt(self.recording.questions.about(stop))
            if isinstance(stop, GraphInterrupt) and stop.args[0]:
                if self.logged is None:
                    self.run.request_approval(
                        self.id, name=self.name, arguments=self.request.tool_call["args"]
                    )
                asked = self.recording.questions.asked_in(
                    self._state(), stop.args[0][0], by_approval=self.answers_by_approval
                )
                return GraphInterrupt([asked])
        except (Stopped, Refused, Unavailable) as failure:
            return failure
        return stop


@contextmanager
def answering_from(config: RunnableConfig, answers: list[Any]) -> Iterator[None]:
    """Inside, `interrupt()` takes from these, and from no others. It changes `config`."""
    _give_answers(config, answers)
    token = var_child_runnable_config.set(config)
    try:
        yield
    finally:
        var_child_runnable_config.reset(token)


def _give_answers(config: RunnableConfig, left: list[Any]) -> None:
    own = replace(
        config["configurable"][_SCRATCHPAD],
        resume=[],
        interrupt_counter=count().__next__,
        get_null_resume=partial(_next_of, left),
    )
    config["configurable"] = config["configurable"] | {_SCRATCHPAD: own}


def _next_of(answers: list[Any], consume: bool = False) -> Any:
    if not answers:
        return None
    return answers.pop(0) if consume else answers[0]


def tool_messages_in(output: Any) -> Iterator[ToolMessage]:
    if isinstance(output, ToolMessage):
        yield output
    elif isinstance(output, list | dict):
        for each in output.values() if isinstance(output, dict) else output:
            yield from tool_messages_in(each)
    elif update := getattr(output, "update", None):
        yield from tool_messages_in(update)
