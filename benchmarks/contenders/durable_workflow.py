import asyncio
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from multiprocessing.connection import Connection

from dbos import DBOS, DBOSClient, SetWorkflowID

from benchmarks.places import SQLITE, database_of
from benchmarks.work import TASK, Sent, Step

# By run, since DBOS would store a script that was passed as an argument.
_scripts: dict[str, Iterator[Sent]] = {}


@DBOS.step()
def next_message(run_id: str) -> Sent | None:
    return next(_scripts[run_id], None)


@DBOS.workflow()
def agent(run_id: str, task: str) -> None:
    while next_message(run_id):
        pass


@DBOS.step()
async def next_message_async(run_id: str) -> Sent | None:
    return next(_scripts[run_id], None)


@DBOS.workflow()
async def agent_async(run_id: str, task: str) -> None:
    while await next_message_async(run_id):
        pass


def _url_of(target: str) -> str:
    return f"sqlite:///{target}" if database_of(target) == SQLITE else target


def receive(tells: Connection, target: str) -> None:
    """A process that tells when it is up, and then when the step after each message begins."""

    @DBOS.step()
    def act() -> None:
        tells.send(time.monotonic())

    @DBOS.workflow()
    def listen() -> None:
        act()
        while DBOS.recv(timeout_seconds=600):
            act()

    Workflow(target)
    with SetWorkflowID("listener"):
        DBOS.start_workflow(listen)
    threading.Event().wait()


@contextmanager
def sender(target: str) -> Iterator[Callable[[], None]]:
    client = DBOSClient(system_database_url=_url_of(target))
    try:
        yield lambda: client.send("listener", "approve")
    finally:
        client.destroy()


class Workflow:
    """A workflow in which each model call and each tool call is a step."""

    def __init__(self, target: str, executor_id: str = "local") -> None:
        if database_of(target) == SQLITE:  # it leaves the journal mode alone, and is far slower without WAL
            with closing(sqlite3.connect(target)) as connection:
                connection.execute("PRAGMA journal_mode = WAL")
        # It has no admin server, and reaches its conductor only when given a key.
        DBOS(
            config={
                "name": "bench",
                "system_database_url": _url_of(target),
                "executor_id": executor_id,
                "application_version": "1",
                "log_level": "ERROR",
                "enable_otlp": False,
                "conductor_key": None,
                "auto_upgrade": False,
            }
        )
        DBOS.launch()

    def write(self, run_id: str, steps: Iterable[Step]) -> None:
        _scripts[run_id] = (message for step in steps for message in step.messages())
        with SetWorkflowID(run_id):
            agent(run_id, TASK)
        del _scripts[run_id]

    async def write_together(self, runs: dict[str, list[Step]]) -> None:
        async def write(run_id: str) -> None:
            _scripts[run_id] = (message for step in runs[run_id] for message in step.messages())
            with SetWorkflowID(run_id):
                await agent_async(run_id, TASK)
            del _scripts[run_id]

        await asyncio.gather(*map(write, runs))

    def read(self, run_id: str) -> int:
        return 1 + len([step for step in DBOS.list_workflow_steps(run_id) if step["output"]])

    def close(self) -> None:
        DBOS.destroy()
