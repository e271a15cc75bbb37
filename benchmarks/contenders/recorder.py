import asyncio
from collections.abc import Callable, Iterable
from typing import Any

import firstcause
from benchmarks.work import TASK, TOOLS, Step
from firstcause import Reply, Tool


class Script:
    """A model and its tools, which play the steps and take no time."""

    def __init__(self, steps: Iterable[Step]) -> None:
        self._coming = iter(steps)
        self._result = ""

    def model(self, messages: list[Any], **_: Any) -> Reply:
        usage = {"input_tokens": 4000, "output_tokens": 150}
        if (step := next(self._coming, None)) is None:
            return Reply("Done.", finish_reason="stop", usage=usage)
        self._result = step.result
        call = {"id": step.call_id, "name": step.tool, "arguments": step.arguments}
        return Reply(step.reply, [call], "tool_calls", usage)

    async def model_async(self, messages: list[Any], **_: Any) -> Reply:
        return self.model(messages)


_scripts: dict[str, Script] = {}


def _tool(query: str, page: int) -> str:
    return _scripts[firstcause.current_call().run_id]._result


async def _tool_async(query: str, page: int) -> str:
    return _tool(query, page)


def _tools(function: Callable[..., Any]) -> list[Tool]:
    return [Tool(function, name=name, effect=effect) for name, effect in TOOLS.items()]


class Loop:
    """`run.loop` with the defaults. The model is given the whole history at each step."""

    def __init__(self, target: str) -> None:
        self.store = firstcause.open(target)
        self._tools, self._async_tools = _tools(_tool), _tools(_tool_async)

    def write(self, run_id: str, steps: Iterable[Step], **options: Any) -> None:
        script = _scripts[run_id] = Script(steps)
        budget = options.pop("budget", None)
        with self.store.start(run_id, agent="airline", tools=self._tools, message=TASK, budget=budget) as run:
            self.drive(run, script, provider="openai", model="gpt-4o", **options)
        del _scripts[run_id]

    def drive(self, run: firstcause.Run, script: Script, **options: Any) -> None:
        run.loop(script.model, **options)

    async def write_together(self, runs: dict[str, list[Step]]) -> None:
        store = firstcause.AsyncStore(self.store)

        async def write(run_id: str) -> None:
            script = _scripts[run_id] = Script(runs[run_id])
            async with store.start(run_id, agent="airline", tools=self._async_tools, message=TASK) as run:
                await run.loop(script.model_async, provider="openai", model="gpt-4o")
            del _scripts[run_id]

        await asyncio.gather(*map(write, runs))

    def close(self) -> None:
        self.store.close()


class ByHand(Loop):
    def drive(self, run: firstcause.Run, script: Script, **options: Any) -> None:
        while run.run_tools():
            run.ask(script.model, **options)
        run.complete()
