"""`notify`: tells people when a run needs them or fails."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from firstcause.api.cli.context import Cli
from firstcause.api.cli.options import text_option
from firstcause.api.cli.output import Span

if TYPE_CHECKING:
    from firstcause.api.notices import Notice


def notify(
    cli: Cli,
    urls: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="URL...",
            help="Webhooks, or Apprise's URLs for chat and mail. Else FIRSTCAUSE_NOTIFY_URLS.",
        ),
    ] = None,
    console: Annotated[
        str | None, text_option("--console", "The console's address, for links. Else the server's.", "URL")
    ] = None,
    checkpoints: Annotated[
        Path | None,
        text_option("--checkpoints", "Where to keep what was sent. Else in ~/.local/state.", "FOLDER"),
    ] = None,
    observed: Annotated[
        bool, typer.Option("--observed", help="Also tell of imported, traced and proxied runs that fail.")
    ] = False,
    once: Annotated[bool, typer.Option("--once", help="Send what is owed now, and end.")] = False,
) -> None:
    """Tell a webhook, chat or mailbox when a run needs a person or fails.

    Webhooks are signed with FIRSTCAUSE_WEBHOOK_SECRET.
    """
    from firstcause.api.notices import Notifier

    urls = urls or os.environ.get("FIRSTCAUSE_NOTIFY_URLS", "").split()
    if not urls:
        raise typer.BadParameter("give one, or set FIRSTCAUSE_NOTIFY_URLS", param_hint="URL")
    printing = threading.Lock()

    def print_delivery(receiver: str, notice: "Notice") -> None:
        words = f"Told {receiver}: ", Span(f"{notice.type} ", "warn"), Span(notice.data.run_id, "name")
        with printing:
            cli.print(
                {"receiver": receiver, **notice.model_dump(mode="json")}, lambda _: cli.out.line(*words)
            )
            cli.out.flush()

    with _warnings_printed(cli):
        notifier = Notifier(
            cli.open(),
            urls,
            console=console or (cli.target if cli.on_server else None),
            checkpoints=checkpoints,
            observed=observed,
            on_delivery=print_delivery,
        )
        previous = signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=notifier.stop).start())
        try:
            reports = notifier.run(once=once)
        finally:
            signal.signal(signal.SIGTERM, previous)
    if once and (owed := [report for report in reports if report.problem]):
        for report in owed:
            cli.err.line(f"firstcause: notices are still owed to {report.receiver}: {report.problem}")
        raise typer.Exit(1)


@contextmanager
def _warnings_printed(cli: Cli) -> Iterator[None]:
    class Printer(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            cli.err.line(record.getMessage())
            cli.err.flush()

    log, printer = logging.getLogger("firstcause.notices"), Printer(logging.WARNING)
    log.addHandler(printer)
    try:
        yield
    finally:
        log.removeHandler(printer)
