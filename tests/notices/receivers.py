"""Receivers on loopback, and short ways to make runs that need a person."""

import base64
import json
import socketserver
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler

from standardwebhooks import Webhook

from tests.support.story import Story, called, event, failed, run_started, started

SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()
URL_SECRET = "plum-heron-sixty"


@dataclass
class Request:
    path: str
    headers: dict[str, str]
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Loopback(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Hook(Loopback):
    """`answer` gets each request, and gives the status."""

    def __init__(self):
        super().__init__(_HookHandler)
        self.url = f"http://{self.address}/{URL_SECRET}"
        self.requests, self.accepted = [], []
        self.answer, self.headers = lambda request: 200, {}

    @property
    def notices(self):
        return [Webhook(SECRET).verify(each.body, each.headers) for each in self.accepted]


class _HookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        request = Request(self.path, dict(self.headers), body)
        self.server.requests.append(request)
        if (status := self.server.answer(request)) == 200:
            self.server.accepted.append(request)
        self.send_response(status)
        for name, value in self.server.headers.items():
            self.send_header(name, value)
        self.end_headers()

    do_GET = do_POST

    def log_message(self, *_):
        pass


class Mailbox(Loopback):
    def __init__(self):
        super().__init__(_MailHandler)
        self.mails = []


class _MailHandler(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 ready\r\n")
        for line in self.rfile:
            if line.upper().startswith(b"DATA"):
                self.wfile.write(b"354 go on\r\n")
                self.server.mails.append(b"".join(iter(self.rfile.readline, b".\r\n")))
            self.wfile.write(b"250 ok\r\n")


def waiting(store, run_id="run", arguments=None, **started_with):
    return Story(store, run_id).then(
        run_started(agent="support", **started_with), called("wire", arguments=arguments)
    )


def failing(store, run_id="run", **started_with):
    error = {"http_status": 403, "message": "this order is another customer's"}
    return Story(store, run_id).then(
        run_started(**started_with),
        called("lookup"),
        started(),
        failed(error=error),
        event("run.failed", stop_reason="tool_failed"),
    )


def gist(notices):
    return [(notice["type"], notice["data"]["run_id"]) for notice in notices]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
