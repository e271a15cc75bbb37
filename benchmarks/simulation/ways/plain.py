"""`run.loop`, and at each third seed the same loop written by hand.

Its other style runs calls in parallel, and has their arguments as JSON text.
"""

import json
from functools import partial

from benchmarks.simulation import features
from benchmarks.simulation.model import Message
from benchmarks.simulation.tools import runnable
from firstcause import Reply


def work(world, job):
    with opening(world, world.store, job) as run:
        if features.LOOP and world.scenario.seed % 3:
            return run.loop(partial(model, world), parallel=world.scenario.other_style)
        while run.run_tools(parallel=world.scenario.other_style):
            run.ask(partial(model, world))
        return run.complete()


def opening(world, store, job):
    tools = [runnable(tool) for tool in world.scenario.tools.values()]
    # Without an id, `start_or_resume` reads a message only at the start.
    opens = store.resume if job.turn and job.text and not job.message_id else store.start_or_resume
    return opens(world.scenario.run_id, tools=tools, message=job.text, **job.identified, **job.options)


def model(world, messages, **_):
    reply = world.answer(
        [Message(each["role"], each["content"], each.get("tool_call_id")) for each in messages]
    )
    written = json.dumps if world.scenario.other_style else dict
    calls = [{"id": c["id"], "name": c["tool"], "arguments": written(c["arguments"])} for c in reply.calls]
    return Reply(reply.text, calls, reply.finish_reason)
