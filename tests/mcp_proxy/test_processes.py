import asyncio
import json
import os
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import httpx2
import pytest
import uvicorn
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

import firstcause
from firstcause.integrations.mcp.upstream import to_url
from tests.mcp_proxy import shop as shop_module
from tests.mcp_proxy.rig import RECEIPT, in_a_loop, proxied, refund, text, until, why

ROOT = Path(__file__).resolve().parents[2]
PROXY = [sys.executable, "-m", "firstcause", "mcp", "--name", "shop"]
TOKEN = "a-token-of-this-test"
BOUNDARIES = ["before its start", "started", "received", "paid", "answered", "recorded"]
IN_DOUBT = {"proxy": BOUNDARIES[1:5], "server": ["received", "paid"], "client": []}

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")


def shop_command(shop):
    return [sys.executable, shop_module.__file__, str(shop.folder)]


@pytest.mark.parametrize("moment", BOUNDARIES)
@pytest.mark.parametrize("victim", ["client", "proxy", "server"])
@in_a_loop
async def test_a_kill_at_any_boundary_ends_in_one_payment(tmp_path, shop, victim, moment):
    db, policy = str(tmp_path / "runs.db"), tmp_path / "policy.toml"
    policy.write_text("[mcp.shop]\nlease_s = 1")
    # All three inherit the pipe for errors, so this returns once the survivors have ended too.
    ran = subprocess.run(
        [sys.executable, "-m", "tests.mcp_proxy.doomed", "client", str(tmp_path), db],
        env=os.environ
        | {"SHOP_KILL": json.dumps([str(tmp_path), victim, moment]), "SHOP_POLICY": str(policy)},
        cwd=ROOT,
        capture_output=True,
        timeout=100,
    )
    was_answered = victim == "server" and moment in BOUNDARIES[4:]
    assert (ran.returncode == 0) == was_answered, ran.stderr.decode()
    with firstcause.open(db) as store:
        if victim == "client":
            assert [run.status for run in store.runs()] == ["completed"]
        if moment in IN_DOUBT[victim]:
            async with proxied(store, shop) as client:
                assert why(await refund(client, note="reworded")) in ("busy", "outcome_unknown")
        async with proxied(store, shop, tools={"refund": {"receipt": RECEIPT}}, hold_s=60) as client:
            await refund(client)
        assert shop.paid == [("A-1", 5)]
        assert [run.status for run in store.runs(needs_person=True)] in ([], ["waiting"])


@in_a_loop
async def test_the_environment_reaches_the_server_and_its_secrets_do_not_reach_the_store(tmp_path, shop):
    db, secret = tmp_path / "runs.db", "plainwordsonly"
    environment = os.environ | {"SHOP_API_KEY": secret, "FIRSTCAUSE_TOKEN": "of-the-store"}
    arguments = [*PROXY[1:], "--db", str(db), "--", *shop_command(shop)]
    async with Client(StdioServerParameters(command=PROXY[0], args=arguments, env=environment)) as client:
        for fail in (False, True):
            assert text(await client.call_tool("environment", {"fail": fail})).endswith(f"{secret} unset")
        await client.call_tool("look", {"order": os.getcwd()})
    with firstcause.open(db) as store:
        stored = [event.data for event in store.events(exact=True, restricted=True)]
    assert (str(stored).count("[redacted] unset") >= 2, secret in str(stored)) == (True, False)
    assert f"{os.getcwd()} is shipped" in str(stored)


def test_only_protocol_is_printed_and_the_proxy_ends_with_its_server(tmp_path):
    noisy = "import sys; print('Welcome!', flush=True); sys.stdin.readline()"
    arguments = [*PROXY, "--db", tmp_path / "runs.db", "--", sys.executable, "-c", noisy]
    with subprocess.Popen(
        arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as proxy:
        proxy.stdin.write(b'{"jsonrpc": "2.0", "id": 7, "method": "ping"}\n')
        proxy.stdin.flush()
        assert proxy.wait(60) == 1
        [reply] = map(json.loads, proxy.stdout)
        assert (reply["id"], reply["error"]["code"]) == (7, -32000)
        assert b"the MCP server has closed the connection" in proxy.stderr.read()


@contextmanager
def listening(db, *server, **environment):
    arguments = [*PROXY, "--db", db, "--listen", "0", *server]
    environment = os.environ | {"FIRSTCAUSE_MCP_TOKEN": TOKEN, **environment}
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, env=environment) as proxy:
        try:
            yield proxy.stderr.readline().split()[-1]
        finally:
            proxy.terminate()
            status = proxy.wait(60)
    assert status == 0


