"""`ui`: the console on this machine, with no set-up."""

import sys
import threading
from typing import Annotated

import typer

from firstcause.api.cli.context import Cli
from firstcause.api.cli.options import Actor, login_name
from firstcause.api.cli.output import Span
from firstcause.projections.drafts import check_name


def ui(
    cli: Cli,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 0,
    browser: Annotated[bool, typer.Option(help="From a terminal, open the link in a browser.")] = True,
    actor: Actor = None,
) -> None:
    """Look at runs, and decide calls, in a browser on this machine."""
    import webbrowser

    from firstcause.api.http.listener import Listener
    from firstcause.api.http.server import Server, log_to_stderr
    from firstcause.api.web.links import url
    from firstcause.api.web.local import HOST, create_local_app
    from firstcause.api.web.sessions import LINK_S, LinkSessions

    def link(code: str) -> str:
        return listener.url + url("enter", code=code)

    def announce(code: str) -> None:
        if cli.json:
            cli.out.json({"url": link(code)})
        else:
            cli.out.line(f"Sign in with this link. It works once, within {LINK_S // 60} minutes:")
            cli.out.line("  ", Span(link(code), "name"))
        cli.out.flush()

    name = actor or login_name()
    check_name("actor", name)
    log_to_stderr()
    store = cli.open_local()
    sessions = LinkSessions(store.tenant, name, announce)
    listener = Listener(HOST, port)
    server = Server(create_local_app(store, sessions), listener)
    sessions.announce_code()
    cli.err.line(f"Decisions are recorded under the name {name}. Press Ctrl-C to stop.")
    if browser and sys.stdout.isatty() and not cli.json:
        # With a link of its own, so that the printed one still works. Some browsers block their caller.
        threading.Thread(target=webbrowser.open, args=[link(sessions.new_code())], daemon=True).start()
    server.serve_until_stopped()
