"""An event's stored content: one byte that names the form, then the salt and the JSON, or a digest.

A masked copy of the JSON may stand before all that. Readers are given the copy, and no hash covers it.

Form 0 has the JSON as it is, and form 1 has it compressed with Zstandard and `DICTIONARY`. Form 2 has only
the 32-byte digest of content that was erased or withheld. No body depends on another, so each can be read or
erased alone. A body is bytes, because text and JSONB cannot hold NUL.
"""

import hashlib
import os
from collections.abc import Callable
from typing import NamedTuple

import zstandard

SALT_BYTES = 16
_PLAIN, _ZSTD, _WITHHELD, _MASKED = b"\x00", b"\x01", b"\x02", b"\x03"
_END_OF_COPY = b"\x00"  # which JSON never holds
_HEADER_BYTES = 1 + SALT_BYTES
_WORTH_COMPRESSING = 100

Coder = Callable[[bytes], bytes]

# What small events have in common. It is part of the stored format: another dictionary needs another form.
DICTIONARY = (
    b'{"category":"unknown","action":"retry_read","location":"environment","outcome_unknown":false,'
    b'"operation_id":null,"max_attempts":3,"retry_after_s":null,"basis":"http_status","policy_version":"'
    b'","safe_message":"The call failed: ","wait_s":null,"fields":[]}'
    b'{"error":{"exception":"","code":"","http_status":500,"message":""},"attempt":1,"seen":"'
    b'{"agent":"","mode":"observed","labels":{"firstcause.format":"openai"},"tools":[{"name":"","effect":"read",'
    b'"needs_approval":false,"on_error":"fail-run","repeatable":false,"description":"","schema":{"type":"object",'
    b'"properties":{"":{"title":"","type":"string"}},"required":[""],"additionalProperties":false}}]}'
    b'{"provider":"anthropic","model":"","params":{"temperature":0,"max_tokens":'
    b'{"role":"system","content":"You are a helpful assistant. {"role":"user","content":"'
    b'[{"type":"thinking","thinking":"","signature":""},{"type":"text","text":""},'
    b'{"type":"tool_use","id":"toolu_01","name":"","input":{"}}],"stop_reason":"end_turn",'
    b'"cache_creation_input_tokens":0,"cache_read_input_tokens":0,'
    b'{"type":"function_call","call_id":"call_","status":"completed"},{"type":"output_text","annotations":[],'
    b'"usage":{"prompt_tokens":1,"completion_tokens":1,"total_tokens":1,"prompt_tokens_details":{"cached_tokens":0},'
    b'"completion_tokens_details":{"reasoning_tokens":0}},"finish_reason":"stop",'
    b'"raw":{"role":"assistant","content":null,"refusal":null,'
    b'"tool_calls":[{"id":"call_","type":"function","function":{"name":"","arguments":"{\\"'
    b'"raw":{"role":"tool","tool_call_id":"call_","content":"'
    b'{"result":"{\\"id\\": \\"\\", \\"name\\": \\"\\", \\"status\\": \\"'
    b'{"content":"","tool_calls":[{"id":"call_","name":"","arguments":{"'
    b'}}],"finish_reason":"tool_calls","usage":{"input_tokens":1,"output_tokens":1'
)


def _known() -> zstandard.ZstdCompressionDict:
    return zstandard.ZstdCompressionDict(DICTIONARY, zstandard.DICT_TYPE_RAWCONTENT)


def _pooled(make: Callable[[], Coder]) -> Coder:
    """A context serves one thread at a time. The last one used is next, while its tables are still cached."""
    idle: list[Coder] = []

    def code(source: bytes) -> bytes:
        try:
            coder = idle.pop()
        except IndexError:
            coder = make()
        result = coder(source)
        idle.append(coder)
        return result

    return code


_compress = _pooled(lambda: zstandard.ZstdCompressor(level=3, dict_data=_known()).compress)
_decompress = _pooled(lambda: zstandard.ZstdDecompressor(dict_data=_known()).decompress)


class Body(NamedTuple):
    stored: bytes
    digest: bytes


def new_salts(count: int) -> list[bytes]:
    """A salt keeps a digest from confirming a guess at content that is gone."""
    random = os.urandom(count * SALT_BYTES)
    return [random[start : start + SALT_BYTES] for start in range(0, len(random), SALT_BYTES)]


def new_body(text: bytes, salt: bytes | None = None) -> Body:
    salt = salt or os.urandom(SALT_BYTES)
    salted = salt + text
    packed = _compress(text) if len(text) >= _WORTH_COMPRESSING else text
    stored = _ZSTD + salt + packed if len(packed) < len(text) else _PLAIN + salted
    return Body(stored, hashlib.sha256(salted).digest())


def withheld(digest: bytes) -> Body:
    """What stands in for erased content, so that the chain still checks."""
    return Body(_WITHHELD + digest, digest)


def with_masked_copy(stored: bytes, text: bytes) -> bytes:
    return _MASKED + text + _END_OF_COPY + as_written(stored)


def has_masked_copy(stored: bytes) -> bool:
    return stored[:1] == _MASKED


def as_written(stored: bytes) -> bytes:
    """The body that the event's hash covers."""
    if stored[:1] != _MASKED:
        return stored
    written = stored.partition(_END_OF_COPY)[2]
    return b"" if written[:1] == _MASKED else written  # a copy behind a copy is damage


def salt_of(stored: bytes) -> bytes | None:
    stored = as_written(stored)
    return None if stored[:1] == _WITHHELD else stored[1:_HEADER_BYTES]


def text_of(stored: bytes) -> bytes | None:
    """The JSON or its masked copy, or None where it is withheld. Raises ValueError for a damaged body."""
    form, rest = stored[:1], stored[_HEADER_BYTES:]
    if form == _PLAIN:
        return rest
    if form == _WITHHELD:
        return None
    if form == _MASKED:
        return stored[1:].partition(_END_OF_COPY)[0]
    if form != _ZSTD:
        raise ValueError("the body is missing or of an unknown form")
    try:
        return _decompress(rest)
    except zstandard.ZstdError as error:
        raise ValueError("the body cannot be decompressed") from error


def digest_of(stored: bytes) -> bytes:
    stored = as_written(stored)
    text = text_of(stored)
    return stored[1:] if text is None else hashlib.sha256(stored[1:_HEADER_BYTES] + text).digest()
