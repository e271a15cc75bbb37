"""Reads the writes that a run has made, in the form in which a fork is told of them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from sqlalchemy import Connection

from firstcause.api.local.change import Change
from firstcause.api.local.write_forms import fingerprints, forms_of
from firstcause.eventstore import codec, log
from firstcause.eventstore.clock import to_time
from firstcause.eventstore.log import RunKey
from firstcause.eventstore.own_events import WriteKnown, WriteKnownData
from firstcause.eventstore.records import COPIED, Record, read_event
from firstcause.eventstore.stored import Event
from firstcause.projections.causes.failures import arguments_in
from firstcause.projections.run import rules
from firstcause.projections.run.calls import Call, CallKey
from firstcause.projections.run.decide_tool_events import ONLY_A_PERSON_ANSWERS
from firstcause.projections.run.evolve import evolve
from firstcause.projections.run.state import RunState

_KEPT_OF_A_LARGE_RESULT = 64 * 1024
_ACTING = ("tool.started", "tool.succeeded", "tool.failed", "receipt.checked", "decision.recorded")


def record_at(connection: Connection, run: RunKey, seq: int) -> Record:
    [record] = log.read_run(connection, run, after=seq - 1, until=seq)
    return record


@dataclass
class Write:
    facts: WriteKnown.Facts
    """All but those that depend on the fork."""
    data: dict[str, Any]
    """Empty if its run is erased."""
    at: int

    def fingerprints(self, key: bytes) -> list[str]:
        forms = [self.data["arguments"], *self.data["compared_as"]] if self.data else []
        return fingerprints(key, self.facts["tool"], forms)

    def tell(self, fork: Change, bearing: str) -> None:
        facts = {COPIED: self.facts["of"][0], **self.facts, "fork": fork.state.run_id, "bearing": bearing}
        event = WriteKnown(at=to_time(self.at), data=WriteKnownData(**self.data))
        # An erased run has no key, and the arguments could be guessed from a digest without one.
        fingerprints = [] if fork.state.erased else self.fingerprints(fork.head.salt)
        fork.append_own(event, facts | {"fps": fingerprints})


class RunWrites:
    """One run's own writes. It holds a few numbers for each call, and reads content write by write."""

    def __init__(self, connection: Connection, run: RunKey, records: Iterable[Record] | None = None) -> None:
        """`records` are the run's events, if the caller reads them in its own way."""
        self._connection, self._run = connection, run
        self.state = RunState(run.run_id)
        self._acted_at: dict[CallKey, int] = {}
        self._newest: dict[tuple[str, CallKey], int] = {}
        self._known_seqs: dict[tuple[Any, ...], int] = {}
        self._event_at = lru_cache(4)(self._read)
        for record in log.read_run(connection, run, content=False) if records is None else records:
            evolve(self.state, record)
            self._note(record)
        rules.check_understood(self.state)

    def _note(self, record: Record) -> None:
        if record.type == "write.known" and record.facts["fork"] == self._run.run_id:
            self._known_seqs[tuple(record.facts["of"])] = record.seq
        if record.tool_call_id is None:
            return
        key = (record.step or 0, record.tool_call_id)
        if record.type in _ACTING and COPIED not in record.facts:
            self._acted_at[key] = record.recorded_at
        if record.type == "approval.requested" or (
            record.type == "tool.started" and "compared_as" in record.facts
        ):
            self._newest[record.type, key] = record.seq

    def _read(self, seq: int) -> Event:
        return read_event(record_at(self._connection, self._run, seq))

    def _newest_data(self, kind: str, call: Call) -> dict[str, Any]:
        seq = self._newest.get((kind, call.key))
        return self._event_at(seq).data if seq else {}

    def known(self) -> Iterator[Write]:
        """Those of the runs before it, if it is a fork."""
        for seq in self._known_seqs.values():
            record = record_at(self._connection, self._run, seq)
            facts: Any = record.facts
            yield Write(facts, read_event(record).data, record.happened_at)

    def calls(self) -> list[Call]:
        """Those that it has itself made or tried, and that are no reads."""
        found = (self.state.find(call_id, step) for step, call_id in self._acted_at)
        return [call for call in found if call and call.effect != "read" and not call.inherited]

    def write_of(self, call: Call, anchor: list[Any] | None = None, delegates: bool = False) -> Write | None:
        """None for a call that has surely changed nothing."""
        if (ending := self._ending_of(call)) is None:
            return None
        facts: WriteKnown.Facts = {
            "of": [self._run.run_id, call.step, call.id],
            "anchor": anchor,
            "tool": call.tool,
            "operation_id": call.operation_id,
            "ending": ending,
            "repeatable": bool(self.state.spec(call.tool).get("repeatable")),
            "delegates": delegates,
        }
        return Write(facts, {} if self.state.erased else self._content_of(call), self._acted_at[call.key])

    def _ending_of(self, call: Call) -> Literal["done", "answered", "unsettled", "refused"] | None:
        if call.settled == "supplied":
            # Such an answer may be a yes, and no fork inherits one.
            is_an_answer = (
                self._newest_data("approval.requested", call).get("reason") == ONLY_A_PERSON_ANSWERS
            )
            return "answered" if is_an_answer else "done"
        if call.settled == "succeeded":
            return "done"
        return "unsettled" if call.unsettled_attempt else "refused" if call.refused_attempt else None

    def _content_of(self, call: Call) -> dict[str, Any]:
        tool, arguments = call.tool or "", arguments_in(self._event_at(call.named_seq), call.id)
        compared_as = self._newest_data("tool.started", call).get("compared_as")
        forms = forms_of(self.state, tool, arguments, compared_as, self._event_at)
        others = {codec.canonical(form): form for form in forms if form != arguments}
        data = {"arguments": arguments, "compared_as": list(others.values())}
        if call.settled not in ("succeeded", "supplied") or call.answer_seq is None:
            return data
        answer = self._event_at(call.answer_seq)
        result = answer.data.get("result")
        data |= {"result": result, "truncated": bool(answer.data.get("truncated"))}
        data["result_lost"] = result is None and answer.type == "receipt.checked"
        if len(codec.dumps(data)) > codec.MAX_EVENT_BYTES:
            beginning = codec.dumps(result)[:_KEPT_OF_A_LARGE_RESULT].decode(errors="ignore")
            data |= {"result": beginning, "truncated": True}
        return data
