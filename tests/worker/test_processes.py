"""The example service and the commands, as processes that are killed and signalled."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

import firstcause
from tests.support.agents import eventually, types

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
AGENTS = """
import pathlib, time, firstcause
worker = firstcause.Worker(firstcause.open("runs.db"))

def pay():
    with open("paid", "a") as ledger:
        print("once", file=ledger)
    while not pathlib.Path("may-end").exists():
        time.sleep(0.01)

def model(messages, **_):
    call = {"id": "c1", "name": "pay", "arguments": {}}
    return "Paid." if messages[-1]["role"] == "tool" else firstcause.Reply(tool_calls=[call])

worker.add("shop", lambda run: run.loop(model), tools=[pay])
"""


@contextmanager
def process(folder, *arguments, **more):
    environment = os.environ | {"FIRSTCAUSE_DB": "runs.db"}
    with subprocess.Popen([sys.executable, "-m", *arguments], cwd=folder, env=environment, **more) as started:
        try:
            yield started
        finally:
            started.kill()


def test_the_support_service_survives_kill_9_and_pays_once(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listening:
        port, number = listening.getsockname()[1], listening.fileno()
        serve = ("uvicorn", "support_service:app", "--app-dir", EXAMPLES, "--fd", str(number))
        chat = httpx.Client(base_url=f"http://127.0.0.1:{port}/chats/", timeout=120, trust_env=False)
        message = {"id": "m1", "text": "Please refund order A-1042."}

        with process(tmp_path, *serve, pass_fds=[number]):
            assert chat.post("chat-1", json=message).json() == {"status": "waiting", "answer": None}
            assert chat.post("chat-1", json={"id": "m2", "text": "Hello?"}).json()["status"] == "waiting"
        with firstcause.open(tmp_path / "runs.db") as store:
            store.decide("chat-1", "refund-1", "approve", actor="ana")
            with process(tmp_path, *serve, pass_fds=[number]):
                eventually((tmp_path / "refunds.jsonl").exists)
            with process(tmp_path, *serve, pass_fds=[number]):
                assert chat.post("chat-1", json=message).json()["answer"] == "I can refund an order for you."
                assert chat.get("unknown").status_code == 404
            assert types(store, "chat-1").count("run.completed") == 2
    assert len((tmp_path / "refunds.jsonl").read_text().splitlines()) == 1


def test_sigterm_lets_a_write_finish_and_the_next_worker_goes_on(tmp_path):
    def command(*arguments):
        piped = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with process(tmp_path, "firstcause", *arguments, **piped) as ran:
            return ran.communicate(), ran.returncode

    (tmp_path / "agents.py").write_text(AGENTS)
    assert command("send", "r", "Pay.", "--agent", "shop")[1] == 0
    assert json.loads(command("runs", "--ready", "--json")[0][0])["run_id"] == "r"
    with process(tmp_path, "firstcause", "work", "agents:worker") as working:
        eventually((tmp_path / "paid").exists)
        working.send_signal(signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            working.wait(0.5)
        assert working.returncode is None
        (tmp_path / "may-end").touch()
        assert working.wait() == 0
    with firstcause.open(tmp_path / "runs.db") as store:
        assert (types(store)[-1], store.run("r").worker) == ("tool.succeeded", None)
        assert command("work", "agents:worker", "--until-idle")[1] == 0
        assert (store.wait("r", timeout=0).output, (tmp_path / "paid").read_text()) == ("Paid.", "once\n")
    (_, said), status = command("work", "agents:model")
    assert status and b"no firstcause.Worker named model" in said
