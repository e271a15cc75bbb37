"""Message histories in a provider's own format."""

import math
from collections.abc import Iterable
from typing import Any

from firstcause.api.importers.format import Format, ObservedRun, Unreadable, run_id_of
from firstcause.api.importers.histories.conversation import Conversation
from firstcause.api.importers.histories.finding import find_history
from firstcause.eventstore.errors import Refused
from firstcause.eventstore.events import MAX_NAME_LENGTH
from firstcause.eventstore.stored import Event
from firstcause.projections.providers import provider_of_history
from firstcause.projections.providers.history import IMPORTED_FROM
from firstcause.projections.providers.sent import BrokenHistory
from firstcause.projections.secrets.redaction import redact

_MAX_LABELS = 32
_MAX_LABEL_LENGTH = 120


class _History(ObservedRun):
    def save(self, store: Any) -> Iterable[Event]:
        try:
            return super().save(store)
        except Refused as refusal:
            if refusal.code != "id_conflict":
                raise
            # The id is the record's digest, so this is the same record, read before under another policy.
            known: Iterable[Event] = store.events(self.run_id)
            return known


class Histories(Format):
    def recognises(self, record: Any) -> bool:
        return find_history(record) is not None

    def read(self, record: Any) -> Iterable[ObservedRun]:
        found = find_history(record)
        assert found is not None
        provider = provider_of_history(found)
        fields = {**record, **found.holder} if isinstance(record, dict) else {}
        conversation = Conversation(_name(fields.get("model")))
        system = fields.pop(provider.system_field, None)
        if isinstance(system, str | list):
            conversation.add_message("system", system, None)
        try:
            provider.read_history(found.messages, conversation)
        except BrokenHistory as error:
            raise Unreadable(str(error)) from None
        started = {
            "mode": "observed",
            "agent": _name(fields.get("agent")),
            "tools": [{"name": name, "effect": self.effect_of(name)} for name in conversation.tools],
            "labels": {**_labels(fields), IMPORTED_FROM: provider.format},
        }
        return [_History(run_id_of("import", record), conversation.events(started))]


def _name(value: Any) -> str | None:
    return (
        value
        if isinstance(value, str) and 0 < len(value) <= MAX_NAME_LENGTH and value.isprintable()
        else None
    )


def _labels(fields: dict[str, Any]) -> dict[str, Any]:
    """The short scalars beside the history, such as a task's id and its reward, less any credential."""
    labels = {key: fields[key] for key in sorted(fields) if _name(key) and _is_label(fields[key])}
    redacted = redact(labels)
    return dict([(key, value) for key, value in labels.items() if redacted.get(key) == value][:_MAX_LABELS])


def _is_label(value: Any) -> bool:
    if isinstance(value, str):
        return 0 < len(value) <= _MAX_LABEL_LENGTH and value.isprintable()
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, int) and value.bit_length() < 64
