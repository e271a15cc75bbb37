"""Reads a request's body, and stops at the limit whether it comes plain, chunked or compressed."""

import zlib
from collections.abc import Iterator
from typing import IO, Any

from fastapi import Request
from starlette.exceptions import HTTPException

from firstcause.eventstore import codec
from firstcause.eventstore.errors import Refused

_WINDOWS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_PIECE = 4096


async def read_body(request: Request, at_least: int = 0) -> bytes:
    """`at_least` raises the server's limit for a route that needs more."""
    limit, encoding = _limit(request, at_least), _encoding(request)
    if encoding != "identity" and encoding not in _WINDOWS:
        raise HTTPException(415, "the Content-Encoding may be gzip, deflate or identity")
    if int(request.headers.get("content-length", 0)) > limit:
        raise _too_large(limit)
    chunks, size = [], 0
    async for chunk in request.stream():
        if (size := size + len(chunk)) > limit:
            raise _too_large(limit)
        chunks.append(chunk)
    body = b"".join(chunks)
    return body if encoding == "identity" else _inflated(body, encoding, limit)


async def read_lines(request: Request, spool: IO[bytes], at_least: int = 0) -> Iterator[bytes]:
    """For a body that holds a whole run, where the limit is on each line.

    All of it is received first, so that a slow sender holds no lock and one that dies has stored nothing.
    """
    if _encoding(request) == "identity":
        async for chunk in request.stream():
            spool.write(chunk)
    else:  # keeps its limit, or a small request could fill the disk
        spool.write(await read_body(request, at_least))
    spool.seek(0)
    return _lines(spool, _limit(request, at_least))


def _lines(spool: IO[bytes], limit: int) -> Iterator[bytes]:
    for number, line in enumerate(iter(lambda: spool.readline(limit + 1), b""), 1):
        if len(line) > limit:
            detail = (
                f"line {number} of the request: this server takes an event of at most {limit / 2**20:g} MiB"
            )
            raise Refused("too_large", detail, {"max_body_bytes": limit})
        yield line


def _limit(request: Request, at_least: int) -> int:
    return int(max(request.app.state.max_body_bytes, at_least))


def _encoding(request: Request) -> str:
    return request.headers.get("content-encoding", "identity").lower()


def parse_json(body: bytes) -> Any:
    """Whatever the Content-Type says, since curl's default is a form's. No body is an empty object."""
    try:
        return codec.parse(body or b"{}")
    except ValueError as error:
        raise Refused("invalid_request", f"the body is not JSON: {error}") from None


def _inflated(body: bytes, encoding: str, limit: int) -> bytes:
    plain = bytearray()
    inflater = zlib.decompressobj(_WINDOWS[encoding])
    try:
        for start in range(0, len(body), _PIECE):
            rest = body[start : start + _PIECE]
            while rest:
                if inflater.eof:  # gzip allows several members
                    inflater = zlib.decompressobj(_WINDOWS[encoding])
                plain += inflater.decompress(rest, limit + 1 - len(plain))
                if len(plain) > limit:
                    raise _too_large(limit)
                rest = inflater.unused_data
    except zlib.error:
        raise Refused("invalid_request", f"the body is not valid {encoding}") from None
    if not inflater.eof:
        raise Refused("invalid_request", f"the {encoding} body is cut short")
    return bytes(plain)


def _too_large(limit: int) -> Refused:
    detail = f"a request's body may hold at most {limit / 2**20:g} MiB, after decompression"
    return Refused("too_large", detail, {"max_body_bytes": limit})
