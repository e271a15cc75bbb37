"""Real exceptions, from real clients, against a server of the test's own."""

import asyncio
import json
import socket
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pydantic
import pytest
import requests
from urllib3.util import Retry

from firstcause.projections.classification import classify, signal_of

KEY = "sk-proj-Zq81LmXw03TbVr55NcKd"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.received += 1
        reply = self.server.replies.pop(0)
        if reply == "hang":
            self.server.finished.wait(30)
        elif reply == "crash":
            self.server.socket.shutdown(socket.SHUT_RDWR)  # refuses connections, and keeps the port
        elif reply != "drop":
            status, body, headers = reply
            self.send_response(status)
            for name, value in {"content-type": "application/json", **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("NO_PROXY", "*")


@pytest.fixture
def serve():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received, server.finished = 0, threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def replying(*replies):
            server.replies = list(replies)
            return f"http://127.0.0.1:{server.server_port}"

        replying.server = server
        yield replying
        server.finished.set()
        server.shutdown()


@pytest.fixture
def closed():
    """A port that the test holds and does not listen on."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def raised(call, *arguments, **keywords):
    with pytest.raises(BaseException) as caught:
        call(*arguments, **keywords)
    return caught.value


def by_httpx(url, timeout=10):
    httpx.post(url, json={}, timeout=timeout, follow_redirects=True, verify=False).raise_for_status()


def by_async_httpx(url, timeout=10):
    async def post():
        async with httpx.AsyncClient(timeout=timeout, follow_redirects=True, verify=False) as client:
            (await client.post(url, json={})).raise_for_status()

    asyncio.run(post())


def by_requests(url, timeout=10):
    requests.post(url, json={}, timeout=timeout).raise_for_status()


def by_urllib(url, timeout=10):
    urllib.request.build_opener().open(url, b"{}", timeout=timeout)


def by_aiohttp(url, timeout=10):
    import aiohttp

    async def post():
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(sock_read=timeout)) as session:
            await session.post(url, json={}, raise_for_status=True)

    asyncio.run(post())


def by_openai(url, timeout=10, retries=0, **request):
    import openai

    with openai.OpenAI(base_url=url, api_key=KEY, max_retries=retries, timeout=timeout) as client:
        list(client.chat.completions.create(model="m", messages=[], **request))


def by_anthropic(url, timeout=10, **request):
    import anthropic

    with anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0, timeout=timeout) as client:
        list(client.messages.create(model="m", max_tokens=1, messages=[], **request))


def by_gemini(url):
    from google import genai

    with genai.Client(vertexai=False, api_key=KEY, http_options={"base_url": url}) as client:
        client.models.generate_content(model="m", contents="hello")


def by_botocore(url, timeout=10, attempts=1):
    import botocore.config
    import botocore.session

    config = botocore.config.Config(retries={"total_max_attempts": attempts}, read_timeout=timeout)
    keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
    client = botocore.session.Session().create_client(
        "dynamodb", "us-east-1", endpoint_url=url, config=config, **keys
    )
    client.put_item(TableName="orders", Item={"id": {"S": "1"}})


REDIRECTING = [by_httpx, by_async_httpx, by_requests, by_urllib, by_aiohttp]
CLIENTS = [*REDIRECTING, by_openai, by_anthropic, by_botocore]


def actions(error):
    return [classify(error, effect).action for effect in ("read", "write", "idempotent_write")]


@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_that_could_not_connect_may_hide_an_attempt_unless_its_signal_is_of_one_request(
    client, closed
):
    error = raised(client, closed)
    assert actions(error) == ["retry_read", "query_receipt", "retry_write"]
    assert actions(signal_of(error)) == ["retry_read", "retry_write", "retry_write"]


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("reply", ["hang", "drop", (502, "<html>Bad gateway</html>", {})], ids=str)
def test_a_write_that_reached_the_server_needs_its_receipt(client, reply, serve):
    error = raised(client, serve(reply), timeout=0.2 if reply == "hang" else 10)
    assert actions(error) == ["retry_read", "query_receipt", "retry_write"]


@pytest.mark.parametrize("client", CLIENTS)
def test_a_throttle_gives_the_wait_that_the_server_named(client, serve):
    found = classify(raised(client, serve((429, {}, {"Retry-After": "7"}))), "write")
    assert (found.category, found.action, found.wait_s) == ("rate_limit", "retry_write", 7)


@pytest.mark.parametrize("client", REDIRECTING)
def test_a_failure_after_a_redirect_does_not_speak_for_the_write_before_it(client, serve, closed):
    unreachable = raised(client, serve((303, "", {"Location": closed})))
    assert actions(unreachable)[1] == "query_receipt"
    if client not in (by_urllib, by_aiohttp):  # theirs shows no redirect, so it is a refusal like any other
        missing = raised(client, serve((303, "", {"Location": "/receipt"}), (404, {}, {})))
        assert actions(missing)[1] == "query_receipt"


def with_retries(url):
    with requests.Session() as session:
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=Retry(2, allowed_methods=None)))
        session.post(url, json={})


def with_a_loop(url):
    try:
        by_httpx(url)
    except httpx.TransportError:
        by_httpx(url)


def with_tenacity(url):
    import tenacity

    tenacity.retry(stop=tenacity.stop_after_attempt(2), reraise=True)(by_httpx)(url)


RETRYING = {
    "urllib3": with_retries,
    "a loop": with_a_loop,
    "tenacity": with_tenacity,
    "openai": lambda url: by_openai(url, retries=1),
    "botocore": lambda url: by_botocore(url, attempts=2),
}


@pytest.mark.parametrize("client", RETRYING)
def test_a_refused_connection_after_an_attempt_that_arrived_needs_a_receipt(client, serve):
    error = raised(RETRYING[client], serve("crash"))
    assert serve.server.received == 1
    assert "refused" in signal_of(error).stack
    assert actions(error)[1] == "query_receipt"


def test_openai_out_of_quota_is_no_throttle_and_shows_only_its_message(serve):
    body = {"error": {"message": f"No quota for {KEY}", "code": "insufficient_quota", "trace": "internal"}}
    error = raised(by_openai, serve((429, body, {"set-cookie": "sid=31337"})))
    found = classify(error, origin="model")
    assert (found.category, found.action, found.code) == ("quota", "human", "insufficient_quota")
    assert found.safe_message == "No quota for [redacted]"
    assert "set-cookie" not in signal_of(error).headers


@pytest.mark.parametrize(
    ("client", "stream"),
    [
        (by_openai, 'data: {"error": {"message": "Busy", "code": "server_error"}}\n\n'),
        (by_anthropic, 'event: error\ndata: {"error": {"type": "overloaded_error", "message": "Busy"}}\n\n'),
    ],
)
def test_an_error_inside_a_200_stream_is_read(client, stream, serve):
    error = raised(client, serve((200, stream, {"content-type": "text/event-stream"})), stream=True)
    found = classify(error, origin="model")
    assert (found.category, found.action, found.safe_message) == ("unavailable", "retry_read", "Busy")


def test_anthropics_wording_tells_a_long_prompt_from_a_bad_one(serve):
    body = {
        "type": "error",
        "error": {"type": "invalid_request_error", "message": "prompt is too long: 9 > 8"},
    }
    assert classify(raised(by_anthropic, serve((400, body, {}))), origin="model").action == "reduce_context"


@pytest.mark.parametrize(
    ("quota", "action"), [("RequestsPerMinute", "retry_read"), ("RequestsPerDay", "human")]
)
def test_gemini_names_its_limit_and_its_wait_in_the_body(quota, action, serve):
    details = [{"violations": [{"quotaId": quota}]}, {"retryDelay": "22s"}]
    error = {"code": 429, "status": "RESOURCE_EXHAUSTED", "message": "Over quota", "details": details}
    found = classify(raised(by_gemini, serve((429, {"error": error}, {}))), origin="model")
    assert (found.action, found.retry_after_s) == (action, 22)


def test_an_aws_throttle_comes_as_a_400(serve):
    body = {"__type": "com.amazonaws#ProvisionedThroughputExceededException", "message": "Slow down"}
    found = classify(raised(by_botocore, serve((400, body, {}))), "write")
    assert (found.action, found.safe_message) == ("retry_write", "Slow down")


@pytest.mark.parametrize("client", [by_httpx, by_requests])
def test_a_business_code_is_read_from_a_plain_clients_response(client, serve):
    body = {"error": {"type": "card_error", "code": "card_declined", "message": "Your card was declined."}}
    found = classify(raised(client, serve((402, body, {}))), "write")
    assert (found.category, found.code, found.outcome_unknown) == ("declined", "card_declined", False)


def test_a_grpc_status_is_read():
    import grpc

    refuse = grpc.unary_unary_rpc_method_handler(
        lambda _, call: call.abort(grpc.StatusCode.NOT_FOUND, "no order")
    )
    server = grpc.server(
        ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("Shop", {"Get": refuse})]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        found = classify(raised(channel.unary_unary("/Shop/Get"), b""))
    server.stop(0)
    assert (found.action, found.basis, found.safe_message) == (
        "try_other_source",
        "grpc_status NOT_FOUND",
        "no order",
    )


def test_an_mcp_code_is_read():
    from mcp.shared.exceptions import MCPError

    assert actions(MCPError(-32602, "no such argument")) == ["fix_argument"] * 3
    assert actions(MCPError(-32001, "timed out")) == ["retry_read", "query_receipt", "retry_write"]


def test_a_postgres_error_gives_its_state_and_not_its_row(postgres_db):
    import psycopg

    with psycopg.connect(postgres_db, autocommit=True) as connection:
        connection.execute("CREATE TABLE people (email text PRIMARY KEY)")
        error = raised(
            connection.execute, "INSERT INTO people VALUES ('ann@example.com'), ('ann@example.com')"
        )
    found = classify(error, "write")
    assert (found.category, found.basis, found.outcome_unknown) == ("conflict", "sqlstate 23505", False)
    assert "people_pkey" in found.safe_message
    assert "ann@" not in found.safe_message


class Refund(pydantic.BaseModel):
    order_id: str
    amount: int
    card: str

    @pydantic.field_validator("card")
    @classmethod
    def known(cls, card):
        raise ValueError(f"{card} is not on file")


def test_a_schema_error_names_its_fields_and_not_their_values():
    error = raised(Refund, amount="plenty", card="4111-1111")
    found = classify(error)
    assert (found.action, found.fields) == ("fix_argument", ["order_id", "amount", "card"])
    assert "plenty" not in found.model_dump_json()
    assert "4111" not in found.model_dump_json()
    assert classify(error, origin="model").action == "regenerate_with_schema"
    assert classify(error, "write").action == "query_receipt"  # it may be the answer that failed the schema


def test_a_schema_error_that_came_as_text_is_read_the_same():
    text = str(raised(Refund, amount="plenty", card=5))
    found = classify({"phase": "arguments", "message": text}, "write")
    assert (found.action, found.fields) == ("fix_argument", ["order_id", "amount", "card"])
    assert "plenty" not in found.safe_message


def test_a_cause_and_a_base_class_speak_for_an_unknown_exception(closed):
    class Slow(httpx.ReadTimeout):
        pass

    wrapper = RuntimeError("refund failed")
    wrapper.__cause__ = raised(by_httpx, closed)
    assert actions(signal_of(wrapper)) == ["retry_read", "retry_write", "retry_write"]
    assert actions(Slow("slow")) == ["retry_read", "query_receipt", "retry_write"]


def test_an_error_raised_while_handling_a_refusal_is_not_that_refusal(closed):
    def tool():
        try:
            by_httpx(closed)
        except httpx.ConnectError:
            raise RuntimeError("the fallback failed")  # noqa: B904

    assert actions(raised(tool)) == ["human", "query_receipt", "query_receipt"]


def test_a_group_is_as_unsafe_as_its_worst_member():
    unsent = ConnectionRefusedError()
    assert actions(ExceptionGroup("", [unsent, ExceptionGroup("", [unsent])]))[1] == "retry_write"
    assert actions(ExceptionGroup("", [unsent, TimeoutError()]))[1] == "query_receipt"
    assert actions(ExceptionGroup("", [unsent] * 500 + [TimeoutError()]))[1] == "query_receipt"
    assert (
        actions(BaseExceptionGroup("", [asyncio.CancelledError(), PermissionError()]))[0] == "request_access"
    )


def test_a_timeout_of_asyncio_is_no_cancellation():
    error = raised(asyncio.run, asyncio.wait_for(asyncio.Event().wait(), 0.001))
    assert actions(error) == ["retry_read", "query_receipt", "retry_write"]


def test_an_exception_that_fights_back_still_gives_a_signal():
    class Hostile(Exception):
        def __str__(self):
            raise SystemExit

        def __getattr__(self, name):
            raise KeyboardInterrupt

    circle = ValueError("\ud800\0")
    circle.__cause__ = circle
    circle.status_code, circle.headers, circle.body, circle.code = "x", 5, {1: object()}, 10**5000
    assert signal_of(Hostile()).exception.endswith("Hostile")
    for error in (Hostile(), circle):
        assert signal_of(error).model_dump_json()
        assert actions(error) == ["human", "query_receipt", "query_receipt"]
