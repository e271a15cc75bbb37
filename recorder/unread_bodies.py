"""Tells a body that an SDK could not read from text that a model wrote.

OpenAI's and Anthropic's clients return a body of status 200 that is no JSON as a `str`, and a function that
wraps one passes it on. Its content cannot tell, since a model may be asked for a login page or an error page.
So the clients' parsers are made to give that text a type of its own. Nothing else about them changes.
"""

import sys
import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

from pydantic import BaseModel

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
        if type(parsed) is not str:
            return parsed
        expected = keywords.get("to") or getattr(response, "_cast_to", None)
        is_unread = isinstance(expected, type) and issubclass(expected, BaseModel)
        return UnreadBody(parsed) if is_unread else parsed

    return parse_and_mark
