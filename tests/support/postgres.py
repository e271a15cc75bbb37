"""A throwaway PostgreSQL server for tests and benchmarks, started from the installed binaries."""

import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from glob import glob
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

import psycopg

USUAL_PLACES = (
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/opt/homebrew/opt/postgresql*/bin",
    "/usr/local/opt/postgresql*/bin",
    "/Applications/Postgres.app/Contents/Versions/*/bin",
)
START_TIMEOUT_S = 120


class PostgresNotInstalled(RuntimeError):
    pass


def find_binaries() -> Path:
    """The folder that holds initdb and postgres: on PATH, by pg_config, or the newest in a usual place."""
    folders = []
    if initdb := shutil.which("initdb"):
        folders.append(Path(initdb).resolve().parent)
    if pg_config := shutil.which("pg_config"):
        folders.append(
            Path(subprocess.run([pg_config, "--bindir"], capture_output=True, text=True).stdout.strip())
        )
    for place in USUAL_PLACES:
        found = sorted(glob(place), key=lambda path: [int(n) for n in re.findall(r"\d+", path)], reverse=True)
        folders += map(Path, found)
    for folder in folders:
        if shutil.which("initdb", path=folder) and shutil.which("postgres", path=folder):
            return folder
    raise PostgresNotInstalled("PostgreSQL's server programs (initdb, postgres) are not installed")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def unprivileged() -> dict[str, Any]:
    """Popen arguments for a server that refuses to run as root."""
    if not hasattr(os, "geteuid") or os.geteuid() != 0:
        return {}
    import pwd

    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


@contextmanager
def scratch_database(server_url: str, template: str = "template0") -> Iterator[str]:
    """The URL of a new database on that server, dropped afterwards. The URL's own database is untouched."""
    name = f"firstcause_test_{uuid.uuid4().hex}"
    url = urlsplit(server_url)
    # libpq lets a dbname parameter override the path.
    query = urlencode([pair for pair in parse_qsl(url.query) if pair[0] != "dbname"], quote_via=quote)
    with psycopg.connect(server_url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
    try:
        yield f"postgresql://{url.netloc}/{name}" + (f"?{query}" if query else "")
    finally:
        with psycopg.connect(server_url, autocommit=True) as admin:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


class Postgres:
    """A server on a loopback port, with its files in a temporary folder.

        with Postgres(durable=True) as server:
            store = firstcause.open(server.url)
            server.kill()
            server.start()

    Unless `durable`, it never waits for the disk, which makes its timings meaningless.
    `settings` are further postgresql.conf values. The port stays the same across restarts.
    With `standby_of` it is a streaming standby of that server, until it is promoted.
    """

    def __init__(
        self,
        *,
        durable: bool = False,
        settings: Mapping[str, object] | None = None,
        standby_of: "Postgres | None" = None,
    ) -> None:
        self._primary = standby_of
        self.binaries = find_binaries()
        self.port = free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        self.durable = durable
        self.settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            "max_connections": 300,
            "fsync": "on" if durable else "off",
            "full_page_writes": "on" if durable else "off",
            **(settings or {}),
        }
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.folder = Path(tempfile.mkdtemp(prefix="firstcause-postgres-"))
        self.data = self.folder / "data"
        self.log = self.folder / "server.log"
        try:
            if account := unprivileged():
                os.chown(self.folder, account["user"], account["group"])
            command = ["initdb", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C"]
            if self._primary:
                command = ["pg_basebackup", "-R", "--checkpoint=fast", f"--dbname={self._primary.url}"]
            if self._spawn(*command, *([] if self.durable else ["--no-sync"])).wait():
                raise RuntimeError(f"{command[0]} failed:\n{self.log.read_text()}")
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._signal(signal.SIGQUIT)
        shutil.rmtree(self.folder)

    def start(self) -> None:
        """Start a stopped or killed server, and wait until it has recovered and takes connections."""
        self._process = self._spawn("postgres", *(f"--{key}={value}" for key, value in self.settings.items()))
        deadline = time.monotonic() + START_TIMEOUT_S
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                psycopg.connect(self.url, connect_timeout=5).close()
                return
            except psycopg.OperationalError:
                time.sleep(0.02)
        raise RuntimeError(f"PostgreSQL did not start:\n{self.log.read_text()}")

    def stop(self) -> None:
        """Shut down cleanly, cutting off open connections."""
        self._signal(signal.SIGINT)

    def restart(self) -> None:
        self.stop()
        self.start()

    def promote(self) -> None:
        with psycopg.connect(self.url, autocommit=True) as admin:
            assert admin.execute("SELECT pg_promote()").fetchone() == (True,)

    def kill(self) -> None:
        """kill -9 the server and every one of its backends."""
        assert self._process is not None, "the server is not running"
        # Each backend leads its own process group. A frozen parent can neither fork nor reap one.
        self._process.send_signal(signal.SIGSTOP)
        try:
            children = subprocess.check_output(["pgrep", "-P", str(self._process.pid)], text=True).split()
            for child in children:
                os.kill(int(child), signal.SIGKILL)
            # The next start is refused while any of them still holds the shared memory.
            states = ["ps", "-o", "stat=", "-p", ",".join(children)]
            while any(state[0] != "Z" for state in subprocess.check_output(states, text=True).split()):
                time.sleep(0.01)
        finally:
            self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        if self._process is not None:
            self._process.send_signal(number)
            self._process.wait()
            self._process = None

    def _spawn(self, program: str, *options: str) -> subprocess.Popen[bytes]:
        with self.log.open("ab") as log:
            return subprocess.Popen(
                [self.binaries / program, "-D", self.data, *options],
                cwd=self.folder,
                env=os.environ | {"HOME": str(self.folder)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **unprivileged(),
            )
