"""The ways to call a feature. Each reads the whole answer, and raises if it is empty or a failure."""

import asyncio
import contextlib
import hmac
import os
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import firstcause
from benchmarks.features import agent
from benchmarks.features.catalog import WEBHOOK_SECRET, Feature
from benchmarks.features.inputs import Subject
from firstcause.api.cli import main
from firstcause.api.web.sessions import TokenSessions
from tests.support.service import Service, http_client

Action = Callable[[Subject], None]
Interface = Callable[[Feature], Action | None]
"""None for a feature that it does not offer."""


def _check(feature: Feature, answer: Any) -> None:
    if not answer or getattr(answer, "problem_count", 0) or getattr(answer, "erased", None) == []:
        raise RuntimeError(f"{feature.name} gave {answer!r}")


def _calls_on(store: firstcause.Store) -> Interface:
    def action(feature: Feature) -> Action | None:
        def call(subject: Subject) -> None:
            answer = feature.call(store, subject)
            _check(feature, list(answer) if isinstance(answer, Iterator) else answer)

        return call if feature.call else None

    return action


@contextmanager
def library(target: str) -> Iterator[Interface]:
    with firstcause.open(target) as store:
        yield _calls_on(store)


@contextmanager
def http(target: str) -> Iterator[Interface]:
    with Service(target) as service:
        yield _calls_on(service.open())


@contextmanager
def asynchronous(target: str) -> Iterator[Interface]:
    async def call(feature: Feature, subject: Subject) -> None:
        answer = feature.call(store, subject)
        _check(
            feature, [each async for each in answer] if isinstance(answer, AsyncIterator) else await answer
        )

    def action(feature: Feature) -> Action | None:
        return (
            (lambda subject: runner.run(call(feature, subject)))
            if feature.call and feature.is_async
            else None
        )

    with firstcause.open(target) as blocking, asyncio.Runner() as runner:
        store = firstcause.AsyncStore(blocking)
        yield action


@contextmanager
def command_line(target: str) -> Iterator[Interface]:
    """In this process, so without Python's start. Each command opens the store, and prints to a file."""

    def action(feature: Feature) -> Action:
        def run(subject: Subject) -> None:
            words = [word.format(**vars(subject)) for word in feature.command.split()]
            with tempfile.TemporaryFile("w+", encoding="utf-8") as printed:
                with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
                    status = main([*words, "--db", target])
                if status or not printed.tell():
                    printed.seek(0)
                    raise RuntimeError(f"{words} ended with status {status}: {printed.read()[-1000:]}")

        return run

    with (
        firstcause.open(target) as store,
        mock.patch.dict(os.environ, FIRSTCAUSE_WEBHOOK_SECRET=WEBHOOK_SECRET),
    ):
        agent.serve(store)
        yield action


@contextmanager
def console(target: str) -> Iterator[Interface]:
    """One page. After a form, also the page to which it leads."""

    def action(feature: Feature) -> Action | None:
        def visit(subject: Subject) -> None:
            url = f"/ui/{feature.page}".format(**vars(subject))
            form = {name: value.format(**vars(subject)) for name, value in feature.form.items()}
            sent = {"method": "POST", "data": form | {"csrf": csrf}} if form else {"method": "GET"}
            browser.request(url=url, follow_redirects=True, **sent).raise_for_status()

        return None if feature.page is None else visit

    with Service(target) as service, http_client(service.url) as browser:
        sessions = TokenSessions(service.local.database)
        secret = browser.cookies[sessions.cookie] = sessions.begin(service.token())
        csrf = hmac.new(secret.encode(), b"csrf", "sha256").hexdigest()
        yield action


LIBRARY, CONSOLE = "library", "console"
INTERFACES = {
    LIBRARY: library,
    "async": asynchronous,
    "HTTP": http,
    "command line": command_line,
    CONSOLE: console,
}
