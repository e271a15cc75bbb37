"""Overhears what the gateway tells Phaseo's client, which drops errors, reasons and unknown items."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

from phaseo_agent import GatewayAgentClient

from firstcause.adapter import reply_of

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class Overheard:
    """One request. Ask `client` in place of the original."""

    def __init__(self, client: Any) -> None:
        self.client = client
        self.failure: dict[str, Any] | None = None
        if isinstance(client, GatewayAgentClient):
            self._gateway, self.client = client._client, copy.copy(client)
            self.client._client = copy.copy(self._gateway)
            self.client._client.responses = SimpleNamespace(create=self._create)

    def _create(self, *args: Any, **keywords: Any) -> Any:
        answer = self._gateway.responses.create(*args, **keywords)
        if not isinstance(answer, dict):
            return self._events(answer)
        self._hear(answer)
        return answer

    def _events(self, source: Any) -> Iterator[Any]:
        with ExitStack() as stack:
            stack.callback(getattr(source, "close", lambda: None))
            for event in source:
                match event:
                    case {"type": "error"}:
                        self._hear({"error": event.get("error") or event})
                    case {"type": kind, "response": dict(body)} if kind in _LAST_EVENTS:
                        self._hear({"status": kind.removeprefix("response.")} | body)
                yield event

    def _hear(self, body: dict[str, Any]) -> None:
        items = body.get("output_items") or body.get("output") or []
        self.failure = self.failure or reply_of(body | {"output": items}).failure
