"""Short ways to write model requests, and to store them as version 0.1.0 did."""

from datetime import UTC, datetime
from unittest.mock import patch

from firstcause.projections.run.decide import Decider
from tests.support.story import event

NOON = datetime(2026, 3, 10, 12, tzinfo=UTC)
CLAUDE = {"provider": "anthropic", "model": "claude-sonnet-4-5"}
GPT = {"provider": "openai", "model": "gpt-4o"}
CACHED = {"input_tokens": 10, "cache_read_input_tokens": 90_000, "cache_creation_input_tokens": 2000}
CACHED |= {"cache_creation": {"ephemeral_1h_input_tokens": 500}, "output_tokens": 100}
CACHED_USD = (10 * 3 + 90_000 * 0.3 + 1500 * 3.75 + 500 * 6 + 100 * 15) / 1e6


def observed(parent=None, **data):
    return event("run.started", mode="observed", **data, **({"parent": {"run_id": parent}} if parent else {}))


def reply(read=1000, written=100, *, at=NOON, **data):
    """As it stands, it costs $0.0035."""
    usage = {"input_tokens": read, "output_tokens": written}
    return event("model.responded", **{"content": "ok", "usage": usage, **GPT, **data}) | {"at": at}


def failure(usage=None, *, at=NOON, **names):
    partial = {"partial": {"usage": usage}} if usage else {}
    ended = event("model.failed", error={"http_status": 500}, **partial)
    return [event("model.requested", **(names or GPT)) | {"at": at}, ended | {"at": at}]


def requests_by(store, key, **filters):
    field = key.partition(":")[0]
    return {getattr(row, field): row.requests for row in store.usage([key], **filters)}


def append_as_first_released(store, run_id, events):
    """With the facts that 0.1.0 noted: a response's plain input and output, and nothing of a failure."""

    def note_usage(self, record, used, model):
        if record.type == "model.responded":
            record.facts["usage"] = [used.input - used.cache_read - used.cache_write, used.output]

    with patch.object(Decider, "_note_usage", note_usage):
        store.append(run_id, events)
