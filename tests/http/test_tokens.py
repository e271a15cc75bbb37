from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import select

from firstcause.api.access.tokens import Tokens
from firstcause.eventstore.tables import tokens
from tests.support.cli import run
from tests.support.service import Service, http_client
from tests.support.story import refusal, run_started, said


def test_the_database_never_holds_a_token(store):
    secret, _ = Tokens(store.database).create("writer", "default")
    with store.database.reading() as connection:
        (row,) = connection.execute(select(tokens))
    assert secret[-16:] not in str(row) and bytes.fromhex(secret[-16:]) not in row.digest


def test_of_servers_that_start_at_once_one_gets_the_first_token(store):
    with ThreadPoolExecutor(6) as pool:
        (secret,) = filter(None, pool.map(Tokens(store.database).create_first, ["default"] * 6))
    Tokens(store.database).revoke(secret)
    assert Tokens(store.database).create_first("default") is None


def test_a_revoked_token_is_refused_at_once_on_every_server(service_on_each):
    one = service_on_each
    secret = one.token("auditor")
    with Service(one.db) as other, http_client(other.url, secret) as client:
        assert client.get("/v1/runs").status_code == 200
        one.tokens.revoke(secret)
        assert client.get("/v1/runs").json()["detail"] == "the token is revoked"


def test_an_append_is_judged_by_its_token_before_anything_else(service_on_each):
    service, secret = service_on_each, service_on_each.token("writer")
    service.local.append("run", run_started())
    bodies = [{"events": [said()]}, {"events": [said("x" * 2**17)]}, {"events": 1}]
    with http_client(service.url, secret) as client:

        def statuses(sender):
            return [sender.post("/v1/runs/run/events", json=body).status_code for body in bodies]

        assert statuses(client) == [200, 200, 422]
        service.tokens.revoke(secret)
        assert statuses(client) == [401] * 3
        assert statuses(service.http("auditor")) == [403] * 3
    assert service.local.state("run").seq == 3


def test_appends_that_arrive_together_are_each_taken_for_their_own_token(service):
    clients = {f"t{n}": service.http("writer", f"t{n}", name=f"t{n}") for n in range(6)}
    for client in clients.values():
        client.post("/v1/runs/run/events", json={"events": [run_started()]})
    service.tokens.revoke("t0")

    def send(name):
        reply = clients[name].post("/v1/runs/run/events", json={"events": [said(name)]})
        return reply.json()[0]["recorded_by"] if reply.is_success else reply.status_code

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(send, [*clients] * 5)) == [401, *list(clients)[1:]] * 5
    for name in clients:
        said_there = service.local.acting_as(name, "test").events("run", type="message.added")
        assert [each.data["content"] for each in said_there] == ([] if name == "t0" else [name] * 5)


def test_requests_that_arrive_together_are_each_taken_for_their_own_token(service):
    clients = {f"tenant-{n}": service.http("auditor", f"tenant-{n}") for n in range(8)}
    with ThreadPoolExecutor(8) as pool:
        seen = pool.map(lambda tenant: clients[tenant].get("/v1/token").json()["tenant"], [*clients] * 10)
        assert list(seen) == [*clients] * 10


def test_a_name_that_two_tokens_share_revokes_neither(service):
    for _ in range(2):
        service.token(name="agent")
    assert "give one of the ids" in refusal(service.tokens.revoke, "agent").detail
    assert [token.status for token in service.tokens.listed()] == ["active", "active"]


def test_tokens_are_created_listed_and_revoked_on_the_command_line(service):
    db = ("--db", service.db)
    made = run(
        "token", "create", "--role", "approver", "--tenant", "acme", "--name", "dana", "--expires", "2h", *db
    )
    secret = made.out.removesuffix("\n")
    with http_client(service.url, secret) as client:
        token = client.get("/v1/token").json()
        assert (token["name"], token["role"], token["tenant"]) == ("dana", "approver", "acme")
        assert timedelta(hours=1) < datetime.fromisoformat(token["expires_at"]) - datetime.now(UTC)
        assert run("token", "list", "--json", *db).values == [token]
        assert run("token", "list", "--json", "--tenant", "other", *db).values == []
        assert "dana" in (listed := run("token", "list", *db).out) and secret not in listed
        assert run("token", "revoke", "dana", *db).status == 0
        assert client.get("/v1/token").status_code == 401
    missing = run("token", "revoke", "fct_mistyped", *db)
    assert missing.status == 1 and "mistyped" not in missing.err


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--role", "root"],
        ["--role", "admin", "--expires", "2001-01-01"],
        ["--role", "admin", "--expires", "soon"],
    ],
)
def test_a_token_that_makes_no_sense_is_wrong_usage(tmp_path, options):
    assert run("token", "create", "--db", tmp_path / "store.db", *options).status == 2


def test_the_command_line_works_on_a_server(service, monkeypatch):
    service.local.append("run", [run_started(), said("first"), said("second")])
    monkeypatch.setenv("FIRSTCAUSE_TOKEN", service.token("auditor"))
    for command in (["state", "run"], ["runs"], ["events"], ["why", "run"], ["tail", "--no-follow"]):
        remote, local = (run(*command, "--json", "--db", db) for db in (service.url, service.db))
        assert remote.values and remote == local
    printed = run("tail", "--db", service.url, "--type", "message.added", "--after", "2", "-n", "1").out
    assert "second" in printed and "first" not in printed
    assert "(forbidden)" in run("cancel", "run", "--db", service.url).err
