"""Reads a signal from a live exception by its attributes, so that no library has to be imported."""

import errno
import sys
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from types import FrameType
from typing import Any, TypeVar

from firstcause.eventstore.codec import json_safe
from firstcause.eventstore.signals import NotApplied, Signal
from firstcause.projections.classification import bodies

T = TypeVar("T")

_MOST_ERRORS = 100
_DEEPEST = 12
_LONGEST = 256 * 1024
_CLIENTS = frozenset(
    """httpx httpx2 httpcore httpcore2 h11 h2 anyio requests urllib3 aiohttp aiohappyeyeballs botocore openai
    anthropic psycopg grpc""".split()  # noqa: SIM905
)
_PROVIDERS = {
    "openai": "openai",
    "anthropic": "anthropic",
    "google": "google",
    "botocore": "aws",
    "stripe": "stripe",
    "slack_sdk": "slack",
    "mcp": "mcp",
    "groq": "groq",
    "litellm": "litellm",
    "ollama": "ollama",
}
# The headers that say when to come back, or identify the request. Any other could be a credential.
_HEADERS = ("retry", "ratelimit", "rate-limit", "request-id", "requestid", "errortype")


def read_exception(exception: BaseException) -> Signal:
    signal = _attempt(lambda: _read(exception)) or Signal(exception=_dotted(type(exception)))
    stack = _attempt(lambda: "".join(traceback.format_exception(exception))[-_LONGEST:])
    return signal.model_copy(update={"stack": json_safe(stack)}) if stack else signal


def may_hide_an_attempt(signal: Signal) -> bool:
    """A client library that got no answer shows nothing of the retries and redirects that came before."""
    chain = [signal, *(signal.causes or ())]
    from_a_client = any((link.exception or "").partition(".")[0] in {*_CLIENTS, "urllib"} for link in chain)
    return from_a_client and not any(link.http_status or link.sqlstate or link.grpc_status for link in chain)


def _read(exception: BaseException) -> Signal:
    """Only an outermost `NotApplied` speaks for the whole attempt: an inner one spoke for a part of it."""
    if not isinstance(exception, NotApplied):
        return _Reader().chain(exception, 0)
    handled = None if exception.__suppress_context__ else exception.__context__
    behind = exception.__cause__ or handled
    signal = _Reader().chain(behind or exception, 0)
    said = (json_safe(str(exception)) if behind else None, signal.message)
    message = ": ".join(dict.fromkeys(filter(None, said))) or None
    return signal.model_copy(update={"not_applied": True, "message": message})


def _attempt(read: Callable[[], T]) -> T | None:
    """An exception's own code runs in its properties and `__str__`, and may raise anything."""
    try:
        return read()
    except BaseException:
        return None


def _get(value: Any, *path: str) -> Any:
    for name in path:
        try:
            value = value.get(name) if isinstance(value, dict) else getattr(value, name, None)
        except BaseException:
            return None
    return value


def _dotted(kind: type) -> str:
    return f"{_get(kind, '__module__')}.{_get(kind, '__qualname__')}"


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


class _Reader:
    def __init__(self) -> None:
        self.seen: set[int] = set()

    def chain(self, error: BaseException, depth: int) -> Signal:
        links: list[BaseException] = []
        link: BaseException | None = error
        while link is not None and not any(link is known for known in links) and len(links) < _DEEPEST:
            links.append(link)
            link = _cause(link)
        # An empty signal stands for what was not read, so that it counts as unrecognised.
        if depth > 3 or len(self.seen) > _MOST_ERRORS:
            return Signal()
        self.seen.update(map(id, links))
        signals = [self.one(each, depth) for each in links]
        behind = _behind(links)
        handled = [each for each in behind if not _handled_inside_a_library(each)]
        context = [self.one(each, depth + 1) for each in handled[:_DEEPEST]]
        if len(links) == _DEEPEST or len(handled) > _DEEPEST:
            context.append(Signal())
        resent = any(_attempt(partial(_was_resent, each)) for each in links + behind)
        found = {"causes": signals[1:], "context": context, "resent": resent}
        return signals[0].model_copy(update={name: value for name, value in found.items() if value})

    def one(self, error: BaseException, depth: int) -> Signal:
        fields = _attempt(lambda: json_safe(_fields(error))) or {"exception": _dotted(type(error))}
        if isinstance(error, BaseExceptionGroup):
            members = [self.chain(member, depth + 1) for member in error.exceptions[:_MOST_ERRORS]]
            fields["members"] = members + [Signal()] * (len(error.exceptions) > _MOST_ERRORS)
        return Signal(**fields)


