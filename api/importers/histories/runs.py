"""Makes a run of each history in a record."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from firstcause.api.importers.failures import has_error, reported_error
from firstcause.api.importers.format import Format, IdTaken, Importable, ObservedRun, Unreadable, run_id_of
from firstcause.api.importers.histories.conversation import Conversation
from firstcause.api.importers.histories.details import as_name, reply_details
from firstcause.api.importers.histories.finding import HALVES, Found, find_histories
from firstcause.api.importers.histories.readers import read_history
from firstcause.api.importers.histories.unread import Taken, check_all_taken, path_text
from firstcause.api.importers.snapshots import Snapshot
from firstcause.eventstore.codec import json_safe
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.stored import Event
from firstcause.projections.drafts import present
from firstcause.projections.providers.history import IMPORTED_FROM
from firstcause.projections.providers.sent import SPEAKERS, BrokenHistory, SentHistory
from firstcause.projections.secrets.redaction import redact

_MAX_LABELS = 32
_MAX_LABEL_LENGTH = 120
_PLACE = "firstcause.place"
_TELLING_TYPES = ("model.responded", "model.failed", "tool.succeeded", "tool.failed", "run.failed")


class _History(ObservedRun):
    """Its id is the record's digest, so a run that has the id already was made of the same record."""

    def save(self, store: Any) -> Iterable[Event]:
        try:
            return super().save(store)
        except Refused as refusal:
            if refusal.code != "id_conflict":
                raise
        known: list[Event] = list(store.events(self.run_id))
        ours = Counter(event["type"] for event in self.events if event["type"] in _TELLING_TYPES)
        theirs = Counter(event.type for event in known if event.type in _TELLING_TYPES)
        if ours == theirs or any(event.erased for event in known):
            return known  # it was read under another policy, or with fewer details
        # An earlier release misread the record, and what is stored never changes.
        self.events[0]["data"]["labels"] |= {"rereading_of": self.run_id}
        self.run_id = run_id_of("import", [self.run_id, "again"])
        raise IdTaken


@dataclass
class _Reading:
    found: Found
    fields: dict[str, Any]
    conversation: Conversation
    format: str

    def is_copy_of(self, other: "_Reading") -> bool:
        """A record may hold a history twice: whole and in part, or as two programs spell it."""
        ours, theirs = self.conversation, other.conversation
        return ours.gist <= theirs.gist and (self.format != other.format or ours.outputs <= theirs.outputs)


def _slot(found: Found) -> tuple[Any, ...]:
    """Histories in the same slot, such as the `messages` of two trials, are two runs however alike."""
    last = found.path[-1] if found.path else None
    halves = [step for step in found.path if step in HALVES]
    return len(found.path), last if isinstance(last, str) else None, halves


class Histories(Format):
    has_records_that_stand_alone = True
    _searched: tuple[Any, list[Found]] = (None, [])
    """A record is read just after it is recognised, and need not be searched twice."""

    def recognises(self, record: Any) -> bool:
        return bool(self._histories_in(record))

    def _histories_in(self, record: Any) -> list[Found]:
        if self._searched[0] is not record:
            self._searched = record, find_histories(record)
        return self._searched[1]

    def read(self, record: Any) -> Iterable[Importable]:
        record_id = run_id_of("import", record)
        first, *others = self._histories_in(record)
        others = [found for found in others if not _has_only_prompts(found)]
        readings = [_read(found, record, is_named=bool(others)) for found in (first, *others)]
        taken = Taken()
        for reading in readings:
            taken.add(reading.conversation.taken)
        check_all_taken(record, taken)
        kept = _without_copies(readings)
        runs: list[Importable] = []
        for reading in kept:
            run_id = record_id if reading is kept[0] else run_id_of("import", [record_id, reading.found.path])
            place = {_PLACE: path_text(reading.found.path)} if len(kept) > 1 else {}
            runs += self._runs(run_id, reading, place)
        return runs

    def _runs(
        self, run_id: str, reading: _Reading, labels: dict[str, Any], parent: dict[str, Any] | None = None
    ) -> Iterator[Importable]:
        """The history's run, and then those of its sub-agents."""
        fields, conversation = reading.fields, reading.conversation
        agent = as_name(fields.get("agent") or fields.get("app_name") or fields.get("appName"))
        labels = {**_labels(fields), **labels, IMPORTED_FROM: reading.format}
        if conversation.session_id:
            session = Snapshot(conversation.session_id, self.effect_of, agent, labels)
            session.tools.update(conversation.tools)
            for event in conversation.events(_id_in_session):
                session.add(**event)
            yield session
        else:
            tools = [{"name": name, "effect": self.effect_of(name)} for name in conversation.tools]
            started = {"mode": "observed", "agent": agent, "tools": tools, "labels": labels}
            events = conversation.events(lambda position, _: f"e{position + 2}")
            start = present(
                id="e1", type="run.started", data=started | present(parent=parent), at=events[0].get("at")
            )
            yield _History(run_id, [start, *events])
        for call, messages in conversation.sub_agents:
            inner = _read(Found(SentHistory(messages, {"agent": call.name}, None), ()), {}, is_named=False)
            check_all_taken(messages, inner.conversation.taken)
            child_id = run_id_of("import", [run_id, call.where])
            yield from self._runs(child_id, inner, {}, {"run_id": run_id, **call.where})


