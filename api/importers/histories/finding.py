"""Finds the histories in a record."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from firstcause.api.importers.histories.details import reply_details
from firstcause.api.importers.histories.langchain import fields_of
from firstcause.api.importers.histories.readers import is_message
from firstcause.api.importers.histories.unread import CONTAINERS, Path
from firstcause.api.importers.histories.vercel import message_of_step
from firstcause.projections.providers.raw import said_in
from firstcause.projections.providers.sent import SentHistory

_MAX_DEPTH = 8
# A log of one exchange keeps the request and the answer apart.
_REQUESTS = ("input", "inputs", "prompt", "query", "request", "body", "messages", "contents")
_ANSWERS = ("output", "outputs", "completion", "response")
_KEYS_OF_AN_ANSWER = frozenset((*_ANSWERS, "steps"))
HALVES = frozenset((*_REQUESTS, *_ANSWERS))
_OWN_TO_A_MESSAGE = ("content", "parts", "artifact")


@dataclass
class Found:
    history: SentHistory
    path: Path
    responses: list[Any] = field(default_factory=list)
    """What the last replies came in, if that is saved apart from the messages."""
    answer: str | None = None
    """A last reply that is saved beside the messages, as plain text."""


@dataclass
class _Half:
    messages: list[Any]
    holder: dict[str, Any]
    key: str | None
    responses: list[Any] = field(default_factory=list)
    other_choices: list["_Half"] = field(default_factory=list)


def has_history(record: Any) -> bool:
    return next(_in_record(record), None) is not None


def find_histories(record: Any) -> list[Found]:
    """The shallowest first, and of those the one under `messages`, or else the longest."""
    return sorted(_in_record(record), key=_rank)


def _rank(found: Found) -> tuple[Any, ...]:
    return len(found.path), found.history.key != "messages", -len(found.history.messages), str(found.path)


def _in_record(record: Any) -> Iterator[Found]:
    """A list that is no history is a list of records, each of which is offered by itself."""
    if isinstance(record, dict) or _is_history(record):
        yield from _within(record, (), {})


def _within(value: Any, path: Path, holder: dict[str, Any]) -> Iterator[Found]:
    if _is_history(value):
        key = path[-1] if path else None
        yield Found(SentHistory(value, holder, key if isinstance(key, str) else None), path)
    elif len(path) >= _MAX_DEPTH:
        return
    elif isinstance(value, list):
        for number, item in enumerate(value):
            if isinstance(item, CONTAINERS):
                yield from _within(item, (*path, number), holder)
    elif isinstance(value, dict):
        yield from _in_holder(value, path)


def _in_holder(holder: dict[str, Any], path: Path) -> Iterator[Found]:
    if is_message(holder):
        for key, value in holder.items():
            if key not in _OWN_TO_A_MESSAGE and _is_history(value):
                yield from _within(value, (*path, key), holder)
        return
    used: tuple[str, ...] = ()
    if not _KEYS_OF_AN_ANSWER.isdisjoint(holder) and (exchange := _exchange_in(holder, path)):
        found, used = exchange
        yield from found
    for key, value in holder.items():
        if key not in used:
            if isinstance(value, CONTAINERS):
                yield from _within(value, (*path, key), holder)
        elif isinstance(value, dict):  # a half may hold further histories
            joined = {id(message) for each in found for message in each.history.messages}
            inner = _within(value, (*path, key), holder)
            yield from (each for each in inner if not joined.issuperset(map(id, each.history.messages)))


def _exchange_in(holder: dict[str, Any], path: Path) -> tuple[list[Found], tuple[str, ...]] | None:
    """A request and its answer as one history for each choice, and the keys that they were under."""
    answers = ((key, _answer_in(holder[key])) for key in _ANSWERS if key in holder)
    answer_key, answer = next((each for each in answers if each[1]), ("", None))
    if steps := _steps_in(holder):
        answer_key, answer = "steps", steps
    if answer is None:
        return _answered_in_text(holder, path)
    request_key, request = next(_requests_in(holder), ("", None))
    if request is None or _repeats(answer.messages, request.messages):
        history = SentHistory(answer.messages, holder, answer_key)
        return (
            ([Found(history, (*path, "steps"), answer.responses)], ("steps", "response")) if steps else None
        )
    found = [
        Found(
            SentHistory(request.messages + choice.messages, {**holder, **request.holder}, request.key),
            (*path, answer_key, "choices", number) if number else (*path, request_key),
            choice.responses,
        )
        for number, choice in enumerate((answer, *answer.other_choices))
    ]
    return found, (request_key, answer_key)


def _answered_in_text(holder: dict[str, Any], path: Path) -> tuple[list[Found], tuple[str, ...]] | None:
    """Only a list of messages shows that a model wrote the text. Any record may have two strings."""
    text = next((holder[key] for key in _ANSWERS if isinstance(holder.get(key), str) and holder[key]), None)
    for key, request in _requests_in(holder) if text else ():
        if not isinstance(request.holder[request.key or key], str):
            history = SentHistory(request.messages, {**holder, **request.holder}, request.key)
            return [Found(history, (*path, key), answer=text)], (key,)
    return None


def _requests_in(holder: dict[str, Any]) -> Iterator[tuple[str, _Half]]:
    for key in _REQUESTS:
        if key in holder and (request := _request_in(holder, key)):
            yield key, request


def _request_in(holder: dict[str, Any], key: str, depth: int = 0) -> _Half | None:
    match holder[key]:
        case str(asked):
            return _Half([{"role": "user", "content": asked}], holder, key)
        case messages if _is_history(messages):
            return _Half(messages, holder, key)
        case [batch] if _is_history(batch):  # LangChain sends a list of histories
            return _Half(batch, holder, key)
        case dict(inner) if depth < _MAX_DEPTH:
            return next(
                filter(None, (_request_in(inner, each, depth + 1) for each in _REQUESTS if each in inner)),
                None,
            )
    return None


def _answer_in(value: Any) -> _Half | None:
    if _is_history(value):
        return _Half(value, {}, None)
    if isinstance(value, list):
        return _answer_in({"choices": value})
    if not isinstance(value, dict):
        return None
    if steps := _steps_in(value):
        return steps
    match value:
        case {"messages": messages} | {"response": {"messages": messages}} if _is_history(messages):
            return _Half(messages, {}, None, [value])
        case {"output": list(items)} if _is_history(items):
            return _Half(items, {}, None, [value])
        case {"output": {"message": message}} if is_message(message):
            return _Half([message], {}, None, [value])
        case (
            {"choices": list(choices)} | {"candidates": list(choices)} | {"generations": [list(choices), *_]}
        ):
            if chosen := _choices_in(value, choices):
                return chosen
        case {"body": dict(body)} if "body" not in body:
            return _answer_in(body)
    if is_message(value):
        return _Half([value], {}, None)
    step = message_of_step(value)
    return _Half([step], {}, None, [value]) if step else None


def _choices_in(response: dict[str, Any], choices: list[Any]) -> _Half | None:
    """The response's usage is for all of them, so it goes with the first alone."""
    model = reply_details(response).get("model")
    halves = [
        _Half([message], {}, None, [{"model": model, **choice}])
        for choice in choices
        if isinstance(choice, dict) and is_message(message := choice.get("message") or choice.get("content"))
    ]
    return _Half(halves[0].messages, {}, None, [response], halves[1:]) if halves else None


