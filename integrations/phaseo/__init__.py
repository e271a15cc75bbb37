"""Records runs of the Phaseo Agent SDK. Start with docs/guides/frameworks.md; these are the finer points.

People
- If one of `approvals`, `rejections` and `tool_outputs` is unknown or contradicts another, all are refused.
- `human_input` opens the next turn, or answers a `human_review`. A review waits as the call `review_<step>`
  of the tool `ask_a_person`, and approving it lets the response stand.
- Two kinds of pending call are added to Phaseo's: `receipt` is a write that a person must check, and `child`
  is a sub-agent that waits. `agent.paused(run_id)` names the run and the calls.

Tools
- With `on_error="fail-run"`, the run raises `Failed` after the policy's retries, and a resume tries the call
  again. With `"return-to-model"`, the model gets `{"error": <the safe message>}`.
- Input that fails `input_schema` runs nothing, and goes back to the model. A person approves the input as the
  schema changed it, and hooks such as `require_approval` cannot change it further.
- `output_schema` can fail a read. A write's output is passed on as it is, because the write was made.
- An MCP result with `isError` is a failure, and the model gets its text.

The run
- `cancel()` records the partial text, and no further tool starts. A stream that just ends is a failed
  request, which `model_retry` retries. `max_steps` and `stop_when` give the run's stop reason.
- The logged context includes what a tool changes in place. A message that is delivered again does not reset
  it. Under a worker, a `context` from `each_turn` is used only to start the run.
- A `state=` of your own is saved to, and never read. DevTools rows are all of the type `agent.continue`.
"""

from firstcause.adapter import needs_extra

with needs_extra("phaseo", "phaseo_agent"):
    from firstcause.integrations.phaseo.agent import RecordedAgent

__all__ = ["RecordedAgent"]
