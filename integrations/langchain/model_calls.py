"""A model request's way through the user's middleware. The graph's callbacks record each attempt."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any

from langchain.agents.middleware import ModelRequest, ModelResponse
from langchain_core.runnables.config import var_child_runnable_config

from firstcause.adapter import in_a_thread, redact
from firstcause.integrations.langchain import history
from firstcause.integrations.langchain.stops import disguised
from firstcause.integrations.langgraph import skipped_calls
from firstcause.integrations.langgraph.call import is_a_stop
from firstcause.integrations.langgraph.recording import GraphRecording, recording_in


@dataclass
class _Attempts:
    stop: Exception | None = None
    last_failed: bool = False
    has_reply: bool = False


_attempts: ContextVar[_Attempts] = ContextVar("firstcause_model_attempts")
_contexts: dict[int, Context] = {}
"""By the `id` of each request's runtime. Middleware may ask from a thread that has no context."""


def enter(request: ModelRequest[Any], middleware: Any) -> Any:
    if (recording := _recording_here()) is None:
        return middleware(request)
    history.catch_up(recording, request.messages)
    with _stopping() as attempts, _sharing_the_context(request):
        response = middleware(request)
    return _recorded(recording, response, attempts)


async def enter_async(request: ModelRequest[Any], middleware: Any) -> Any:
    if (recording := _recording_here()) is None:
        return await middleware(request)
    await in_a_thread(partial(history.catch_up, recording, request.messages))
    with _stopping() as attempts:
        response = await middleware(request)
    return await in_a_thread(partial(_recorded, recording, response, attempts))


def attempt(request: ModelRequest[Any], handler: Any) -> Any:
    if var_child_runnable_config.get() is None and (context := _contexts.get(id(request.runtime))):
        return context.copy().run(attempt, request, handler)
    if (recording := _recording_here()) is None:
        return handler(request)
    with _attempting() as attempts:
        if attempts.has_reply and recording.is_an_agent:
            skipped_calls.stop_waiting(recording.run)
        return handler(request)


async def attempt_async(request: ModelRequest[Any], handler: Any) -> Any:
    if (recording := _recording_here()) is None:
        return await handler(request)
    with _attempting() as attempts:
        if attempts.has_reply and recording.is_an_agent:
            await in_a_thread(partial(skipped_calls.stop_waiting, recording.run))
        return await handler(request)


def _recording_here() -> GraphRecording | None:
    return recording_in(var_child_runnable_config.get() or {})


@contextmanager
def _sharing_the_context(request: ModelRequest[Any]) -> Iterator[None]:
    _contexts[id(request.runtime)] = copy_context()
    try:
        yield
    finally:
        _contexts.pop(id(request.runtime), None)


@contextmanager
def _attempting() -> Iterator[_Attempts]:
    """Around the request itself."""
    attempts = _attempts.get()
    attempts.last_failed = False
    try:
        yield attempts
        attempts.has_reply = True
    except Exception as error:
        attempts.last_failed = True
        if is_a_stop(error):
            attempts.stop = error
            raise disguised(error) from None
        raise


@contextmanager
def _stopping() -> Iterator[_Attempts]:
    """Raises a stop as it was, even if the middleware has caught it."""
    token = _attempts.set(attempts := _Attempts())
    try:
        yield attempts
    except Exception:
        if attempts.stop is None:
            raise
    finally:
        _attempts.reset(token)
    if attempts.stop:
        raise attempts.stop


def _recorded(recording: GraphRecording, response: ModelResponse[Any], attempts: _Attempts) -> Any:
    if attempts.last_failed:  # the middleware has made an answer of the error, and that will be stored
        for message in response.result:
            message.content = redact(message.content)
    recording.record_answers(response.result, are_errors=response.structured_response is None)
    return response
