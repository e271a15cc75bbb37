"""A workflow that waits for a signal, with the refund as an activity under the default retry policy.

It needs the package `temporalio`, and the program `temporal` on PATH.
"""

import asyncio
import os
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.service import RPCError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks.frameworks.trial import ANSWER, ARGUMENTS, Trial, wait_until

_address = []
_ACTIVITY_TIMEOUT = timedelta(seconds=20)


@contextmanager
def server():
    """In memory and on loopback, with no UI, no version check, and none of the caller's settings."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["temporal", "server", "start-dev", "--headless", "--ip=127.0.0.1", f"--port={port}"]
    command += ["--dynamic-config-value", "frontend.enableServerVersionCheck=false", "--log-level=never"]

    def is_up():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with tempfile.TemporaryDirectory() as home:
        alone = {"PATH": os.environ["PATH"], "HOME": home, "TEMPORAL_VERSION_CHECK_DISABLED": "1"}
        with subprocess.Popen(command, env=alone, stdout=subprocess.DEVNULL) as process:
            try:
                wait_until(is_up)
                _address[:] = [f"127.0.0.1:{port}"]
                yield
            finally:
                process.kill()


@workflow.defn
class RefundAgent:
    def __init__(self):
        self.is_approved = False

    @workflow.signal
    def approve(self):
        self.is_approved = True

    @workflow.run
    async def run(self):
        await workflow.wait_condition(lambda: self.is_approved)
        order_id = ARGUMENTS["order_id"]
        await workflow.execute_activity("refund", order_id, start_to_close_timeout=_ACTIVITY_TIMEOUT)
        return ANSWER


def start(trial: Trial):
    async def begin():
        client = await Client.connect(*_address)
        await client.start_workflow(RefundAgent.run, id=trial.folder.name, task_queue=trial.folder.name)

    asyncio.run(begin())


def approve(trial: Trial):
    return asyncio.run(_approve(trial))


async def _approve(trial: Trial):
    @activity.defn
    def refund(order_id: str):
        return trial.refund(order_id)

    client = await Client.connect(*_address)
    run = client.get_workflow_handle(trial.folder.name)
    async with Worker(
        client,
        task_queue=trial.folder.name,
        workflows=[RefundAgent],
        activities=[refund],
        activity_executor=ThreadPoolExecutor(2),
        workflow_runner=UnsandboxedWorkflowRunner(),
        max_cached_workflows=0,
    ):
        await asyncio.to_thread(trial.has_loaded)
        with suppress(RPCError):  # the run may be over by now
            await run.signal(RefundAgent.approve)
        result = asyncio.create_task(run.result())
        await asyncio.to_thread(trial.wait_for_the_end, result.done)
        return result.result()
