"""Logs written event by event, including those that no rule of the store would let a worker write."""

from datetime import UTC, datetime

from firstcause.eventstore.codec import json_safe
from firstcause.eventstore.records import record_of
from firstcause.eventstore.stored import Event
from firstcause.projections.providers import FORMATS
from firstcause.projections.run.evolve import evolve
from firstcause.projections.run.state import RunState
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
        self.state = RunState("r")
        self.add("run.started", mode=mode, tools=TOOLS)

    def add(self, type, id=None, envelope=None, unknown=True, **data):
        seq = len(self.events) + 1
        fields = {"step": max(self.step, 0), "tool_call_id": id, **(envelope or {})}
        stamps = {"run_id": "r", "seq": seq, "id": f"e{seq}", "at": NOW, "recorded_at": NOW, "hash": ""}
        fields.setdefault("facts", self._facts(type, self.state.find(id, fields["step"]), unknown, data))
        self.events.append(Event(type=type, data=json_safe(data), tool=data.get("name"), **stamps, **fields))
        evolve(self.state, record_of(self.events[-1]))
        return self

    def _facts(self, type, known, unknown, data):
        """What a store would note of the event, had it no rules."""
        newest = known.newest_attempt if known else 0
        named = {"fp": known.fingerprint if known else data["name"]} if known or "name" in data else {}
        match type:
            case "run.started":
                return {"mode": data["mode"], "tools": {tool["name"]: tool for tool in data["tools"]}}
            case "model.responded":
                return {
                    "calls": [[each["id"], each["name"], each["name"]] for each in data.get("tool_calls", ())]
                }
            case "model.failed":
                return {"action": "human"}
            case "tool.started":
                return {**named, "attempt": newest + 1}
            case "tool.failed":
                attempt = data.get("attempt") or (newest if known and known.started_at else newest + 1)
                return {"attempt": attempt, "unknown": unknown, "action": "human"}
        noted = {name: data[name] for name in ("role", "decision", "outcome") if name in data}
        return {**named, **noted, "attempt": newest or 1}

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
        self.add("tool.failed", id, unknown=unknown, error={"message": "the raw error"}, **data)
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
