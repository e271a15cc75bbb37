"""Chats on workers that are killed and redeployed throughout. A ledger of its own counts the payments.

Three worker processes get messages that each ask for one payment, and the ledger does not deduplicate. Each
second, if 20 more payments were made, one worker gets `kill -9` or SIGTERM and another takes its place.
"""

import multiprocessing
import os
import signal
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import firstcause
from benchmarks.figures import Figures, Setting, Table

_CHATS, _WORKERS = 2000, 3
_AGENT = "support"
_LEASE_S = 3
_BETWEEN_STRIKES_S = 1
_PAYMENTS_BETWEEN_STRIKES = 20
_PATIENCE_S = 300


def measure(setting: Setting) -> Figures:
    # Each fourth chat gets its second message at once, so that it has to wait its turn.
    chats = {
        f"chat-{chat}": [f"Pay {chat}.{turn}" for turn in range(1 if chat % 4 else 2)]
        for chat in range(setting.scaled(_CHATS))
    }
    figures = Figures(table=Table(subject=f"{len(chats):,} chats on {_WORKERS} workers"))
    for database in setting.databases:
        with (
            setting.places.empty(database) as target,
            tempfile.TemporaryDirectory() as folder,
            firstcause.open(target) as store,
        ):
            began = time.monotonic()
            strikes = _play(store, target, Path(folder), chats)
            took = time.monotonic() - began
            faults = _faults(store, Path(folder), chats)
        messages = sum(map(len, chats.values()))
        for name, value in {"Messages": messages, **strikes, **faults, "Seconds": took}.items():
            figures.table.put(name, database, value)
        measured = f"Faults in {len(chats):,} chats on workers that are killed and redeployed"
        figures.aim(measured, database, sum(faults.values()), "at most", 0)
    return figures


def _serve(target: str, ledger: Path) -> None:
    def pay(message: str, operation_id: str) -> str:
        """The ledger has a file for each operation id, and does not deduplicate."""
        with (ledger / operation_id).open("a") as file:
            file.write(f"{message}\n")
        time.sleep(0.02)  # the reply is on its way
        return "paid"

    def find(operation_id: str) -> str | None:
        entry = ledger / operation_id
        return "paid" if entry.exists() and entry.read_text() else None

    def model(messages: list[dict[str, Any]], **_: Any) -> Any:
        said = next(each["content"] for each in reversed(messages) if each["role"] == "user")
        if messages[-1]["role"] == "tool":
            return f"{said}: {messages[-1]['content']}"
        return firstcause.Reply(tool_calls=[{"id": said, "name": "pay", "arguments": {"message": said}}])

    worker = firstcause.Worker(firstcause.open(target), lease_s=_LEASE_S)
    tool = firstcause.Tool(pay, effect="write", receipt=firstcause.Receipt(find, settle_s=_LEASE_S))
    worker.add(_AGENT, lambda run: run.loop(model), tools=[tool])
    worker.run()


def _play(store: Any, target: str, ledger: Path, chats: dict[str, list[str]]) -> dict[str, int]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "firstcause.api.local.store"])
    everyone, strikes = [], Counter({"Kills": 0, "Redeploys": 0})

    def started() -> Any:
        everyone.append(process := context.Process(target=_serve, args=(target, ledger), daemon=True))
        process.start()
        return process

    def send() -> None:
        for run_id, messages in chats.items():
            for message in messages:
                store.send(run_id, message, agent=_AGENT, message_id=message)

    give_up_at, paid_before = time.monotonic() + _PATIENCE_S, 0
    try:
        workers = [started() for _ in range(_WORKERS)]
        with ThreadPoolExecutor(1) as thread:
            sending = thread.submit(send)
            while time.monotonic() < give_up_at and (not sending.done() or _has_work(store)):
                time.sleep(_BETWEEN_STRIKES_S)
                # On a slow machine, workers that die before they have begun would never finish.
                if (paid := len(os.listdir(ledger))) < paid_before + _PAYMENTS_BETWEEN_STRIKES:
                    continue
                paid_before, turn = paid, strikes.total()
                name, number = ("Redeploys", signal.SIGTERM) if turn % 2 else ("Kills", signal.SIGKILL)
                os.kill(workers[turn % _WORKERS].pid, number)
                workers[turn % _WORKERS] = started()
                strikes[name] += 1
            sending.result()
    finally:
        for process in everyone:
            process.kill()
            process.join()
    return strikes


def _has_work(store: Any) -> bool:
    """The first question is the cheaper. The second also finds runs that are held or wait for a timer."""
    return bool(store.backlog().ready_runs) or any(run.ready_at for run in store.runs())


def _faults(store: Any, ledger: Path, chats: dict[str, list[str]]) -> dict[str, int]:
    paid = Counter(line for entry in ledger.iterdir() for line in entry.read_text().splitlines())
    misanswered = 0
    for run_id, messages in chats.items():
        shown = store.transcript(run_id)["messages"]
        said = [each["content"] for each in shown if each["role"] != "tool" and each["content"]]
        misanswered += said != [text for message in messages for text in (message, f"{message}: paid")]
    return {
        "Payments made twice": sum(count > 1 for count in paid.values()),
        "Payments not made": sum(not paid[message] for messages in chats.values() for message in messages),
        "Chats without one answer to each message, in order": misanswered,
    }
