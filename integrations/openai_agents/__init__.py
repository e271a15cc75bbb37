"""Records runs of the OpenAI Agents SDK. Start with docs/guides/frameworks.md; these are the finer points.

Input
- The earlier items of a list, and those of a `session`, are logged once, when the run starts. The session
  gets a turn's items when the turn completes.
- With no input, or a known `message_id`, a run that waits gives its `interruptions` again, and a completed
  one gives its result.
- In a `RunState`, `always_approve` counts only for the calls at hand. A call whose arguments changed after
  its approval waits for a new one, which an older state cannot give.
- Arguments that a person changed go through the SDK's validation and the tool's guardrails.

The context
- It may be a dict, a dataclass, a pydantic model or any object with attributes. Only what tools changed is
  stored, so pass the rest again. If they changed something, a resume without `context` is refused.
- Values come back with their types. A list or a set that changed is stored whole.
- Credentials, live objects, and fields with `repr=False` or `exclude=True` are never stored. A warning names
  those that a tool had changed.
- A new turn starts on the context that it is given. A call that a crash cut short, and that a receipt then
  settles, leaves no change in the context.

Failures
- A tool's real exception is classified and retried by the policy, and the model then gets the safe message.
  With `failure_error_function=None` the run raises `Failed`. Your own error function gets that `Failed`.
- If a write times out or is cancelled while a thread works for it, the run keeps its lease and records what
  the tool returns. This covers sync tools, `asyncio.to_thread` and `run_in_executor`.
- An MCP result with `isError` is a failure. A server's `max_retry_attempts` does not apply to writes.
- Each try of a model request is logged, and the SDK's retry settings apply.
- After a cancelled task, the run can simply be run again. `result.cancel()` stays in force like any other
  cancellation.

Limits
- A resume runs the turn again, so hooks, guardrails and `on_handoff` run again, and a stream repeats the
  turn's item events. That also happens when a call is found to need a decision only as it starts.
- `as_tool` is an `idempotent_write` by default. A child that waits raises `Paused` with its own `run_id`, and
  is not among the parent's `interruptions`.
- The SDK takes each call id once in a turn. If the model uses one again, the step is added, as in `c1_2`.
- The SDK runs copies of your agents, so compare `last_agent` by name.
- For a model class of your own, the finish reason is read from the output, as `tool_calls` or `stop`.
- A replay makes no trace. A live replay is refused if the run is given a `conversation_id`.
- The SDK's version is capped, because some things have no public way in. Its default runner, an MCP server's
  `call_tool` and the event loop's `run_in_executor` are wrapped. A state's decisions, a handoff's target, the
  approval check, validated arguments and the finish reason are read from private names.
"""

from firstcause.adapter import needs_extra

with needs_extra("openai-agents", "agents"):
    from firstcause.integrations.openai_agents.runner import RecordedRunner

__all__ = ["RecordedRunner"]
