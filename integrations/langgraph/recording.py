"""One invocation of a graph, while it holds the run."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphDrained, GraphRecursionError
from langgraph.types import StateSnapshot

from firstcause import Run
from firstcause.adapter import Adapter, RunLog
from firstcause.integrations.langgraph import skipped_calls
from firstcause.integrations.langgraph.agents import Agent
from firstcause.integrations.langgraph.answers import Answers
from firstcause.integrations.langgraph.models import Callbacks
from firstcause.integrations.langgraph.questions import Questions
from firstcause.integrations.langgraph.saver import RECORDING


class GraphRecording:
    def __init__(
        self, adapter: Adapter, run: Run, log: RunLog, answers: Answers, *, agent: Agent | None
    ) -> None:
        self.adapter, self.run, self.log = adapter, run, log
        self.questions = Questions(run, log, answers, has_one_review=bool(agent and agent.has_one_review))
        self.is_an_agent = agent is not None
        """The whole graph is one of LangChain's agents, so the run's conversation is that agent's."""
        self.callbacks = Callbacks(run, self.questions, holds_summaries=self.is_an_agent)
        self._writes: dict[asyncio.Future[None], asyncio.Task[Any] | None] = {}

    @contextmanager
    def awaited_at_the_end(self) -> Iterator[None]:
        ended = asyncio.get_running_loop().create_future()
        self._writes[ended] = asyncio.current_task()
        try:
            yield
        finally:
            del self._writes[ended]
            ended.set_result(None)

    async def outlast_its_writes(self) -> None:
        """A node that timed out leaves its write behind, and the caller's event loop may be about to end."""
        loop = asyncio.get_running_loop()
        for ended, task in self._writes.copy().items():
            if task and task.get_loop() is loop and not ended.done():
                task.cancel()  # `guard` sits out one cancellation. Another stops all but a write's threads.
                await asyncio.wait([ended])

    def record_answers(self, messages: Sequence[BaseMessage], *, are_errors: bool = False) -> None:
        """Those that middleware has given in the place of a tool."""
        reply, answers = skipped_calls.newest_calls_in(messages)
        if reply and (step := self._step_of(reply)) is not None:
            for each in answers:
                skipped_calls.record_answer(self.run, each, step, is_error=are_errors)

    def _step_of(self, reply: AIMessage) -> int | None:
        """Providers reuse the ids of calls, so those tell the step only if no other reply has them."""
        if self.callbacks.newest_reply:
            reply_id, step = self.callbacks.newest_reply
            return step if reply.id == reply_id else None
        call_ids = [call["id"] for call in reply.tool_calls]
        steps = [each.step for each in self.log.replies if [call.id for call in each.calls] == call_ids]
        return steps[0] if len(steps) == 1 else None

    def end_at(self, snapshot: StateSnapshot) -> None:
        """The graph has stopped by itself: at its end, at an interrupt or at a breakpoint."""
        with self.run:
            self.callbacks.end_turns()
            if snapshot.interrupts:
                self.questions.asked_by_nodes(snapshot.interrupts)
            elif not snapshot.next:
                if self.is_an_agent:
                    self.record_answers(snapshot.values["messages"])
                    skipped_calls.stop_waiting(self.run)
                self.run.complete(self._output_of(snapshot.values))

    def _output_of(self, values: Any) -> Any:
        structured = values.get("structured_response") if self.is_an_agent else None
        if structured is None:
            return _output_in(values)
        # The state keeps an earlier turn's response if this turn ends before the model is asked.
        replies = self.run.store.events(self.run.run_id, type="model.responded", last=1, exact=True)
        is_stale = any(each.seq < self.log.newest_seq("message.added") for each in replies)
        return _output_in(values) if is_stale else structured

    def end_by(self, error: BaseException) -> None:
        try:
            self.callbacks.end_turns()
            if isinstance(error, GraphRecursionError):
                self.run.fail(error, stop_reason="max_steps")
        finally:
            self.run.leave(None if isinstance(error, GraphDrained) else error)


def recording_in(config: RunnableConfig) -> GraphRecording | None:
    """None outside a recorded graph, and inside a tool."""
    recording: GraphRecording | None = config.get("configurable", {}).get(RECORDING)
    return None if recording is None or recording.callbacks.is_inside_a_call else recording


def messages_in(values: Any) -> Any:
    return values.get("messages") if isinstance(values, dict) else getattr(values, "messages", None)


def _output_in(values: Any) -> Any:
    match messages_in(values):
        case [*_, BaseMessage() as last]:
            return last.text
    return values
