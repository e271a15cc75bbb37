"""What is left of a call's arguments without their wording, and without the ids that only its run has."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from firstcause.eventstore import codec
from firstcause.projections.diff.calls import MadeCall
from firstcause.projections.providers.history import Message
from firstcause.projections.run.digests import digest, key_arguments

Turns = Sequence[MadeCall | Message]

# Prose is known by the argument's name. An address, a command and a query are made of words too.
_PROSE = re.compile(
    r"(?:^|_)(?:body|comment|description|explanation|justification|message|notes?|question|reason|reasoning"
    r"|subject|summary|text|thought|title)$"
)
_ID_NAME = re.compile(r"(?:^|_)ids?$")
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])|-")
_TOKEN = re.compile(r"\w+(?:[-.:]\w+)*")
_DIGIT, _LETTER = re.compile(r"\d"), re.compile(r"[^\W\d_]")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_SHORTEST_ID = 4


def ids_of(turns: Turns) -> set[str]:
    """Every id that a run has seen or used."""
    return {
        found
        for turn in turns
        for value in ([turn.content] if isinstance(turn, Message) else [turn.arguments, _parsed(turn.result)])
        for _, found in _ids_in(value)
    }


def essences(turns: Turns, others_ids: set[str]) -> dict[MadeCall, Any]:
    """An id that a result gave this run, and that the other run never saw, stands for where it came from."""
    sources: dict[str, str | None] = {}
    made: Counter[str] = Counter()
    found = {}
    for turn in turns:
        if isinstance(turn, Message):
            sources |= _uuids_in(turn.content, sources)
            for _, said in _ids_in(turn.content):
                sources.setdefault(said, None)
            continue
        essence = found[turn] = _essence(turn.arguments, "", sources, writes=turn.effect != "read")
        if turn.result is not None:
            request = digest(b"", [turn.tool, essence])
            made[request] += 1
            for path, given in _ids_in(_parsed(turn.result)):
                sources.setdefault(
                    given, None if given in others_ids else f"{request} {made[request]} {path}"
                )
            sources |= _uuids_in(turn.result, sources)
    return found


def _uuids_in(value: Any, known: dict[str, str | None]) -> dict[str, None]:
    """The new ones, wherever they stand: in a key, a link or a longer id. None of them was made up."""
    found = map(str.lower, _UUID.findall(codec.dumps(value).decode()))
    return dict.fromkeys(each for each in found if each not in known)


def _essence(value: Any, name: str, sources: dict[str, str | None], *, writes: bool) -> Any:
    if isinstance(value, dict):
        return {key: _essence(each, key, sources, writes=writes) for key, each in value.items()}
    if isinstance(value, list):
        return [_essence(each, name, sources, writes=writes) for each in value]
    if _is_an_id(value, name):
        if source := sources.get(str(value)):
            return {"\0from": source}
        is_made_up = str(value).lower() not in sources and _UUID.fullmatch(str(value))
        return {"\0made up": True} if is_made_up else value
    if isinstance(value, str) and is_prose(name, value):
        # An amount or an order in the text of a mail is more than wording.
        figures = [token for token in _TOKEN.findall(value) if _DIGIT.search(token)] if writes else []
        return {"\0prose": sorted({sources.get(token) or token for token in figures})}
    return value


def is_prose(name: str, text: str) -> bool:
    return bool(_PROSE.search(_snake_case(name))) and " " in text.strip()


def _ids_in(value: Any, name: str = "", path: str = "") -> Iterator[tuple[str, str]]:
    """Each id with its place."""
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _ids_in(each, key, f"{path}.{key}")
    elif isinstance(value, list):
        for place, each in enumerate(value):
            yield from _ids_in(each, name, f"{path}[{place}]")
    elif _is_an_id(value, name):
        yield path, str(value)
    elif isinstance(value, str):
        # An id has a digit, which rules most words out at once.
        tokens = (token for token in filter(_DIGIT.search, _TOKEN.findall(value)) if _is_an_id(token, ""))
        yield from ((f"{path}#{place}", token) for place, token in enumerate(tokens))


def _is_an_id(value: Any, name: str) -> bool:
    if type(value) not in (str, int) or not _TOKEN.fullmatch(text := str(value)) or _DATE.match(text):
        return False
    if len(text) >= _SHORTEST_ID and _DIGIT.search(text) and _LETTER.search(text):
        return True
    return bool(name and _ID_NAME.search(_snake_case(name)))


def _snake_case(name: str) -> str:
    return _WORD_START.sub("_", name).lower()


def _parsed(result: Any) -> Any:
    """A result is often JSON text."""
    return key_arguments(result, None)


def differing_fields(one: Any, other: Any) -> list[str]:
    if not (isinstance(one, dict) and isinstance(other, dict)):
        return []
    return [
        name
        for name in one | other
        if (name in one) != (name in other) or codec.canonical(one[name]) != codec.canonical(other[name])
    ]
