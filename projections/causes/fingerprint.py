"""Gives the same name to an error wherever it recurs."""

import hashlib
import re
from typing import Any

from firstcause.eventstore import codec
from firstcause.projections.causes.identifiers import identifiers, inner_tool, leaves
from firstcause.projections.secrets.redaction import redact_text

VALUE = "…"
_MAX_READ = 1000
_MAX_KEPT = 160
_QUOTED = re.compile(r"""(?<![A-Za-z0-9])(["'`])(?:(?!\1)[^\n]){1,200}\1(?![A-Za-z0-9])""")
_WORD = re.compile(r"[A-Za-z0-9_#$~/\\][A-Za-z0-9_#$~/\\@%&=?+.:-]*")
_LOOKS_LIKE_A_VALUE = re.compile(r"[0-9@\\]|^[~.]*/|://|/.*[/.]")
_RUN_OF_VALUES = re.compile(rf"{VALUE}(?:[ ,]*{VALUE})+")


def masked(message: str, arguments: Any = None) -> str:
    """The message without its numbers, ids, paths, quotations and the call's own values.

    Behind a router it begins with the tool that was meant, since the router's name tells no two errors apart.
    """
    text = " ".join(message[:_MAX_READ].split())
    # A plain lower-case argument may just as well be a word of the sentence.
    given = {
        value
        for _, value in leaves(arguments)
        if len(value) > 1 and not (value.isalpha() and value.islower())
    }
    for phrase in sorted((v for v in given if " " in v and v in text), key=lambda v: (-len(v), v)):
        text = text.replace(phrase, VALUE)
    given.update(identifiers(arguments))

    def mask_word(found: re.Match[str]) -> str:
        word = found[0].rstrip(".:?")
        return (
            VALUE + found[0][len(word) :] if word in given or _LOOKS_LIKE_A_VALUE.search(word) else found[0]
        )

    text = _WORD.sub(mask_word, _QUOTED.sub(VALUE, text))
    text = _RUN_OF_VALUES.sub(VALUE, text)[:_MAX_KEPT]
    return f"{redact_text(inner)}: {text}" if (inner := inner_tool(arguments)) else text


def fingerprint(
    tool: str | None, provider: str | None, category: str, masked_message: str, arguments: Any = None
) -> str:
    inner = inner_tool(arguments)
    return _digest([tool, provider, category, masked_message]) + (
        routed_suffix(redact_text(inner)) if inner else ""
    )


def routed_suffix(inner: str) -> str:
    """Ends the fingerprints of a tool behind a router. Its name is content, so no table holds that."""
    return f"-{_digest(inner)}"


def _digest(value: Any) -> str:
    return hashlib.sha256(codec.dumps(value)).hexdigest()[:16]
