"""Logs written event by event, including those that no rule of the store would let a worker write."""

from datetime import UTC, datetime

from firstcause.eventstore.codec import json_safe
from firstcause.eventstore.stored import Event
from firstcause.projections.providers import FORMATS
from firstcause.projections.transcripts import build_transcript
from tests.support.provider_rules import check

NOW = datetime(2026, 1, 1, tzinfo=UTC)
TOOLS = [
    {"name": "lookup", "effect": "read"},
    {"name": "refund"},
    {"name": "delete", "needs_approval": True},
]


def call(id="c1", name="refund", arguments=None, **more):
    return {"id": id, "name": name, "arguments": {"order": "A1"} if arguments is None else arguments, **more}


class Log:
    def __init__(self, mode="guarded"):
        self.events = []
        self.step = -1
        self.add("run.started", mode=mode, tools=TOOLS)

    def add(self, type, id=None, envelope=None, **data):
        seq = len(self.events) + 1
        fields = {"step": max(self.step, 0), "tool_call_id": id, **(envelope or {})}
        stamps = {"run_id": "r", "seq": seq, "id": f"e{seq}", "at": NOW, "recorded_at": NOW, "hash": ""}
        self.events.append(Event(type=type, data=json_safe(data), **stamps, **fields))
        return self

    def user(self, content="Refund my order"):
        return self.add("message.added", role="user", content=content)

    def system(self, content):
        return self.add("message.added", role="system", content=content)

    def reply(self, *calls, **data):
        self.step += 1
        return self.add("model.responded", tool_calls=calls, **data)

    def started(self, id="c1", **data):
        return self.add("tool.started", id, **data)

    def succeeded(self, result, id="c1", **more):
        return self.add("tool.succeeded", id, result=result, **more)

    def failed(self, safe_message, id="c1", unknown=False, fields=(), **data):
        self.add("tool.failed", id, error={"message": "the raw error"}, **data)
        return self.classified(safe_message=safe_message, outcome_unknown=unknown, fields=fields)

    def classified(self, **data):
        return self.add("error.classified", envelope={"caused_by": self.events[-1].id}, **data)

    def transcript(self, format="openai", **options):
        transcript = build_transcript(self.events, format, **options)
        check(transcript, format)
        return transcript

    def results(self):
        """The results, which must be the same in every format."""
        first, *others = [check(build_transcript(self.events, format), format) for format in FORMATS]
        assert all(other == first for other in others)
        return first
