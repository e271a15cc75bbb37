"""Keeps `HumanInTheLoopMiddleware` from asking a person what they have already decided."""

from copy import copy
from functools import partial, wraps
from typing import Any

from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.config import get_config
from langgraph.errors import GraphInterrupt

from firstcause.integrations.langchain.tool_calls import is_a_retry
from firstcause.integrations.langgraph.call import answering_from
from firstcause.integrations.langgraph.recording import recording_in
from firstcause.integrations.langgraph.skipped_calls import newest_calls_in


def asking_once(middleware: Any) -> Any:
    """A copy of that middleware, and any other as it is."""
    if not isinstance(middleware, HumanInTheLoopMiddleware):
        return middleware

    def wrap_tool_call(request: Any, handler: Any) -> Any:
        return handler(request) if is_a_retry(request) else middleware.wrap_tool_call(request, handler)

    async def awrap_tool_call(request: Any, handler: Any) -> Any:
        return await (
            handler(request) if is_a_retry(request) else middleware.awrap_tool_call(request, handler)
        )

    own = copy(middleware)
    if middleware.interrupt_mode == "per_call":
        vars(own).update(wrap_tool_call=wrap_tool_call, awrap_tool_call=awrap_tool_call)
    else:  # `aafter_model` calls this too
        vars(own)["after_model"] = wraps(middleware.after_model)(partial(_review_reply, middleware))
    return own


def _review_reply(middleware: Any, state: Any, runtime: Any) -> Any:
    """A worker may have died after the log asked about these calls, and before the middleware could."""
    try:
        return middleware.after_model(state, runtime)
    except GraphInterrupt as stop:
        if (recording := recording_in(config := get_config())) is None:
            raise
        review, (reply, _) = stop.args[0][0], newest_calls_in(state["messages"])
        recording.questions.under_review[review.id] = (
            {call["id"] for call in reply.tool_calls} if reply else set()
        )
        if not (answer := recording.questions.answer_in_advance(review)):
            raise
    with answering_from(config.copy(), [answer]):
        return middleware.after_model(state, runtime)
