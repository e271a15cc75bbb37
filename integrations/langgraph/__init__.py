"""Records LangGraph threads. Start with docs/guides/frameworks.md; these are the finer points.

Invoking
- Durability is always `sync`. A second invocation of a thread that is at work is refused with `run_held`.
- The whole input is stored, so `None` goes on with it even if the worker died before the first checkpoint. If
  new input ends a step whose calls were open, the thread first gets a `ToolMessage` for each.
- Other text under a message's own `id` edits that message, and opens the next turn.
- An older checkpoint's config branches there. A call that has run is answered from the log, and the last
  turn's writes still count as repeats.
- Closing a stream or cancelling its task interrupts the run as Ctrl-C does, and the next invocation goes on.
- Under a worker, a sent message goes under `messages`, and one that is a dict is the whole input.
- Route a reply that ends with `pause_turn` back to the model's node, or the run fails.
- The requests that a tool makes to a model are not recorded, unless it invokes a recorded graph.

What an `interrupt()` holds up
- In a tool or in `wrap_tool_call`, it is that call, which gets only its own answer. A write's receipt is
  asked at the interrupt. If that finds nothing, the interrupt counts as proof that nothing was written.
- In a node with calls still to run, it is the calls that its value names by id, else by tool, else the
  writes.
- Anywhere else, or a second time in one tool, it is a call of `ask_a_person`, whose result is the answer.
- An approval of a write that the log asked for also answers its tool's first interrupt, so that a person is
  asked once. At a static breakpoint the run is let go, and no decision is recorded.

Answers
- Yes or no is read from a boolean, a word, a dict that has one under `approved`, `decision`, `action` or
  `type`, or a list with one for each call. For a write, any other answer is refused.
- After `store.decide`, `interrupt()` returns True or False, unless `Answers` gives other words.
- The type `edit` approves other arguments, from `edited_action["args"]` or `args["args"]`. A plain `args`
  changes only those that it names. An edit cannot change the tool. The type `respond` supplies its `message`
  as the result.

Errors and time-outs
- If `handle_tool_errors` or `handle_tool_error` covers an exception, the model gets the safe message in place
  of the handler's text.
- An MCP result with `isError`, a `ToolMessage` whose status is `error`, and a handled `ToolException` with no
  other cause are failures that the model is told.
- After a time-out or a cancellation, the run stays held while a thread works for a write. An async write with
  no thread is cancelled, and its receipt or a person settles it. A wrapper cannot stop that wait, or swallow
  a pause.

Checkpoints
- A list or dict that grows at its end adds only its new entries, but a string is stored whole each time.
- They are JSON, and are masked like other content. Of a node's exception they keep only the class.
- Loading imports nothing. Beyond LangGraph's safe types, it builds only the pydantic models, dataclasses,
  enums and named tuples of modules that are already loaded.
- `Saver` alone takes no lease, and its runs stay `running`. It passes the required tests of
  langgraph-checkpoint-conformance, and has none of the optional methods.

To validate arguments once and keep a node's answers apart, `ToolNode` uses private names: LangGraph's
`__pregel_scratchpad` and `_inject_tool_args`, and the tool's `_parse_input` and `_filter_injected_args`.
"""

from firstcause.adapter import needs_extra

with needs_extra("langgraph", "langgraph"):
    import langgraph  # noqa: F401 - before langchain_core, so that the missing name is the extra's

from firstcause.integrations.langgraph.answers import Answers
from firstcause.integrations.langgraph.graph import RecordedGraph, record
from firstcause.integrations.langgraph.saver import Saver
from firstcause.integrations.langgraph.tools import ToolNode

__all__ = ["Answers", "RecordedGraph", "Saver", "ToolNode", "record"]