@asynccontextmanager
async def client_of(url, mode):
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {TOKEN}"}, timeout=60, trust_env=False) as http,
        Client(streamable_http_client(url, http_client=http), mode=mode) as client,
    ):
        yield client


@asynccontextmanager
async def shop_on_http(shop, heard):
    app = shop.server().streamable_http_app()

    async def noting(scope, receive, send):
        heard.append(dict(scope.get("headers", ())).get(b"authorization"))
        await app(scope, receive, send)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(noting, log_config=None, timeout_graceful_shutdown=1))
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        finally:
            server.should_exit = True
            await serving


async def use_over_http(url, shop, store):
    for mode in ("legacy", "auto"):
        progress = []

        async def note(done, total, message, progress=progress):
            progress.append(done)

        async with client_of(url, mode) as client:
            assert [why(await refund(client, mode)) for _ in range(2)] == [None, "repeat"]
            await client.call_tool("look", {"order": "A"}, progress_callback=note)
            assert await until(lambda progress=progress: progress) == [1]
    async with client_of(url, "auto") as client:
        slow = asyncio.create_task(refund(client, "slow"))
        await until(lambda: ("slow", 5) in shop.paid)
        slow.cancel()
        await until(lambda: list(store.events(type="x.mcp.client_left")))
        shop.let_go()
        assert "paid 5 for slow" in text(await refund(client, "slow"))
    assert shop.paid == [("legacy", 5), ("auto", 5), ("slow", 5)]


@in_a_loop
async def test_over_http_it_needs_its_token_and_a_local_origin(tmp_path, shop):
    db, signed = tmp_path / "runs.db", {"Authorization": f"Bearer {TOKEN}"}
    with listening(db, "--", *shop_command(shop)) as url, firstcause.open(db) as store:
        refused = [{}, {"Authorization": "Bearer other"}, signed | {"Origin": "https://shop.example"}]
        refused.append(signed | {"Host": "shop.example"})
        statuses = [httpx2.post(url, json={}, headers=each, trust_env=False).status_code for each in refused]
        assert (url.startswith("http://127.0.0.1:"), statuses) == (True, [401, 401, 403, 421])
        as_java = signed | {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
        client = {
            "protocolVersion": "2025-06-18",
            "capabilities": {},
            "clientInfo": {"name": "j", "version": "1"},
        }
        hello = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": client}
        answer = await asyncio.to_thread(
            httpx2.post, url, json=hello, headers=as_java, trust_env=False, timeout=60
        )
        assert "serverInfo" in answer.text
        await use_over_http(url, shop, store)


@in_a_loop
async def test_a_server_on_http_gets_its_header_and_not_the_clients_token(tmp_path, shop):
    db, heard = tmp_path / "runs.db", []
    async with shop_on_http(shop, heard) as server:
        options = ["--url", server, "--header", "Authorization: Bearer $OF_SHOP"]
        with listening(db, *options, OF_SHOP="of-the-shop") as url, firstcause.open(db) as store:
            await use_over_http(url, shop, store)
            exported = "".join(store.export())
    assert set(heard) - {None} == {b"Bearer of-the-shop"}
    assert ("of-the-shop" in exported, TOKEN in exported) == (False, False)


@in_a_loop
async def test_a_write_that_never_reached_the_server_is_in_no_doubt(sqlite_store, shop):
    async with shop_on_http(shop, []) as server:
        connecting = proxied(sqlite_store, shop, connect=to_url(server, {}))
        client = await connecting.__aenter__()
        await refund(client)
    with pytest.raises(MCPError):
        await refund(client, "B")
    await connecting.__aexit__(None, None, None)
    async with proxied(sqlite_store, shop) as client:
        assert why(await refund(client, "B")) is None
    assert shop.paid == [("A-1", 5), ("B", 5)]
