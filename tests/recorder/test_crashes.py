"""A slice of benchmarks/crashes, and the example as a person would use it."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.support.proxy import answering

ROOT = Path(__file__).resolve().parents[2]


def crashes(*options, **environment):
    command = [sys.executable, "-m", "benchmarks.crashes", *options]
    ran = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert ran.stdout, ran.stderr
    return ran.returncode, json.loads(ran.stdout), ran.stderr


def test_killed_raced_and_frozen_workers_repeat_and_lose_no_write(backend, request):
    server = {"FIRSTCAUSE_TEST_DB": request.getfixturevalue("postgres_url")} if backend == "postgres" else {}
    status, result, errors = crashes("--database", backend, "--every=40", "--races=1", "--kills=55", **server)
    assert (status, result["faults"]) == (0, {}), errors
    assert all(
        result[kind]
        for kind in ("kills at boundaries", "kills at random moments", "freezes", "races", "redeploys")
    )


def test_the_harness_catches_a_recorder_that_checks_no_receipt():
    options = ("--database=sqlite", "--every=80", "--races=0", "--kills=70", "--without-receipt-check")
    status, result, _ = crashes(*options)
    assert status == 1 and result["faults"]["written twice"]


@pytest.fixture
def example(path, tmp_path):
    def start(**environment):
        return subprocess.Popen(
            [sys.executable, ROOT / "examples/refund_plain.py", "r"],
            cwd=tmp_path,
            env=os.environ | {"FIRSTCAUSE_DB": str(path), "NO_PROXY": "127.0.0.1"} | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    return start


@pytest.fixture
def approved(example, quick):
    first = example()
    assert (
        "firstcause decide r call_refund approve --step 1" in first.communicate()[0] and first.returncode == 0
    )
    quick.decide("r", "call_refund", "approve")


def test_the_example_run_twice_at_once_refunds_once(example, approved, tmp_path):
    outputs = "".join(each.communicate()[0] for each in [example(), example()])
    assert len((tmp_path / "refunds.jsonl").read_text().splitlines()) == 1
    assert "is completed" in outputs and ("was already completed" in outputs or "is held by" in outputs)


def test_the_example_killed_just_after_the_refund_finishes_when_run_again(example, approved):
    refunds, paid, killed = [], threading.Event(), threading.Event()

    def payments(request):
        if request.command == "GET":
            return (200 if request.path.removeprefix("/refunds/") in refunds else 404), {}, b"{}"
        refunds.append(request.headers["Idempotency-Key"])
        paid.set()
        killed.wait(60)
        return None

    with answering(payments) as url:
        victim = example(PAYMENTS_URL=url)
        assert paid.wait(60)
        victim.kill(), victim.communicate(), killed.set()
        assert "is completed" in example(PAYMENTS_URL=url).communicate()[0]
    assert len(refunds) == 1
