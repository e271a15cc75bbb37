"""Runs the application on uvicorn, in this process."""

import logging
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn
from fastapi import FastAPI

from firstcause.api.http.listener import BACKLOG, Listener
from firstcause.eventstore.errors import Refused

GRACE_S = 10
# Longer than clients and load balancers keep an idle connection, so that they are the ones to close it.
_KEEP_ALIVE_S = 75


def log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")


class Server(uvicorn.Server):
    """On a signal it ends the tails and finishes the other requests. A second signal ends those too."""

    def __init__(self, app: FastAPI, listener: Listener) -> None:
        config = uvicorn.Config(
            app,
            # Named, or uvicorn would take httptools and uvloop wherever they are installed. The first has no
            # limit on headers, and drops the body of a request that offers HTTP/2, as Java's client does.
            # The second accepts connections without asking our socket.
            http="h11",
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_config=None,
            # A URL may hold a token that was sent in the wrong place.
            access_log=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=GRACE_S,
            ssl_certfile=listener.certificate,
            ssl_keyfile=listener.key,
        )
        try:
            config.load()
        except OSError as error:
            raise Refused("invalid_request", f"cannot use the TLS certificate and key: {error}") from None
        super().__init__(config)
        self._stopping = app.state.stopping
        self._socket = listener.socket
        self.make_socket: Callable[..., socket.socket] = socket.socket

    def serve_until_stopped(self) -> None:
        # asyncio turns Nagle's delay off only for a socket that names its protocol.
        family, number = self._socket.family, self._socket.detach()
        self.run([self.make_socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, number)])

    def stop(self) -> None:
        self._stopping.set()
        self.should_exit = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own would raise the signal again, before the store is closed.
        self.force_exit = self.should_exit
        self.stop()
