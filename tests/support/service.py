"""A real server for tests: in a thread of this process, or `firstcause serve` in a process of its own."""

import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx

import firstcause
from firstcause.api.access.tokens import Tokens
from firstcause.api.http.listener import Listener
from firstcause.api.http.server import Server
from firstcause.api.service import create_app

COMMAND = str(Path(sys.executable).with_name("firstcause"))


class Service:
    """Serves the store at `db`. `local` is the same store without the server."""

    def __init__(self, db, policy=None, **limits):
        self.db = db
        self._cleanup = ExitStack()
        self.local = self._cleanup.enter_context(firstcause.open(db, policy=policy))
        self.tokens = Tokens(self.local.database)
        self.app = create_app(self.local, **limits)
        listener = Listener("127.0.0.1", 0)
        self._server = Server(self.app, listener)
        self.url = listener.url
        self._thread = threading.Thread(target=self._server.serve_until_stopped, daemon=True)

    def __enter__(self):
        self._thread.start()
        self._cleanup.callback(self._thread.join)
        self._cleanup.callback(self._server.stop)
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def token(self, role="admin", tenant="default", **more):
        return self.tokens.create(role, tenant, **more)[0]

    def open(self, role="admin", tenant="default", **more):
        """The Python client, with a new token."""
        return self._cleanup.enter_context(firstcause.open(self.url, token=self.token(role, tenant, **more)))

    def http(self, role="admin", tenant="default", **more):
        """A plain HTTP client, with a new token."""
        return self._cleanup.enter_context(http_client(self.url, self.token(role, tenant, **more)))


def http_client(url, token=None, **options):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.Client(base_url=url, headers=headers, timeout=60, verify=False, trust_env=False, **options)


@contextmanager
def serving(db, log, *options, port=0, **how):
    """`firstcause serve` as a process with a `url`. Its standard error goes to the file `log`."""
    with open(log, "ab") as errors:
        arguments = [COMMAND, "serve", "--db", db, "--port", str(port), *options]
        process = subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=errors, text=True, **how)
    try:
        process.printed = ""
        while "Listening on" not in process.printed:
            line = process.stdout.readline()
            assert line, Path(log).read_text()
            process.printed += line
        process.url = process.printed.split()[-1]
        yield process
    finally:
        process.kill()
        process.wait()
        process.stdout.close()
