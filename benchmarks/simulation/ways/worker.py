"""Messages come by `store.send`, and a `Worker` runs the plain loop: on asyncio at each third seed.

Its other style runs calls in parallel, and lets go of the run for every wait.
"""

from functools import partial

from benchmarks.crashes.workers import work_off
from benchmarks.simulation.tools import runnable
from benchmarks.simulation.ways.plain import model
from firstcause import Worker


def send(world, job):
    """Scenarios share a store, so each has an agent of its own."""
    world.store.send(world.scenario.run_id, job.text, agent=world.scenario.name, message_id=job.message_id)


def work(world, job):
    scenario = world.scenario

    def agent(run):
        return run.loop(partial(model, world), parallel=scenario.other_style)

    async def create(messages, **_):
        return model(world, messages)

    async def async_agent(run):
        return await run.loop(create, parallel=scenario.other_style)

    worker = Worker(world.store, longest_sleep_s=0 if scenario.other_style else 2)
    tools = [runnable(tool) for tool in scenario.tools.values()]
    worker.add(scenario.name, agent if scenario.seed % 3 else async_agent, tools=tools, **job.options)
    return work_off(worker, scenario.run_id)