def _id_in_session(position: int, type: str) -> str:
    """The end shares the last event's position, and so leaves the next one free."""
    return f"{position - 1}.{type}" if type.startswith("run.") else f"{position}.main"


def _has_only_prompts(found: Found) -> bool:
    return not found.answer and all(message.get("role") in SPEAKERS for message in found.history.objects)


def _read(found: Found, record: Any, *, is_named: bool) -> _Reading:
    holder = found.history.holder
    fields = {**record, **holder} if isinstance(record, dict) else {}
    conversation = Conversation(reply_details({**fields, "response": None}).get("model"))
    conversation.note_time(fields)
    history = SentHistory(
        [json_safe(message) for message in found.history.messages], holder, found.history.key
    )
    try:
        format = read_history(history, fields, conversation)
    except BrokenHistory as error:
        raise Unreadable(f"{path_text(found.path)}: {error}" if is_named else str(error)) from None
    if conversation.is_empty:
        raise Unreadable("the history has no whole message")
    if found.answer and conversation.awaits_reply:
        conversation.add_step(found.answer, [], None, saved=reply_details(fields))
        fields = {name: value for name, value in fields.items() if value is not found.answer}
    conversation.detail_last_replies(found.responses)
    for saved in (holder, holder.get("response")):
        if isinstance(saved, dict) and has_error(saved):
            conversation.fail_run(reported_error(saved))
    return _Reading(found, fields, conversation, format)


def _without_copies(readings: list[_Reading]) -> list[_Reading]:
    """A list of nothing but prompts is a run only if the record has no other."""
    happened = [each for each in readings if not each.conversation.is_only_prompts] or readings[:1]
    kept: dict[str, list[_Reading]] = {}
    # The fullest come first, so that a copy meets its original.
    for reading in sorted(happened, key=lambda each: -len(each.conversation.gist)):
        slot = str(_slot(reading.found))
        if not any(
            reading.is_copy_of(other) for key, others in kept.items() if key != slot for other in others
        ):
            kept.setdefault(slot, []).append(reading)
    chosen = {id(reading) for same_slot in kept.values() for reading in same_slot}
    return [reading for reading in happened if id(reading) in chosen]


def _labels(fields: dict[str, Any]) -> dict[str, Any]:
    """The short scalars beside the history, such as a task's id and its reward, less any credential."""
    labels = {key: fields[key] for key in sorted(fields) if as_name(key) and _is_label(fields[key])}
    redacted = redact(labels)
    return dict([(key, value) for key, value in labels.items() if redacted.get(key) == value][:_MAX_LABELS])


def _is_label(value: Any) -> bool:
    if isinstance(value, str):
        return 0 < len(value) <= _MAX_LABEL_LENGTH and value.isprintable()
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, int) and value.bit_length() < 64
