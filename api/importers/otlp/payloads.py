"""The client's own request and reply, which OpenInference keeps whole beside its summary of them.

The summary leaves out error flags and some kinds of call, and lists a provider's own calls as the client's.
"""

from contextlib import suppress
from typing import Any

from firstcause.api.importers.otlp.spans import Span
from firstcause.api.importers.otlp.values import as_object, as_objects
from firstcause.projections import providers
from firstcause.projections.providers.provider import ReplyFields


def reply_in(span: Span) -> ReplyFields | None:
    """As the recorder would have read it."""
    response = as_object(span.first("output.value"))
    # The readers trust an SDK's types, and this may be any JSON, such as the model's own answer.
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        reply = providers.read_reply(response)
        if reply and isinstance(reply.get("usage"), dict):
            return reply
    return None


def request_items_in(span: Span) -> list[dict[str, Any]]:
    """The messages or items that were sent. Bedrock's instrumentation keeps that list alone."""
    sent = span.first("input.value")
    request = as_object(sent)
    lists = (as_objects(request.get(name)) for name in sorted(providers.HISTORY_FIELDS))
    items = next(filter(None, lists), None) or as_objects(sent)
    return items if any("role" in item or providers.is_message(item) for item in items) else []
