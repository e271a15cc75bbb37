"""Every route, with every role, with no token and with another tenant's."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest

from firstcause.api.roles import ROLES
from tests.support.service import Service, http_client
from tests.support.story import (
    answered,
    called,
    calls,
    decided,
    event,
    failed,
    receipt,
    refusal,
    run_started,
    said,
    started,
    succeeded,
)

KEY = "sk-proj-Zq8vT3mN7xK2pL9wR4bY6cD1fG5hJ0aS"
STACK = "line 7 of payments.py"
PRIVATE = "acme-private"
EVERYONE = set(ROLES)
WRITERS = {"writer", "admin"}
PEOPLE = {"writer", "approver", "admin"}
DECIDERS = {"approver", "admin"}
AUDITORS = {"auditor", "admin"}
ADMIN = {"admin"}


@dataclass
class Use:
    roles: set
    body: dict | bytes | None = None
    query: str = ""
    new_run: bool = False
    held: bool = False
    admitted: tuple = (200,)


ROUTES = {
    "POST /v1/runs/{run_id}/events": Use(WRITERS, {"events": [said()]}),
    "POST /v1/runs/{run_id}/observe": Use(WRITERS, {"events": [run_started(mode="observed")]}, new_run=True),
    "POST /v1/runs/{run_id}/import": Use(WRITERS, run_started(mode="observed"), new_run=True),
    "POST /v1/runs/{run_id}/start": Use(WRITERS, {"events": [run_started()]}, new_run=True),
    "POST /v1/runs/{run_id}/resume": Use(WRITERS, {}, admitted=(409,)),
    "POST /v1/runs/{run_id}/heartbeat": Use(WRITERS, {"epoch": 1}, held=True),
    "POST /v1/runs/{run_id}/release": Use(WRITERS, {"epoch": 1}, held=True),
    "POST /v1/runs/{run_id}/park": Use(WRITERS, {"epoch": 1}, held=True),
    "POST /v1/runs/{run_id}/messages": Use(WRITERS, {"message": "Hello"}),
    "POST /v1/runs/{run_id}/withdraw": Use(PEOPLE, {"tool_call_id": "c2"}, admitted=(409,)),
    "POST /v1/runs/{run_id}/labels": Use(WRITERS, {"labels": {"key": KEY}}),
    "POST /v1/ready": Use(EVERYONE, {"agents": [PRIVATE]}),
    "GET /v1/backlog": Use(EVERYONE),
    "GET /v1/clock": Use(EVERYONE),
    "POST /v1/digest-key": Use(WRITERS),
    "POST /v1/runs/{run_id}/decide": Use(DECIDERS, {"tool_call_id": "c2", "decision": "approve"}),
    "POST /v1/runs/{run_id}/receipt": Use(PEOPLE, {"tool_call_id": "c1", "outcome": "applied"}),
    "POST /v1/runs/{run_id}/cancel": Use(PEOPLE, {}),
    "POST /v1/heartbeats": Use(WRITERS, {"epochs": {"run": 1}}),
    "POST /v1/runs/{run_id}/reopen": Use(PEOPLE, {}, admitted=(200, 409)),
    "POST /v1/runs/{run_id}/fork": Use(PEOPLE, {}, admitted=(200, 409)),
    "POST /v1/runs/{run_id}/reclassify": Use(PEOPLE, {"event_id": "error", "category": "network"}),
    "GET /v1/events": Use(EVERYONE),
    "GET /v1/runs": Use(EVERYONE),
    "GET /v1/search": Use(EVERYONE, query="text=uses"),
    "GET /v1/runs/{run_id}": Use(EVERYONE),
    "GET /v1/runs/{run_id}/state": Use(EVERYONE),
    "GET /v1/runs/{run_id}/calls/{tool_call_id}": Use(EVERYONE),
    "GET /v1/runs/{run_id}/transcript": Use(EVERYONE),
    "GET /v1/runs/{run_id}/causes": Use(EVERYONE),
    "GET /v1/runs/{run_id}/diff": Use(EVERYONE, query="other_id={run_id}"),
    "GET /v1/causes": Use(EVERYONE),
    "GET /v1/causes/runs": Use(EVERYONE, query="fingerprint=none"),
    "GET /v1/causes/chart": Use(EVERYONE),
    "GET /v1/usage": Use(EVERYONE),
    "GET /v1/runs/{run_id}/usage": Use(EVERYONE),
    "POST /v1/classify": Use(EVERYONE, {"error": {"code": "timeout"}}),
    "GET /v1/feed": Use(EVERYONE),
    "GET /v1/tail": Use(EVERYONE, query="follow=false"),
    "POST /v1/traces": Use(WRITERS, {"resourceSpans": []}),
    "POST /v1/verify": Use(AUDITORS, {}),
    "POST /v1/seal": Use(AUDITORS, {}),
    "POST /v1/export": Use(AUDITORS, {}),
    "POST /v1/restore": Use(ADMIN, b"{}", admitted=(422,)),
    "POST /v1/runs/{run_id}/adopt": Use(ADMIN, {"reason": "moved"}),
    "POST /v1/erase": Use(ADMIN, {"labels": {"key": KEY}, "reason": "asked"}),
    "POST /v1/runs/{run_id}/hold": Use(ADMIN, {"reason": "case 12"}),
    "POST /v1/runs/{run_id}/lift-hold": Use(ADMIN, {"reason": "closed"}),
    "POST /v1/rebuild": Use(ADMIN),
    "GET /v1/token": Use(EVERYONE),
    "GET /metrics": Use(EVERYONE),
    "GET /openapi.json": Use(EVERYONE),
}


def story():
    """One write of unknown outcome, one call that waits, and credentials all over."""
    return [
        run_started(agent=PRIVATE, labels={"key": KEY}),
        said(f"{PRIVATE} uses {KEY}"),
        calls(("refund", "c1", {"key": KEY}), ("wire", "c2", {"key": KEY})),
        started(),
        failed(id="error", error={"code": "timeout", "message": f"{PRIVATE} {KEY}", "stack": STACK}),
    ]


@pytest.fixture(scope="module")
def walked(tmp_path_factory):
    with Service(str(tmp_path_factory.mktemp("access") / "store.db")) as service:
        yield service


def send(client, route, run_id):
    use, (method, path) = ROUTES[route], route.split()
    content = use.body if use.body is None or isinstance(use.body, bytes) else json.dumps(use.body)
    url = path.format(run_id=run_id, tool_call_id="c1") + "?" + use.query.format(run_id=run_id)
    return client.request(method, url, content=content, headers={"Content-Type": "application/json"})


def prepare(service, tenant, route, run_id):
    store = service.local.acting_as(tenant, "setup")
    if ROUTES[route].held:
        service.http("writer", tenant).post(f"/v1/runs/{run_id}/start", json={"events": story()})
    elif not ROUTES[route].new_run:
        store.append(run_id, story())
    return store


def test_the_walk_knows_every_route(walked):
    served = {
        f"{method} {route.path}"
        for route in walked.app.routes
        if not route.path.startswith("/ui")
        for method in route.methods
    }
    assert served == {*ROUTES, "GET /healthz"}


@pytest.mark.parametrize("route", ROUTES)
def test_a_route_admits_its_roles_and_no_others(walked, route):
    for role in ROLES:
        tenant = f"{role} {route}"
        store = prepare(walked, tenant, route, "run")
        before = list(store.events())
        reply = send(walked.http(role, tenant), route, "run")
        if role in ROUTES[route].roles:
            assert reply.status_code in ROUTES[route].admitted, (role, reply.text)
        else:
            assert (reply.status_code, reply.json()["code"]) == (403, "forbidden"), role
            assert list(store.events()) == before
        assert role == "admin" or STACK not in reply.text
        assert role in WRITERS or KEY not in reply.text


@pytest.mark.parametrize("route", [*ROUTES])
def test_a_route_takes_no_request_without_a_valid_token(walked, route):
    revoked = walked.token()
    walked.tokens.revoke(revoked)
    expired = walked.token(expires_at=datetime.now(UTC) - timedelta(seconds=1))
    for token in (None, "fct_guess", revoked, expired):
        with http_client(walked.url, token) as client:
            reply = send(client, route, "run")
        assert (reply.status_code, reply.json()["code"]) == (401, "unauthorized")
        assert reply.headers["www-authenticate"] == "Bearer"
        assert token is None or token not in reply.text


@pytest.mark.parametrize("route", ROUTES)
def test_to_another_tenant_a_run_is_as_if_it_did_not_exist(walked, route):
    owner = walked.local.acting_as(f"owner {route}", "setup")
    owner.append("theirs", story())
    before = list(owner.events()), owner.run("theirs")
    taken = send(walked.http("admin", f"stranger {route}"), route, "theirs")
    free = send(walked.http("admin", f"second stranger {route}"), route, "unused")
    assert taken.status_code == free.status_code
    assert taken.is_success or taken.text.replace("theirs", "unused") == free.text
    assert PRIVATE not in taken.text and "owner" not in taken.text
    assert (list(owner.events()), owner.run("theirs")) == before


def test_only_the_health_check_is_open(service):
    with http_client(service.url) as client:
        assert client.get("/healthz").json() == {"status": "ok"}
        for path in ("/", "/docs", "/nothing", "/healthz/", "/healthz%2F..%2Fmetrics", "/v1/runs?token=x"):
            assert client.get(path).status_code == 401


def test_cursors_parents_and_metrics_tell_nothing_of_another_tenant(service):
    owner, stranger = service.http("admin", "owner"), service.http("admin", "stranger")
    for run in ("theirs", "more"):
        owner.post(f"/v1/runs/{run}/events", json={"events": story()})
    assert "append" in owner.get("/metrics").text and "append" not in stranger.get("/metrics").text
    for path in ("/v1/events", "/v1/runs", "/v1/feed"):
        cursor = owner.get(path, params={"limit": 1}).json()["next"]
        assert stranger.get(path, params={"after": cursor}).status_code == 422
    child = [run_started(parent={"run_id": "theirs", "step": 0, "tool_call_id": "c1"}), event("run.failed")]
    assert stranger.post("/v1/runs/child/events", json={"events": child}).status_code == 200
    assert PRIVATE not in stranger.get("/v1/runs/child/causes").text
    assert owner.get("/v1/runs", params={"parent_id": "theirs"}).json()["items"] == []
    assert owner.get("/v1/runs/theirs/causes").json()["origin"] is None


def test_a_writer_records_no_decision_by_any_route(service):
    writer, http = service.open("writer"), service.http("writer")
    waiting = [run_started(), said(), called("wire")]
    writer.append("run", waiting)
    observed = [run_started(mode="observed"), called("wire"), decided("approve")]
    approval = {"tool_call_id": "c1", "decision": "approve"}
    assert refusal(writer.append, "run", [said(), decided("approve")]).code == "forbidden"
    assert refusal(writer.observe, "new", observed).code == "forbidden"
    assert http.post("/v1/runs/run/resume", json={"decisions": [approval]}).status_code == 403
    assert http.post("/v1/runs/new/start", json={"events": [*waiting, decided("approve")]}).status_code == 403
    assert [(run.run_id, run.seq, run.status) for run in writer.runs()] == [("run", 3, "waiting")]


def test_an_approver_appends_only_what_a_person_tells_a_run(service):
    service.local.append("run", story())
    approver = service.open("approver")
    for work in (said(), started("c2"), succeeded(), answered(), event("x.note"), event("run.completed")):
        assert refusal(approver.append, "run", [decided("approve", "c2"), work]).code == "forbidden"
    told = approver.append("run", [decided("approve", "c2"), receipt("applied"), event("run.cancelled")])
    assert [each.seq for each in told] == [7, 8, 9]


def test_the_token_says_who_recorded_and_who_decided(service):
    service.open("writer", name="refund-agent").append(
        "run", [run_started(), calls(*(("wire", c, None) for c in "ab"))]
    )
    decision = service.open("approver", name="dana").decide("run", "a", "approve")
    assert (decision.recorded_by, decision.actor) == ("dana", "dana")
    body = {"decisions": [{"tool_call_id": "b", "decision": "reject"}]}
    assert service.http("admin", name="root").post("/v1/runs/run/resume", json=body).json()["epoch"] == 1
    assert [(each.recorded_by, each.actor) for each in service.local.events("run")] == [
        *[("refund-agent", None)] * 2,
        ("dana", "dana"),
        ("root", "root"),
        ("root", None),
    ]


@pytest.mark.parametrize(
    "forged", [{"type": "x.note", "recorded_by": "ceo"}, event("run.resumed", epoch=9), event("run.erased")]
)
def test_not_even_an_admin_writes_what_the_store_writes(service, forged):
    reply = service.http().post("/v1/runs/run/events", json={"events": [run_started(), forged]})
    assert (reply.status_code, reply.json()["code"]) == (422, "invalid_event")


def test_content_is_unmasked_only_for_those_who_resume_runs(service):
    service.local.append("run", story())
    for role in WRITERS:
        store = service.open(role)
        assert KEY in str(list(store.events("run", exact=True))) and KEY in str(store.transcript("run"))
        assert KEY not in str(list(store.events("run")))
    for role in ("approver", "auditor"):
        store = service.open(role)
        assert refusal(list, store.events(exact=True)).code == "forbidden"
        for format in ("openai", "openai-responses", "anthropic", "gemini"):
            assert KEY not in str(store.transcript("run", format))
    assert refusal(list, store.events("run", exact=True)).code == "forbidden"


def test_a_filter_confirms_no_label_that_the_role_sees_masked(service):
    service.local.append("run", run_started(labels={"password": "hunter2", "order": "A-1"}))
    for role in ROLES:
        store = service.open(role)
        assert [each.run_id for each in store.runs(labels={"order": "A-1"})] == ["run"]
        guessed = store.runs(labels={"password": "hunter2"})
        if role in WRITERS:
            assert [each.run_id for each in guessed] == ["run"]
        else:
            assert refusal(list, guessed).code == "forbidden"


def test_an_approver_sees_the_exact_arguments_of_a_call_only_while_it_waits(service):
    service.local.append("run", story())
    approver = service.open("approver")
    events = list(approver.events("run", exact=True))
    assert [call["arguments"]["key"] for call in events[2].data["tool_calls"]] == ["[redacted]", KEY]
    assert str(events).count(KEY) == 1
    service.local.append("run", event("decision.recorded", call="c2", decision="approve", reason=KEY))
    assert KEY not in str(approver.decide("run", "c2", "approve"))
    assert KEY not in str(list(approver.events("run", exact=True)))


def test_only_an_admin_reads_restricted_fields_and_the_read_is_recorded(service):
    service.local.append("run", story())
    for role in EVERYONE - ADMIN:
        assert refusal(list, service.open(role).events("run", restricted=True)).code == "forbidden"
    assert STACK in str(list(service.open(name="root").events("run", restricted=True)))
    (read,) = service.local.events("run", type="restricted.read")
    assert (read.recorded_by, read.data["seqs"]) == ("root", [5])
