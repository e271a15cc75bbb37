"""Bedrock's SDK takes bytes, and would encode base64 a second time."""

import json
from contextlib import closing

import firstcause
from firstcause.projections.providers.bedrock import Converse
from tests.support import clients
from tests.support.cli import run
from tests.support.providers import Turn, provider
from tests.support.remote import backend, db, shared_service  # noqa: F401
from tests.support.story import event, run_started


def image(data):
    return {"image": {"format": "png", "source": {"bytes": data}}}


def record(store, data="+/+/UE5H"):
    store.append("r", [run_started(), event("message.added", role="user", content=[image(data)])])


def test_a_transcript_goes_to_the_sdk_as_it_is(store):
    record(store)
    with provider() as server, closing(clients.bedrock_client(server.url)) as client:
        server.turns.append(Turn("I see."))
        client.converse(modelId="m", **store.transcript("r", format="bedrock"))
    assert server.requests[0]["messages"][0]["content"] == [image("+/+/UE5H")]


def test_the_command_prints_base64(tmp_path):
    with firstcause.open(path := str(tmp_path / "runs.db")) as store:
        record(store)
    printed = run("transcript", "r", "--format", "bedrock", "--db", path)
    assert json.loads(printed.out)["messages"][0]["content"] == [image("+/+/UE5H")]


def test_an_attachment_that_is_no_base64_does_not_keep_a_run_from_being_read(sqlite_store):
    record(sqlite_store, "é")
    assert sqlite_store.transcript("r", format="bedrock")["messages"][0]["content"] == [image("é".encode())]


def test_a_model_that_refuses_an_image_in_a_result_gets_it_in_the_next_message():
    result = {"toolResult": {"toolUseId": "c1", "content": [image(b"PNG")]}}
    request = {"messages": [{"role": "user", "content": [result]}]}

    def sent_to(model):
        return Converse().in_dialect(Converse().dialect_of(model, "aws"), request)

    assert sent_to("us.amazon.nova-pro-v1:0") == request
    results, _, after = sent_to("us.mistral.pixtral-large-2502-v1:0")["messages"]
    assert "image" not in str(results) and after["role"] == "user" and after["content"][-1] == image(b"PNG")
