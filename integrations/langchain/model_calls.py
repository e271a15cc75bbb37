"""A model request's way through the user's middleware. The graph's callbacks record each attempt."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from langchain.agents.middleware import ModelRequest, ModelResponse
from langgraph.config import get_config

from firstcause.adapter import in_a_thread, redact
from firstcause.integrations.langchain import history
from firstcause.integrations.langchain.stops import disguised
from firstcause.integrations.langgraph.call import is_a_stop
from firstcause.integrations.langgraph.recording import GraphRecording, recording_in


@dataclass
class _Attempts:
    stop: Exception | None = None
    last_failed: bool = False


_attempts: ContextVar[_Attempts] = ContextVar("firstcause_model_attempts")


def enter(request: ModelRequest[Any], middleware: Any) -> Any:
    if (recording := recording_in(get_config())) is None:
        return middleware(request)
    history.catch_up(recording, request.messages)
    with _stopping() as attempts:
        response = middleware(request)
    return _recorded(recording, response, attempts)


async def enter_async(request: ModelRequest[Any], middleware: Any) -> Any:
    if (recording := recording_in(get_config())) is None:
        return await middleware(request)
    await in_a_thread(partial(history.catch_up, recording, request.messages))
    with _stopping() as attempts:
        response = await middleware(request)
    return await in_a_thread(partial(_recorded, recording, response, attempts))


@contextmanager
def attempt() -> Iterator[None]:
    """Around the request itself."""
    if recording_in(get_config()) is None:
        yield
        return
    attempts = _attempts.get()
    attempts.last_failed = False
    try:
        yield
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
    history.record_answers(recording, response.result, are_errors=response.structured_response is None)
    return response
