"""One pass of Phaseo's own loop over a run that is held."""

from dataclasses import replace
from typing import Any

from phaseo_agent import (
    Agent,
    AgentDefinition,
    AgentHumanReviewContext,
    AgentHumanReviewRequest,
    AgentRunResult,
)

from firstcause import Run
from firstcause.adapter import Adapter, ask_a_person
from firstcause.integrations.phaseo.client import Client
from firstcause.integrations.phaseo.context import ContextLog
from firstcause.integrations.phaseo.results import PhaseoLog, response_in
from firstcause.integrations.phaseo.tools import Tools, all_tools

_OF_THE_MODELS_TURN = ("step.started", "model.requested", "model.completed")


class AgentLoop:
    """A step that is not finished is played again from its logged response, and its calls from the log.

    Phaseo's own way to resume is never used: it runs one call before it finds that another is undecided.
    """

    def __init__(
        self,
        run: Run,
        adapter: Adapter,
        definition: AgentDefinition,
        view: PhaseoLog,
        options: dict[str, Any],
    ) -> None:
        self._run, self._definition, self._view, self._options = run, definition, view, options
        self._open_step = view.open_step
        logged = None if self._open_step is None else response_in(view.responses[self._open_step])
        if (
            logged
            and not {call.name for call in logged.message.tool_calls} <= all_tools(definition.tools).keys()
        ):
            self._open_step = logged = None  # it would fail for ever, so the model hears of its mistake
        for call in logged.message.tool_calls if logged else ():
            edit = view.log.edited_arguments(call.id, self._open_step)
            call.input = call.input if edit is None else edit
        self._client = Client(run, options["client"], logged, options.get("_cancel_event"))
        self._context = ContextLog(run, view.log)
        self._tools = Tools(run, adapter, definition, self._context, self._client.check, view.log)
        self.stop_reason: str | None = None

    def go_on(self, context: Any, input: Any) -> AgentRunResult:
        tools, so_far = self._tools, self._view.result(before=self._open_step)
        record = so_far.run
        record.agent_id, record.input = self._definition.id, record.input if input is None else input
        if context is not None:
            record.context = context
        self._context.keep(record.context)
        if so_far.steps:
            record.next_turn_params = tools.params_after(so_far.steps[-1].tool_calls)
        guarded = replace(
            self._definition,
            tools=tools.standing_in_for(self._definition.tools),
            require_approval=tools.must_wait,
            human_review=self._review,
        )
        own: dict[str, Any] = {"run": so_far, "client": self._client, "on_event": self._hear}
        result = Agent(guarded).continue_run(**self._options | own)
        if result.run.status == "waiting_for_human":
            self._client.check()  # Phaseo looks for a cancellation only before it asks the model
        return result

    def _review(self, seen: AgentHumanReviewContext) -> AgentHumanReviewRequest | None:
        self._tools.note(seen.step_index, seen.response.message.tool_calls)
        ask = self._definition.human_review
        request = ask(seen) if ask and seen.step_index not in self._view.reviews else None
        if request:
            question = {"reason": request.reason, "payload": request.payload}
            ask_a_person(self._run, f"review_{seen.step_index}", question)
            return request
        for call in seen.response.message.tool_calls:
            if call.name not in self._tools:
                error = {"code": "bad_argument", "message": "There is no such tool."}
                raise self._run.refuse_arguments(call.id, error)
        return None

    def _hear(self, event: dict[str, Any]) -> None:
        kind = event["type"]
        if self._client.logged and kind in _OF_THE_MODELS_TURN:
            if kind == "model.completed":
                self._client.logged = None
            return
        if kind == "tool.failed" and self._tools.stop:
            raise self._tools.stop from None
        if kind == "model.requested":
            self._client.start_a_call(event["model"])
        elif kind == "run.failed":
            self.stop_reason = "max_steps"
        elif kind == "run.resumed" and self._run.epoch == 1:
            event = {name: value for name, value in event.items() if name != "previous_status"}
            event |= {"type": "run.started", "status": "queued"}
        if hear := self._options.get("on_event"):
            hear(event)
