"""A write's subjects: the values that may name what it acts on, as an order's number does.

Two writes of different tools that share one may be a booking and its cancellation.
"""

import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from firstcause.projections.causes.identifiers import leaves, may_name_a_thing, words
from firstcause.projections.diff.essence import is_prose
from firstcause.projections.run.digests import key_arguments
from firstcause.projections.run.inheritance import may_be_linked
from firstcause.projections.secrets.redaction import REDACTED, mask

_UNLIKE_A_WORD = re.compile(r"[\d/@._]")


def subjects_in_arguments(arguments: Any) -> set[str]:
    """Whole values, and the ids within a URL or a command. A credential is common to unrelated calls."""
    found = set()
    for name, text in _values_in(mask(key_arguments(arguments, None))):
        found.add(text)
        if not is_prose(name, text):
            found.update(filter(_UNLIKE_A_WORD.search, words(text)))
    return found - {REDACTED}


def subjects_in_result(result: Any) -> set[str]:
    """Any word of it may be the reference of what the write has made."""
    return {each for _, text in _values_in(key_arguments(result, None)) for each in (text, *words(text))}


def link_test(arguments: Any, result: Any) -> Callable[[Any], bool]:
    """Tells by its arguments whether a later write may share a subject with this one."""
    own = subjects_in_arguments(arguments) | subjects_in_result(result)
    return lambda later: may_be_linked(subjects_in_arguments(later), own)


def _values_in(value: Any) -> Iterator[tuple[str, str]]:
    return (leaf for leaf in leaves(value, longest=sys.maxsize) if may_name_a_thing(*leaf))
