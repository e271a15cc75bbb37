"""Gathers a stream into one reply, whichever provider its chunks are from."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from firstcause.projections.providers import CHUNK_TYPES, provider_of_chunk
from firstcause.projections.providers.provider import Provider, Stream
from firstcause.recorder.replies import ProviderError, Reply, as_dict, reply_of


class Gathered:
    """Takes a provider's chunks, or plain text and a `Reply`."""

    def __init__(self) -> None:
        self.request_id: str | None = None
        self._said: list[str] = []
        self._is_plain_text = False
        self._whole: Reply | None = None
        # A gateway may report an error in another format than the one that it was streaming.
        self._streams: dict[Provider, Stream] = {}
        self._provider: Provider | None = None

    def opened(self, stream: Any) -> None:
        with suppress(AttributeError):
            # OpenAI's helpers keep the HTTP response under a private name.
            headers = (getattr(stream, "response", None) or stream._response).headers
            self.request_id = headers.get("x-request-id") or headers.get("request-id")

    def add(self, chunk: Any) -> str:
        """Returns the text that the chunk adds to the answer."""
        kind = getattr(chunk, "type", None)
        if kind == "chunk":  # an SDK's helper wraps each with a growing snapshot
            chunk = chunk.chunk
        elif not (kind is None or kind == "error" or kind.startswith(CHUNK_TYPES)):
            return ""  # the helpers add events of their own, which repeat all that came before
        text = self._add(as_dict(chunk))
        self._said.append(text)
        return text

    def _add(self, chunk: Any) -> str:
        match chunk:
            case {"type": "error"} | {"error": {}}:
                raise ProviderError(chunk.get("error") or chunk)
            case {} if stream := self._stream_of(chunk):
                return stream.add(chunk)
            case str():
                self._is_plain_text = True
                return chunk
            case Reply():
                self._whole = chunk
        return ""

    def _stream_of(self, chunk: Mapping[str, Any]) -> Stream | None:
        if self._provider is None or not self._provider.is_chunk(chunk):
            if (provider := provider_of_chunk(chunk)) is None:
                return None
            self._provider = provider
            begun = self._streams.pop(provider, None)  # so that the newest comes last
            self._streams[provider] = begun or provider.stream()
        return self._streams[self._provider]

    @property
    def is_complete(self) -> bool:
        """A stream that merely stops has not said all that it had to say."""
        if self._whole is not None or any(stream.is_complete for stream in self._streams.values()):
            return True
        return self._is_plain_text and not self._streams

    @property
    def text(self) -> str:
        return "".join(self._said)

    def reply(self) -> Reply:
        newest_first = (stream.response() for stream in reversed(self._streams.values()))
        reply = reply_of(self._whole or next(filter(None, newest_first), Reply()))
        reply.content = reply.content or self.text or None
        reply.request_id = self.request_id or reply.request_id
        return reply
