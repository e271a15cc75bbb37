"""The command `mcp`. It imports the SDK only when it runs, so that the help needs no extra."""

import asyncio
import logging
import os
import re
import shutil
import socket
import sys
from string import Template
from typing import Annotated, Protocol
from urllib.parse import urlsplit

import typer

from firstcause import Refused, Store, Unavailable
from firstcause.adapter import needs_extra, redact_text, secrets_of
from firstcause.integrations.mcp.rules import Rules

_TOKEN = "FIRSTCAUSE_MCP_TOKEN"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
_HEADER = re.compile(r"([A-Za-z0-9_-]+):[ \t]*([!-~][ -~]*)")


class Cli(Protocol):
    def open(self, *, create: bool = False) -> Store: ...


def mcp(
    cli: Cli,
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="The agent of its runs.")],
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="Starts a server on stdio.")
    ] = None,
    url: Annotated[str | None, typer.Option("--url", metavar="URL", help="A server on HTTP.")] = None,
    header: Annotated[
        list[str] | None,
        typer.Option(
            "--header", metavar="'NAME: VALUE'", help="For --url. $NAME is read from the environment."
        ),
    ] = None,
    listen: Annotated[
        int | None,
        typer.Option("--listen", min=0, max=65535, metavar="PORT", help=f"Serve HTTP, with {_TOKEN}."),
    ] = None,
) -> None:
    """Record and guard the tool calls between an MCP client and its server."""
    _check_usage(name, command, url, header)
    headers = dict(map(_header, header or ()))
    token = None if listen is None else _token()
    try:
        with needs_extra("mcp", "mcp"):
            from firstcause.integrations.mcp import proxy, upstream
    except ModuleNotFoundError as error:
        raise Refused("invalid_request", str(error)) from None
    store = cli.open(create=True)
    rules = Rules(store.policy, name)
    # The server has no business with the store, and could approve its own calls with its credentials.
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("FIRSTCAUSE_")}
    connect = upstream.to_command(command, inherited) if command else upstream.to_url(url or "", headers)
    secrets = {*secrets_of([dict(os.environ), " ".join(command or ()), url, headers]), token or ""}
    secrets |= {os.environ[each] for text in header or () for each in Template(text).get_identifiers()}
    _log_to_standard_error()
    http = None if token is None else (_listen(listen or 0), token)
    if not asyncio.run(proxy.run_proxy(store, rules, connect, secrets, http)):
        raise Unavailable("the MCP server has closed the connection")


def _check_usage(name: str, command: list[str] | None, url: str | None, header: list[str] | None) -> None:
    if not _NAME.fullmatch(name):
        raise typer.BadParameter("--name takes up to 64 letters, digits, dots, dashes and underscores")
    if bool(command) == (url is not None):
        raise typer.BadParameter("give either the server's command after --, or its --url")
    if command and header:
        raise typer.BadParameter("--header is for a server at a --url")
    if command and shutil.which(command[0]) is None:
        raise Refused("not_found", f"there is no program {command[0]}")
    if url is not None and not _is_http(url):
        raise typer.BadParameter("--url takes an http:// or https:// URL")


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _header(given: str) -> tuple[str, str]:
    """Its errors never quote the value."""
    try:
        found = _HEADER.fullmatch(Template(given).substitute(os.environ).strip())
    except KeyError as error:
        raise typer.BadParameter(f"--header names the variable {error.args[0]}, which is not set") from None
    except ValueError:
        raise typer.BadParameter("--header has a $ that names no variable: write $$") from None
    if found is None:
        raise typer.BadParameter("--header takes 'NAME: VALUE', in ASCII on one line")
    return found[1], found[2]


def _token() -> str:
    token = os.environ.get(_TOKEN, "").strip()
    if not re.fullmatch(r"[!-~]{16,}", token):
        raise Refused("unauthorized", f"--listen needs a token of 16 or more characters in {_TOKEN}")
    return token


def _listen(port: int) -> socket.socket:
    listening = socket.create_server(("127.0.0.1", port))
    # Connections inherit this. Without it, a reply's second packet waits for the first to be acknowledged.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(f"Listening on http://127.0.0.1:{listening.getsockname()[1]}/mcp", file=sys.stderr, flush=True)
    return listening


class _OneLine(logging.Formatter):
    """Without tracebacks, in which the SDK quotes the messages that it could not read."""

    def format(self, record: logging.LogRecord) -> str:
        cause = f" ({record.exc_info[0].__name__})" if record.exc_info and record.exc_info[0] else ""
        return f"firstcause: {' '.join(redact_text(record.getMessage()).split())}{cause}"


def _log_to_standard_error() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_OneLine())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
