"""Logs what LangChain itself has put in the conversation: summaries, and answers that no tool gave."""

from collections.abc import Sequence

from langchain_core.messages import AIMessage, BaseMessage

from firstcause import Event, Run
from firstcause.integrations.langgraph.models import SUMMARIZATION
from firstcause.integrations.langgraph.recording import GraphRecording


def catch_up(recording: GraphRecording, messages: Sequence[BaseMessage]) -> None:
    """Before a request that has these messages."""
    recording.record_answers(messages)
    if recording.is_an_agent and messages and messages[0].additional_kwargs.get("lc_source") == SUMMARIZATION:
        _record_summary(recording, messages[0], messages[1:])


def _record_summary(recording: GraphRecording, summary: BaseMessage, kept: Sequence[BaseMessage]) -> None:
    callbacks, event_id = recording.callbacks, f"summary-{summary.id}"
    if callbacks.compacted and callbacks.compacted[0] == event_id:
        return
    stored = next((each for each in recording.log.of_type("history.compacted") if each.id == event_id), None)
    if stored is None:
        data = {
            "summary": summary.text,
            "keep_steps": _steps_of(recording.run, kept),
            **callbacks.summary_cost,
        }
        (stored,) = recording.run.append({"id": event_id, "type": "history.compacted", "data": data})
    callbacks.compacted, callbacks.summary_cost = (event_id, stored.seq), {}


def _steps_of(run: Run, kept: Sequence[BaseMessage]) -> int:
    """How many of the newest steps they span. A step may have no message, and a message no step."""
    replies = list(run.store.events(run.run_id, type="model.responded", exact=True))
    first = len(replies)
    for message in reversed(kept):
        if isinstance(message, AIMessage):
            first = next((at for at in reversed(range(first)) if _is_the_same(replies[at], message)), first)
    return len({reply.step for reply in replies[first:]})


def _is_the_same(reply: Event, message: AIMessage) -> bool:
    logged = [call["id"] for call in reply.data.get("tool_calls") or ()]
    return logged == [call["id"] for call in message.tool_calls] and (
        bool(logged) or (reply.data.get("content") or "") == message.text
    )