def _cause(error: BaseException) -> BaseException | None:
    """`raise … from`, or the error that requests, urllib3 and urllib carry as an argument."""
    candidates = [_get(error, "__cause__")]
    if _dotted(type(error)).startswith(("requests.", "urllib")):
        candidates += [_get(error, "reason"), *(_get(error, "args") or ())[:2]]
    return next((each for each in candidates if isinstance(each, BaseException)), None)


def _behind(links: list[BaseException]) -> list[BaseException]:
    """The other errors that were in flight, even behind `from None`."""
    seen, found = set(map(id, links)), list(links)
    for error in found:
        for other in (_get(error, "__context__"), _get(error, "__cause__")):
            if isinstance(other, BaseException) and id(other) not in seen and len(found) < _MOST_ERRORS:
                seen.add(id(other))
                found.append(other)
    return found[len(links) :]


def _handled_inside_a_library(error: BaseException) -> bool:
    """A client turns a socket's error into its own. One that the tool caught may be an earlier attempt."""
    frame = _get(error, "__traceback__", "tb_frame")
    return frame is not None and (_package(frame) in _CLIENTS or _package(frame) in sys.stdlib_module_names)


def _was_resent(error: BaseException) -> bool:
    """Whether the error shows a retry or a redirect before its request. It may also hide one."""
    retries = _attempt(lambda: _get(error, "request", "headers").get("x-stainless-retry-count"))
    if retries not in (None, "0") or _get(error, "response", "ResponseMetadata", "RetryAttempts"):
        return True
    if _redirected(_get(error, "response", "history") or _get(error, "history")):
        return True
    return _retried(_get(error, "response", "raw", "retries"))


def _redirected(history: Any) -> bool:
    """307 and 308 pass the request on untouched. After any other redirect it may have been carried out."""
    responses = history if isinstance(history, list | tuple) else ()
    return any((_get(each, "status_code") or _get(each, "status")) not in (307, 308) for each in responses)


def _retried(retries: Any) -> bool:
    """urllib3 lists its earlier attempts. One that failed to connect, or was throttled, did nothing."""
    unsent = ("NewConnectionError", "NameResolutionError", "ConnectTimeoutError")
    attempts = _get(retries, "history") or ()
    return any(type(each.error).__name__ not in unsent and each.status != 429 for each in attempts)


def _fields(error: BaseException) -> dict[str, Any]:
    names = [_dotted(kind) for kind in type(error).__mro__]
    packages = [name.partition(".")[0] for name in names]
    response = _get(error, "response")
    body = _attempt(lambda: _body(error, response, packages))
    told = bodies.read(body)
    code: Any = None if "aiohttp" in packages else _get(error, "code")  # there it warns, and is the status
    status = _status(error, response, packages)
    fields: dict[str, Any] = {
        "exception": names[0],
        "exception_bases": [
            name
            for name in names[1:]
            if name not in ("builtins.Exception", "builtins.BaseException", "builtins.object")
        ],
        "provider": next((_PROVIDERS[package] for package in packages if package in _PROVIDERS), None),
        "http_status": status,
        "headers": _attempt(lambda: _headers(error, response)),
        "message": told.message or _attempt(lambda: str(error)),
        "fields": told.fields,
        "retry_after_s": told.retry_after_s,
        "body": body,
        "sqlstate": _text(_get(error, "sqlstate") or _get(error, "pgcode")),
        "code": _text(code) or next(iter(told.codes), None) or _text(_get(error, "sqlite_errorname")),
    }
    if told.quotas:
        fields["message"] = f"{fields['message']} ({told.quotas})"
    if "mcp" in packages:
        code = _get(error, "error", "code")
        fields["jsonrpc_code"] = code if type(code) is int else None
    elif "grpc" in packages:
        fields["grpc_status"] = _text(_attempt(lambda: code().name))
        fields["message"] = _attempt(lambda: _get(error, "details")()) or fields["message"]
    elif "pydantic_core" in packages or "jsonschema" in packages:
        fields |= _attempt(lambda: _schema_error(error, packages)) or {"message": "validation failed"}
    elif fields["sqlstate"]:
        fields["message"] = _get(error, "diag", "message_primary") or fields["message"]
        fields["fields"] = [column] if (column := _text(_get(error, "diag", "column_name"))) else None
    elif names[0] == "builtins.OSError":  # a subclass already says what its errno would
        fields["code"] = _attempt(lambda: errno.errorcode.get(_get(error, "errno")))
    elif type(code) is int and code != status and not isinstance(error, SystemExit):
        fields["code"] = fields["code"] or code
    if _get(error, "phase") in ("arguments", "output"):
        fields["phase"] = _get(error, "phase")
    fields["message"] = (_text(fields["message"]) or "")[:_LONGEST]
    return {name: value for name, value in fields.items() if value}


