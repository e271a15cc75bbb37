"""Records LangChain's agents. Start with docs/guides/frameworks.md; these are the finer points.

Those of `firstcause.integrations.langgraph` apply too. An agent can be a node of a recorded graph. A worker
uses `ainvoke`, or `invoke` on a thread if a middleware has only sync hooks.

Reviews of `HumanInTheLoopMiddleware`
- An answer with a decision that is missing or not in `allowed_decisions` is refused whole. A call that allows
  neither `approve` nor `edit` never runs, whatever is decided in the store.
- After an `edit`, the model gets our note of the change in place of `edit_notice`.
- A call that the log holds back, and that no review shows, gets an interrupt whose value has `action`, `tool`
  and `tool_call_id`. With the action `await_decision`, it takes the same answers as a review.
- A second review of one call waits as a call of `ask_a_person`. No earlier approval answers a tool's own
  `interrupt()`.

Errors
- The policy retries first. Middleware then sees the tool's own exception, so `retry_on` can choose by class,
  and the model gets the safe message. If no middleware takes it, the run fails with `Failed`.
- Middleware may run a failed read again. It cannot hide or retry an unknown outcome, a cancellation or a
  spent budget.
- Each request of `ModelRetryMiddleware` or `ModelFallbackMiddleware` is recorded with its model.

Other middleware
- A summary is recorded as a compaction. The transcript keeps the user's request, which LangChain drops.
- A request with `lc_source` in its metadata, as from `LLMToolSelectorMiddleware`, is a step with tokens and
  no content.
- An answer in the tool's place, as from a cache, is that call's result with no attempt. If the call still
  needs approval, it counts as failed. So does a waiting call when middleware ends the turn.
- Calling the handler again after a success gives the same result. With other arguments it raises `Refused`.
- A change to one request alone, as by `ContextEditingMiddleware`, is not in the transcript.

With `response_format`, the run's output is the structured response as JSON. Under `ToolStrategy` that is a
call of a read. The tools of `langchain.mcp` are guarded like any other, and a server's request for input
waits as a call of `ask_a_person`.
"""

from firstcause.adapter import needs_extra

with needs_extra("langchain", "langchain"):
    import langchain  # noqa: F401 - before langgraph, so that the missing name is the extra's

from firstcause.integrations.langchain.agent import create_agent
from firstcause.integrations.langgraph import record

__all__ = ["create_agent", "record"]
