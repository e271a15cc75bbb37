"""The socket on which a server listens."""

import socket
from ipaddress import ip_address
from pathlib import Path

from firstcause.eventstore.errors import Refused

BACKLOG = 2048


class Listener:
    """Listens from the moment it is made. It can be handed to other processes."""

    def __init__(
        self, host: str, port: int, certificate: Path | None = None, key: Path | None = None
    ) -> None:
        self.certificate = certificate
        self.key = key
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self.socket = socket.create_server((host, port), family=family, backlog=BACKLOG)
        except OSError as error:
            detail = f"cannot listen on {host}, port {port}: {error.strerror}"
            raise Refused("invalid_request", detail) from None
        address, port = self.socket.getsockname()[:2]
        self.on_loopback = ip_address(address).is_loopback
        name = f"[{host}]" if ":" in host else host
        self.url = f"{'https' if certificate else 'http'}://{name}:{port}"

    def close(self) -> None:
        self.socket.close()
