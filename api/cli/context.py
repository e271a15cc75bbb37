"""What every command is given: the shared options, the store and the two output streams."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from firstcause.api import backends
from firstcause.api.cli.shell import command_line
from firstcause.api.cli.streams import output_to
from firstcause.api.store import Store
from firstcause.eventstore.errors import Refused
from firstcause.projections.policy import Policy

if TYPE_CHECKING:
    from firstcause.api.local.store import LocalStore

Result = TypeVar("Result")


def _shared(name: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(name, help=help, metavar=metavar, rich_help_panel="Shared options")


class Cli:
    def __init__(
        self,
        db: Annotated[
            str | None,
            _shared(
                "--db", "A file, a PostgreSQL URL or a server. Else FIRSTCAUSE_DB, or firstcause.db.", "STORE"
            ),
        ] = None,
        json: Annotated[bool, _shared("--json", "Print one JSON value a line.")] = False,
        tenant: Annotated[
            str | None, _shared("--tenant", "Whose runs. Else FIRSTCAUSE_TENANT, or default.", "NAME")
        ] = None,
        policy: Annotated[
            str | None, _shared("--policy", "A TOML policy file. Else FIRSTCAUSE_POLICY.", "FILE")
        ] = None,
    ) -> None:
        self.db = db
        self.json = json
        self.tenant = tenant
        self.policy = policy
        self.out = output_to(sys.stdout)
        self.err = output_to(sys.stderr)
        self._opened = ExitStack()

    @property
    def target(self) -> str:
        """The store's path or URL. It may hold a password: never print it."""
        return self.db if self.db is not None else os.environ.get("FIRSTCAUSE_DB") or backends.DEFAULT_TARGET

    @property
    def on_server(self) -> bool:
        return self.target.lower().startswith(("http://", "https://"))

    @property
    def shown_db(self) -> str:
        """The store, to print. The user is left to repeat a URL that holds a password."""
        return "URL" if _holds_password(self.target) else self.target

    def open(self, *, create: bool = False) -> Store:
        """The store, local or remote. It is closed when the command ends."""
        store = backends.open(self.target, tenant=self.tenant, policy=self.policy, create=create)
        return self._opened.enter_context(store)

    def open_local(self, *, create: bool = False, migrate: bool = False) -> "LocalStore":
        """For a command that needs the database itself."""
        from firstcause.api.local.store import LocalStore

        if self.on_server:
            raise Refused("invalid_request", "this command needs the database itself, not a server's URL")
        file = self.policy or os.environ.get("FIRSTCAUSE_POLICY")
        tenant = self.tenant or os.environ.get("FIRSTCAUSE_TENANT") or backends.DEFAULT_TENANT
        policy = Policy.load(file) if file else Policy()
        store = LocalStore.open(self.target, tenant, policy, create=create, migrate=migrate)
        return self._opened.enter_context(store)

    def print(self, result: Result, readable: Callable[[Result], object]) -> None:
        """One result: as JSON with --json, else by `readable`."""
        self.print_all([result], lambda _: readable(result))

    def print_all(self, results: Iterable[Result], readable: Callable[[Iterable[Result]], object]) -> None:
        if not self.json:
            readable(results)
            return
        for result in results:
            self.out.json(result)

    def command(self, *words: str, ids: Sequence[str] = (), options: Sequence[str] = ()) -> str:
        """A command on the same store, to print for the user to type. `ids` are arguments from a run."""
        options = list(options)
        if self.db is not None:
            options += ["--db", self.shown_db]
        if self.tenant is not None:
            options += ["--tenant", self.tenant]
        return command_line(words, options, ids)

    def close(self) -> None:
        self._opened.close()


def _holds_password(target: str) -> bool:
    address = target.partition("://")[2]
    return "password=" in address or ":" in address.rpartition("@")[0]
