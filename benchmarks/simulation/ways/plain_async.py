"""The plain loop on asyncio, with the same two styles."""

import asyncio

from benchmarks.simulation import features
from benchmarks.simulation.ways.plain import model, opening
from firstcause import AsyncStore


def work(world, job):
    return asyncio.run(_work(world, job))


async def _work(world, job):
    async def create(messages, **_):
        return model(world, messages)

    async with opening(world, AsyncStore(world.store), job) as run:
        if features.LOOP and world.scenario.seed % 3:
            return await run.loop(create, parallel=world.scenario.other_style)
        while await run.run_tools(parallel=world.scenario.other_style):
            await run.ask(create)
        return await run.complete()
