"""`serve`, `token` and `tail`."""

import re
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, Unpack

import typer

from firstcause.api.cli.context import Cli
from firstcause.api.cli.events import print_event
from firstcause.api.cli.filters import EventFilters
from firstcause.api.cli.options import Limit, moment, text_option
from firstcause.api.cli.output import Span, clock_time
from firstcause.api.feed import NOW

if TYPE_CHECKING:
    from firstcause.api.access.tokens import Token
    from firstcause.api.http.listener import Listener

_MOST_PROCESSES = 64


def serve(
    cli: Cli,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    host: Annotated[str, typer.Option(help="0.0.0.0 opens it to other machines.")] = "127.0.0.1",
    tls_cert: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Serve HTTPS with this chain.")
    ] = None,
    tls_key: Annotated[Path | None, typer.Option(metavar="FILE", help="The certificate's key.")] = None,
    max_body_mib: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The largest request. 32 by default.")
    ] = None,
    workers: Annotated[
        int,
        typer.Option(
            min=1,
            max=_MOST_PROCESSES,
            metavar="N",
            help="How many processes answer requests. More than one for each processor gains nothing.",
        ),
    ] = 1,
) -> None:
    """Serve the HTTP API. Every request needs a token."""
    from firstcause.api.access.tokens import Tokens
    from firstcause.api.http.limits import MAX_BODY_BYTES
    from firstcause.api.http.listener import Listener
    from firstcause.api.http.processes import Processes
    from firstcause.api.http.server import Server, log_to_stderr
    from firstcause.api.service import create_app, open_app

    if tls_key and not tls_cert:
        raise typer.BadParameter("it needs --tls-cert", param_hint="--tls-key")
    log_to_stderr()
    max_body_bytes = max_body_mib * 2**20 if max_body_mib else MAX_BODY_BYTES
    store = cli.open_local(create=True)
    with ExitStack() as stack:
        listener = stack.enter_context(closing(Listener(host, port, tls_cert, tls_key)))
        server: Server | Processes
        if workers == 1:
            server = Server(create_app(store, max_body_bytes=max_body_bytes), listener)
        else:
            in_each = partial(open_app, cli.target, store.tenant, store.policy, max_body_bytes)
            server = stack.enter_context(Processes(in_each, listener, workers))
        _announce(cli, listener, Tokens(store.database).create_first(store.tenant))
        if workers > 1:
            store.close()
        server.serve_until_stopped()


def _announce(cli: Cli, listener: "Listener", first_token: str | None) -> None:
    if cli.json:
        cli.out.json({"url": listener.url, "admin_token": first_token})
    else:
        if first_token:
            cli.out.line("This store had no token. Keep this admin token, which is shown only once:")
            cli.out.line(Span(first_token, "bold"))
        cli.out.line("The console is at ", Span(f"{listener.url}/ui/", "name"))
        cli.out.line("Listening on ", Span(listener.url, "name"))
    cli.out.flush()
    if not (listener.certificate or listener.on_loopback):
        cli.err.line("Tokens will cross the network in the clear, unless a proxy in front provides TLS.")


def _expiry(text: str) -> datetime:
    now, given = datetime.now(UTC), moment(text)
    if re.search(r"[smhdw]\s*$", text.lower()):
        if (now - given).days > 36_500:
            raise typer.BadParameter("leave it out for a token that never expires")
        given = now + (now - given)
    if given <= now:
        raise typer.BadParameter("that time has passed")
    return given


def create_token(
    cli: Cli,
    role: Annotated[Literal["writer", "approver", "auditor", "admin"], typer.Option(help="What it may do.")],
    name: Annotated[str | None, text_option("--name", "Stored with every event that it writes.")] = None,
    expires: Annotated[
        datetime | None,
        typer.Option(parser=_expiry, metavar="TIME", help="An ISO date or time, or a lifetime like 30d."),
    ] = None,
) -> None:
    """Print a new token for one tenant. It cannot be shown again."""
    from firstcause.api.access.tokens import Tokens

    store = cli.open_local(create=True)
    secret, token = Tokens(store.database).create(role, store.tenant, name=name, expires_at=expires)
    cli.print({"token": secret, **token.model_dump(mode="json")}, lambda _: cli.out.line(secret))


def list_tokens(cli: Cli) -> None:
    """List the tokens of every tenant, or of --tenant, without their secrets."""
    from firstcause.api.access.tokens import Tokens

    headings = ("ID", "STATUS", "ROLE", "TENANT", "CREATED", "EXPIRES", "NAME")
    tokens = Tokens(cli.open_local().database).listed(cli.tenant)
    cli.print_all(tokens, lambda some: cli.out.table(headings, map(_row, some)))
    if not tokens:
        cli.err.line("No tokens.")


def _row(token: "Token") -> list[str | Span]:
    status = Span(token.status, "good" if token.status == "active" else "dim")
    expires = clock_time(token.expires_at) if token.expires_at else "never"
    return [token.id, status, token.role, token.tenant, clock_time(token.created_at), expires, token.name]


def revoke_token(
    cli: Cli,
    which: Annotated[str, typer.Argument(metavar="TOKEN", help="Its id, its name, or the token itself.")],
) -> None:
    """Revoke a token, at once and on every server."""
    from firstcause.api.access.tokens import Tokens

    token = Tokens(cli.open_local().database).revoke(which.strip(), cli.tenant)
    cli.print(token, lambda _: cli.out.line(f"Revoked token {token.id} ({token.name}, {token.role})."))


def tail(
    cli: Cli,
    after: Annotated[
        str | None, text_option("--after", "After the event with this cursor.", "CURSOR")
    ] = None,
    new: Annotated[bool, typer.Option("--new", help="Only what commits from now on.")] = False,
    follow: Annotated[bool, typer.Option(help="Wait for more once all is printed.")] = True,
    limit: Limit = None,
    **filters: Unpack[EventFilters],
) -> None:
    """Print every event, oldest first, and then each new one as it commits."""
    if new and after is not None:
        raise typer.BadParameter("give it or --after, not both", param_hint="--new")
    events = cli.open().tail(after=NOW if new else after, follow=follow, **filters)
    for count, event in enumerate(events, 1):
        cli.print(event, lambda each: print_event(cli.out, each, with_run=filters["run_id"] is None))
        cli.out.flush()
        if count == limit:
            return
