"""What tools put in the context of the OpenAI Agents SDK survives a resume."""

import asyncio
import enum
import json
import signal
import subprocess
import sys
import threading
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from uuid import UUID

import pytest
from agents import RunContextWrapper
from pydantic import BaseModel, ConfigDict, SecretStr

import firstcause
from firstcause import Refused, Tool
from firstcause.integrations.openai_agents.context import CHANGED
from firstcause.integrations.openai_agents.snapshots import ABSENT, Restorer, Snapshot
from tests.integrations.sdk_desks import OpenAIDesk
from tests.integrations.world import PATIENCE_S, SECRET, ServiceError

LOGIN, REFUND = [("c1", "login", {})], [("c2", "refund", {})]


@dataclass
class Data:
    customer: object = None
    client: object = None


class Model(BaseModel):
    customer: object = None
    client: object = None


class Plain:
    def __init__(self, client=None):
        self.customer, self.client = None, client


@dataclass
class Customer:
    name: str
    session: str | None = field(default=None, repr=False)


class Address(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")
    since: date


class Plan(enum.Enum):
    PRO = 1


class Pair(NamedTuple):
    left: int
    right: Decimal


def fields(context):
    return context if isinstance(context, dict) else vars(context)


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


def desk_with(store, change, *script, stream=False):
    """`login` makes the change. `refund` needs approval, and notes the context that it got."""

    def login(wrapper: RunContextWrapper):
        change(wrapper.context)
        return "ok"

    def refund(wrapper: RunContextWrapper):
        desk.seen = wrapper.context
        return "paid"

    desk = OpenAIDesk(
        store, stream, *(script or (LOGIN, REFUND, "Done.")), tools=[Tool(name="login", effect="read")]
    )
    desk.add(login)
    desk.add(refund, needs_approval=True)
    return desk


def resumed(desk, context):
    desk.store.decide("r1", "c2", "approve")
    assert desk.run(context=context).text == "Done."
    return desk.seen


def logged(store):
    return "".join(each.model_dump_json() for each in store.events("r1", exact=True))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", [dict, Data, Model, Plain])
def test_a_tools_change_reaches_a_fresh_context_and_the_rest_stays_as_given(store, kind, stream):
    desk = desk_with(store, lambda context: fields(context).update(customer=Customer("bob")), stream=stream)
    desk.run("Refund.", context=kind(client="of the first process"))
    client = threading.Lock()
    seen = fields(resumed(desk, kind(client=client)))
    assert (seen["customer"], seen["client"]) == (Customer("bob"), client)
    assert "first process" not in logged(store)


def test_credentials_and_live_objects_are_left_out_and_named(store, caplog):
    secrets = {
        "api_key": "hunter2-a",
        "note": SECRET,
        "wrapped": SecretStr("hunter2-b"),
        "lock": threading.Lock(),
    }
    user = {"name": "bob", "password": "hunter2-c", "secret": {"bank": "hunter2-d"}}
    desk = desk_with(
        store, lambda context: context.update(secrets, user=user, customer=Customer("bob", "hunter2-e"))
    )
    desk.run("Refund.", context={})
    seen = resumed(desk, {"api_key": "fresh"})
    assert seen == {
        "api_key": "fresh",
        "user": {"name": "bob", "secret": {}},
        "customer": Customer("bob"),
    }
    assert "hunter2" not in logged(store) and SECRET not in logged(store)
    assert "context.lock" in caplog.text and "context.user.password" in caplog.text


def test_a_state_in_the_same_process_gets_no_change_twice(store):
    desk, context = desk_with(store, lambda context: context["log"].append("login")), {"log": []}
    log = context["log"]
    desk.run(**desk.run("Refund.", context=context).approval)
    assert desk.seen == {"log": ["login"]} and desk.seen["log"] is log


def test_a_change_is_stored_in_one_transaction_with_its_calls_outcome(store, monkeypatch):
    def change(context):
        context["tries"] += 1
        if context["tries"] == 1:
            raise ServiceError(403, "no")

    batches, append = [], store.append

    def noted(run_id, events, *more, **options):
        batches.append([each["type"] for each in events])
        return append(run_id, events, *more, **options)

    monkeypatch.setattr(store, "append", noted)
    desk = desk_with(store, change, [("c0", "login", {})], LOGIN, REFUND, "Done.")
    desk.run("Refund.", context={"tries": 0})
    assert [each for each in batches if CHANGED in each] == [
        [CHANGED, "tool.failed"],
        [CHANGED, "tool.succeeded"],
    ]
    assert resumed(desk, {"tries": 0}) == {"tries": 2}


def test_a_run_that_failed_after_a_change_goes_on_with_it(store):
    desk = desk_with(store, lambda context: context.update(customer="bob"), LOGIN)
    with pytest.raises(IndexError):
        desk.run("Refund.", context={})
    desk.script = [REFUND, "Done."]
    desk.run(context={})
    assert resumed(desk, {}) == {"customer": "bob"}


KILLED = """
import os, signal, sys
import firstcause
from tests.integrations.test_openai_agents_context import desk_with

def kill(event):
    if event.type == "tool.succeeded":
        os.kill(os.getpid(), signal.SIGKILL)

desk = desk_with(firstcause.open(sys.argv[1]), lambda context: context["logins"].append("bob"))
desk.hold = {"on_event": kill, "lease_s": 1}
desk.run("Refund.", context={"logins": []})
"""


def test_a_change_outlives_a_worker_that_is_killed_as_the_result_is_stored(tmp_path):
    worker = subprocess.run(
        [sys.executable, "-c", KILLED, tmp_path / "runs.db"], cwd=Path(__file__).parents[2]
    )
    assert worker.returncode == -signal.SIGKILL
    with firstcause.open(tmp_path / "runs.db") as store:
        desk = desk_with(store, None, REFUND, "Done.")
        desk.hold = {"wait_s": PATIENCE_S}
        desk.run(context={"logins": []})
        assert resumed(desk, {"logins": []}) == {"logins": ["bob"]}


def test_parallel_calls_keep_each_others_changes(store):
    async def note(wrapper: RunContextWrapper, word: str):
        await asyncio.sleep(0)
        wrapper.context["words"].append(word)

    calls = [(f"n{number}", "note", {"word": str(number)}) for number in range(6)]
    desk, context = desk_with(store, None, calls, REFUND, "Done."), {"words": []}
    desk.add(note)
    desk.run("Refund.", context=context)
    assert resumed(desk, {"words": []}) == context and len(context["words"]) == 6


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_later_turn_resumes_with_what_it_began_with(store, is_kept):
    desk = desk_with(store, lambda context: context.update(customer="bob"), LOGIN, "Hi.", REFUND, "Done.")
    desk.run("Log in.", context=(context := {}))
    desk.run("Refund.", context=context if is_kept else {})
    assert resumed(desk, {}) == ({"customer": "bob"} if is_kept else {})


@pytest.mark.parametrize("is_fresh", [False, True])
def test_a_tool_that_the_change_disables_is_still_replayed(store, is_fresh):
    desk, context = desk_with(store, lambda context: context.update(customer="bob")), {}
    desk.tools[0].is_enabled = lambda wrapper, _: not wrapper.context
    desk.run("Refund.", context=context)
    assert resumed(desk, {} if is_fresh else context) == {"customer": "bob"}


def test_a_resume_without_a_context_is_refused_if_tools_changed_it(store):
    desk = desk_with(store, lambda context: context.update(customer="bob"))
    desk.run("Refund.", context={})
    with pytest.raises(Refused, match="give context="):
        resumed(desk, None)
    assert resumed(desk, {}) == {"customer": "bob"}


def replayed(make, change):
    """The change is made to one context, and from its JSON to another."""
    first, second = make(), make()
    before = Snapshot(first)
    change(first)
    Restorer().restored(second, json.loads(json.dumps(Snapshot(first).since(before), allow_nan=False)))
    return second


@pytest.mark.parametrize(
    "value",
    [
        *(
            None,
            True,
            5,
            2**70,
            1.5,
            float("inf"),
            "text",
            b"\xff",
            Decimal("1.10"),
            UUID(int=5),
            Path("a/b"),
        ),
        *(datetime(2020, 1, 2, tzinfo=UTC), date(2020, 1, 2), timedelta(seconds=1.5), Plan.PRO),
        *([1, [2]], (1, 2), {1, 2}, frozenset({"a"}), deque([1]), Counter("aab"), {1: "a", (2, 3): [4]}),
        *(Pair(1, Decimal(2)), SimpleNamespace(a=1), Address(since=date(2020, 1, 2), floor=3)),
        {"type": "left_out", "fields": {"items": []}},
    ],
    ids=repr,
)
def test_a_value_comes_back_with_its_type(value):
    back = replayed(dict, lambda context: context.update(value=value))["value"]
    assert back == value and type(back) is type(value)


def test_removals_and_changes_in_place_are_made_again():
    def change(context):
        del context["old"]
        context["totals"]["a"] += 1
        context["seen"].add(2)

    back = replayed(lambda: {"old": 1, "totals": defaultdict(int), "seen": {1}}, change)
    assert back == {"totals": {"a": 1}, "seen": {1, 2}} and back["totals"]["b"] == 0


def test_a_shared_object_that_a_tool_replaced_is_left_alone():
    guest = Customer("guest")
    back = replayed(lambda: Data(guest), lambda context: setattr(context, "customer", Customer("bob")))
    assert (back.customer.name, guest.name) == ("bob", "guest")


def test_a_context_that_refers_to_itself_and_is_unchanged_stores_nothing():
    context = {"lock": threading.Lock(), "customer": Customer("bob", "secret"), "rate": float("nan")}
    context["self"] = context
    assert Snapshot(context).since(Snapshot(context)) is ABSENT


def test_a_logged_class_name_builds_nothing_but_data():
    for change in ({"fields": {}}, {"items": ["true"]}, {"value": "x"}):
        context = {}
        logged = {"type": "dict", "in_place": True, "fields": {"x": {"type": "subprocess.Popen", **change}}}
        assert Restorer().restored(context, logged) == {}