def _steps_in(result: dict[str, Any]) -> _Half | None:
    """A result of Vercel's AI SDK. Before version 7, a step repeats the messages of the steps before it."""
    steps = result.get("steps")
    if not (isinstance(steps, list) and steps and all(isinstance(step, dict) for step in steps)):
        return None
    messages: list[Any] = []
    for holder in (*steps, result):
        match holder:
            case {"response": {"messages": list(more)}} if _is_history(more):
                if more[: len(messages)] == messages:
                    messages = more
                elif holder is not result:
                    messages = messages + more
    # A logger may leave out the steps' messages and details.
    messages = messages or list(filter(None, map(message_of_step, steps)))
    responses = [{"response": result.get("response"), **step} for step in steps]
    if not any("usage" in step for step in steps):
        responses[-1]["usage"] = result.get("totalUsage") or result.get("usage")
    return _Half(messages, {}, None, responses) if messages else None


def _repeats(answer: list[Any], request: list[Any]) -> bool:
    """A graph's output is its whole state, which begins with its input."""
    asked = next(filter(None, map(_prompt_in, reversed(request))), None)
    return asked is not None and any(_prompt_in(message) == asked for message in answer)


def _prompt_in(message: Any) -> str | None:
    fields = (fields_of(message) or message) if isinstance(message, dict) else {}
    is_prompt = fields.get("role", fields.get("type")) in ("user", "human")
    said = fields.get("content") or fields.get("parts")
    return said_in({"role": "user", "content": said}) if is_prompt else None


def _is_history(value: Any) -> bool:
    # Half is enough, so that a history with a broken message is reported as that.
    return isinstance(value, list) and 0 < len(value) <= 2 * sum(map(is_message, value))
