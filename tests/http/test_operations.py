"""An operation that is only declared and implemented has its route, its role check and its client."""

import socket
from abc import abstractmethod

import pytest

from firstcause import Policy, Store, Unavailable
from firstcause.api.http.derived_routes import router_for
from firstcause.api.local.store import LocalStore
from firstcause.api.operations import operation, operations_of
from firstcause.api.remote import connection
from firstcause.api.remote.requests import sends_operations_of
from firstcause.api.remote.store import RemoteStore
from firstcause.eventstore.events import Name
from firstcause.eventstore.stored import Event
from firstcause.projections.run.views import RunQuery
from tests.support.proxy import losing_replies
from tests.support.story import event, refusal, run_started

KEY = "sk-proj-Zq8vT3mN7xK2pL9wR4bY6cD1fG5hJ0aS"


class Notes:
    @operation("POST /v1/runs/{run_id}/note", "intervene", "notes")
    @abstractmethod
    def note(self, run_id: str, text: str, *, actor: Name | None = None) -> Event:
        """Adds a note to the run."""

    @operation("GET /v1/count", "read", "notes")
    @abstractmethod
    def count(self, query: RunQuery, start: int = 0) -> int: ...


@sends_operations_of(Notes)
class Client(Notes, RemoteStore):
    pass


@pytest.fixture
def client(service, monkeypatch):
    def note(store, run_id, text, *, actor=None):
        return store.append(run_id, event("x.note", text=text, by=actor))[0]

    def count(store, query, start=0):
        return start + len(store.run_page(query).items)

    monkeypatch.setattr(LocalStore, "note", note, raising=False)
    monkeypatch.setattr(LocalStore, "count", count, raising=False)
    monkeypatch.setattr(connection, "_PAUSES_S", (0.001,) * 3)
    service.app.router.routes += router_for(operations_of(Notes)).routes
    service.local.append("a/b", run_started(labels={"team": "billing"}))
    service.local.append("c", run_started())
    return lambda role, url=service.url: Client(url, service.token(role, name=f"the-{role}"), Policy())


def test_a_post_is_checked_signed_and_masked_for_the_role(client):
    with client("writer") as writer, client("approver") as approver, client("auditor") as auditor:
        assert writer.note("a/b", KEY, actor="dana").data == {"text": KEY, "by": "dana"}
        assert approver.note("a/b", KEY).data == {"text": "[redacted]", "by": "the-approver"}
        assert refusal(auditor.note, "a/b", "hello").code == "forbidden"
        assert refusal(writer.note, "a/b", ["hello"]).detail.startswith("text: ")


def test_a_get_carries_the_fields_of_a_model_beside_the_other_arguments(client):
    with client("auditor") as auditor:
        assert auditor.count(RunQuery()) == 2
        assert auditor.count(RunQuery(labels={"team": "billing"}), start=10) == 11


def test_the_document_describes_it(client, service):
    document = service.http().get("/openapi.json").json()
    described = document["paths"]["/v1/runs/{run_id}/note"]["post"]
    assert (described["operationId"], described["description"]) == ("note", "Adds a note to the run.")
    assert document["components"]["schemas"]["NoteRequest"]["required"] == ["text"]


def test_what_is_not_safe_to_resend_is_not_sent_again_after_a_lost_reply(client, service):
    with (
        losing_replies(service.url, lambda _: True) as url,
        client("writer", url) as writer,
        pytest.raises(Unavailable),
    ):
        writer.note("c", "once")
    assert len(list(service.local.events("c", type="x.note"))) == 1


def test_it_is_sent_again_while_it_cannot_have_arrived(client, monkeypatch):
    pauses = []
    monkeypatch.setattr(connection, "_pause_s", lambda tries: pauses.append(tries) or 0)
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        with client("writer", url) as writer, pytest.raises(Unavailable):
            writer.note("c", "never")
    assert len(pauses) >= 3


def test_each_operation_has_exactly_one_route(service):
    routes = [
        (route.name, *route.methods, route.path) for route in service.app.routes if hasattr(route, "methods")
    ]
    for each in operations_of(Store):
        assert [route for route in routes if route[0] == each.route_name] == [
            (each.route_name, each.verb, each.path)
        ]
