"""Phaseo's saved runs and DevTools rows."""

from collections.abc import Iterable
from typing import Any

from firstcause.api.importers.format import EffectOf, Format, Importable, Unreadable
from firstcause.api.importers.histories.unread import Taken, check_all_taken
from firstcause.api.importers.phaseo.run import PhaseoRun
from firstcause.api.importers.phaseo.shapes import Result, Row, RowMetadata

_ROW_TYPES = ("agent.run", "agent.continue")
_METADATA_KEYS = {"session_id", "started_at", "sdk"}


class Phaseo(Format):
    """A run has a row for each time it was started or continued, so it is stored at the end of the file."""

    def __init__(self, effect_of: EffectOf) -> None:
        super().__init__(effect_of)
        self.runs: dict[str, PhaseoRun] = {}

    def recognises(self, record: Any) -> bool:
        match record:
            case {"run": {"agent_id": _, "status": _}} | {"Run": {"AgentID": _, "Status": _}}:
                return True
        if not isinstance(record, dict):
            return False
        return record.keys() == _METADATA_KEYS or (record.get("type") in _ROW_TYPES and "request" in record)

    def read(self, record: Any) -> Iterable[Importable]:
        if record.keys() == _METADATA_KEYS:
            return ()  # DevTools keeps metadata.json beside the rows, and it holds no run
        if record.get("type") not in _ROW_TYPES:
            result = Result.read(record, "Phaseo run")
            check_all_taken(record, _taken_from(result))
            self._run(result.run.id, result.run.agent_id).take(result, None)
            return ()
        row = Row.read(record, "Phaseo DevTools row")
        if row.response:
            check_all_taken({"response": record["response"]}, _taken_from(row.response))
            self._run(row.response.run.id, row.response.run.agent_id).take(row.response, row.timestamp)
        elif row.error:
            metadata = row.metadata or RowMetadata()
            self._run(metadata.run_id or row.id, metadata.agent_id).fail(row.error, row.timestamp)
        else:
            raise Unreadable("a Phaseo DevTools row has neither a response nor an error")
        return ()

    def finish(self) -> Iterable[Importable]:
        return [run for run in self.runs.values() if run.events]

    def _run(self, run_id: str, agent: str | None) -> PhaseoRun:
        return self.runs.setdefault(run_id, PhaseoRun(run_id, self.effect_of, agent))


def _taken_from(result: Result) -> Taken:
    taken = Taken()
    for message in result.run.messages or result.messages:
        if message.role == "assistant":
            for call in message.tool_calls:
                taken.call(call.id, call.name)
        elif message.role == "tool":
            taken.result(message.tool_call_id, None, message.is_error)
    return taken