def _text(value: Any) -> str | None:
    return str.__str__(value) if isinstance(value, str) else None


def _status(error: BaseException, response: Any, packages: list[str]) -> int | None:
    places = [
        _get(error, "status_code"),
        _get(error, "http_status"),
        _get(response, "status_code"),
        _get(response, "ResponseMetadata", "HTTPStatusCode"),
        _get(error, "status"),
        _get(response, "status"),
        _get(error, "code") if "google" in packages or "urllib" in packages else None,
    ]
    return next((int(each) for each in places if isinstance(each, int) and 100 <= each <= 599), None)


def _headers(error: BaseException, response: Any) -> dict[str, str]:
    headers = (
        _get(response, "headers")
        or _get(error, "headers")
        or _get(response, "ResponseMetadata", "HTTPHeaders")
    )
    pairs = ((str(name).lower(), str(value)) for name, value in headers.items())
    return {name: value for name, value in pairs if name == "date" or any(part in name for part in _HEADERS)}


def _body(error: BaseException, response: Any, packages: list[str]) -> Any:
    """The body if it has already arrived. Reading a stream could block, and would take it from its owner."""
    places = [
        _get(error, "body"),
        _get(error, "json_body"),
        _get(error, "details") if "google" in packages else None,
        {"Error": response["Error"]} if isinstance(response, dict) and "Error" in response else None,
        _get(response, "data") if "slack_sdk" in packages else None,
        _get(response, "_content"),
        _page_behind(error),
    ]
    body = next((each for each in places if each and isinstance(each, Mapping | list | str | bytes)), None)
    if isinstance(body, bytes):
        body = body[:_LONGEST].decode(errors="replace")
    if isinstance(body, str):
        return body[:_LONGEST]
    return json_safe(body) if len(repr(body)) <= _LONGEST else None


def _page_behind(error: BaseException) -> str | None:
    """A client that is sent a web page with status 200 fails to parse it, or takes it for a response."""
    text = _get(error, "obj" if isinstance(error, AttributeError) else "doc")
    return text if bodies.is_a_web_page(text) else None


def _schema_error(error: Any, packages: list[str]) -> dict[str, Any]:
    """Names each wrong field, and leaves its value out."""
    if "jsonschema" in packages:
        path = [str(part) for part in error.absolute_path]
        if error.validator == "required":
            missing = [name for name in error.validator_value if name not in error.instance]
            problems = [(".".join([*path, name]), "Field required") for name in missing]
        else:
            problems = [
                (".".join(path), f"does not satisfy {error.validator}: {error.validator_value}"[:200])
            ]
    else:
        problems = [
            (".".join(map(str, problem["loc"])), _without(problem["msg"], problem["input"], problem["type"]))
            for problem in error.errors(include_url=False)[:50]
        ]
    return {
        "fields": [field for field, _ in problems if field],
        "message": "; ".join(f"{field or 'value'}: {text}" for field, text in problems),
    }


def _without(text: str, rejected: Any, kind: str) -> str:
    """A validator's own message may quote the value, or any value of the object that it checked."""
    if kind not in ("value_error", "assertion_error", "union_tag_invalid"):
        return text
    for value in rejected.values() if isinstance(rejected, dict) else [rejected]:
        if len(shown := str(value)) > 2:
            text = text.replace(shown, "…")
    return text
