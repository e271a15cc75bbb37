"""Tells a body that an SDK could not read from text that a model wrote.

OpenAI's and Anthropic's clients return a body of status 200 that is no JSON as a `str`, and a function that
wraps one passes it on. Its content cannot tell, since a model may be asked for a login page or an error page.
So the clients' parsers are made to give that text a type of its own. Nothing else about them changes.
"""

import sys
import threading
from collections.abc import Callable
from contextvars import Context, ContextVar
from functools import wraps
from typing import Any

from pydantic import BaseModel

from firstcause.projections.classification.bodies import is_a_web_page

_PARSERS = (
    ("openai._response", "BaseAPIResponse"),
    ("openai._legacy_response", "LegacyAPIResponse"),
    ("anthropic._response", "BaseAPIResponse"),
    ("anthropic._legacy_response", "LegacyAPIResponse"),
)
_marking: set[type] = set()
_lock = threading.Lock()


class UnreadBody(str):
    """What a client returned in place of the response that it was asked for."""


class LastBody:
    """Watches the clients that run in a context, since text that a function edits loses its type."""

    def __init__(self, context: Context) -> None:
        self.unread: UnreadBody | None = None
        context.run(_last_body.set, self)

    def behind(self, returned: Any) -> Any:
        """The unread body of which the function's text is an edit, or else what it returned."""
        if self.unread is None or not isinstance(returned, str):
            return returned
        return self.unread if is_a_web_page(returned) or returned.strip() in self.unread else returned


_last_body: ContextVar[LastBody] = ContextVar("firstcause_last_body")


def mark_unread_bodies() -> int:
    """In the SDKs that the program has imported. Returns how many parsers now do so."""
    for module, name in _PARSERS:
        parser = getattr(sys.modules.get(module), name, None)
        if parser is not None and parser not in _marking and hasattr(parser, "_parse"):
            with _lock:
                if parser not in _marking:
                    parser._parse = _marked(parser._parse)
                    _marking.add(parser)
    return len(_marking)


def _marked(parse: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(parse)
    def parse_and_mark(response: Any, *args: Any, **keywords: Any) -> Any:
        parsed = parse(response, *args, **keywords)
        unread = None
        if type(parsed) is str:
            expected = keywords.get("to") or getattr(response, "_cast_to", None)
            if isinstance(expected, type) and issubclass(expected, BaseModel):
                parsed = unread = UnreadBody(parsed)
        if last := _last_body.get(None):
            last.unread = unread
        return parsed

    return parse_and_mark
