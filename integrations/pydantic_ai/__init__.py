"""Records runs of pydantic-ai. Start with docs/guides/frameworks.md; these are the finer points.

Input
- A `message_history` that is given to a new run is logged once, as what came before.
- With no prompt, or a known `message_id`, a run that waits gives its `DeferredToolRequests` again, and a
  completed one gives its output. The same prompt with a history that holds its answer opens the next turn.
- `deferred_tool_results` are recorded under `answered_by`, without their `metadata`. If the model has used a
  call's id before, or the call waits a second time, give the `message_history` that showed the call.
- On a remote store, the decisions of a `HandleDeferredToolCalls` need `approver=` too.

Arguments
- If a validator, a hook or a wrapping toolset changes a value, the log and `DeferredToolRequests` show the
  changed one. Credentials that a hook adds are left out.
- Change arguments during validation, which usually comes before a person is first asked. A wrapping toolset
  or `process_tool_call` comes after the call's start. A change there that needs no decision is logged as
  `x.received`.

Failures
- Once the policy has no retry left, a tool's exception raises `Failed`, unless the tool is declared with
  `on_error="return-to-model"`.
- After `ModelRetry`, `ToolFailed` or a time-out, the model gets the safe message, and the agent's `retries`
  apply. A toolset that tries a write again by itself gets the first answer, and nothing is sent.
- If a write times out or is cancelled while a thread works for it, the run keeps its lease and records what
  the tool returns.
- After an MCP result with `isError`, a write's receipt is asked once. Unless the write was applied, the
  toolset's `tool_error_behavior` decides.
- Each try of a model request is logged. A `FallbackModel` counts as one.
- After a cancelled task, the run can simply be run again. `result.cancel()`, leaving a stream early and the
  run's `timeout` stay in force like any other cancellation.

Limits
- Output functions are not guarded. For a completed run they do not run again, and their result is JSON.
- A prompt that follows a turn which was cut short sends the last results as logged, without the changes of an
  `after_tool_execute` hook. In `run_stream`, the log has the last response as it was streamed.
- Where a model gives no finish reason, the log has `tool_call` or `stop`, read from the response.
- An error inside a choice, and output items that pydantic-ai drops, are read from private methods of its
  OpenAI models. Inside a `FallbackModel` or another wrapper, only the finish reason is judged.
- A replay is refused for an agent with an output function or a handler of streams.
"""

from firstcause.adapter import needs_extra

with needs_extra("pydantic-ai", "pydantic_ai"):
    from firstcause.integrations.pydantic_ai.agent import RecordedAgent

__all__ = ["RecordedAgent"]
