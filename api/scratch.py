"""Temporary files for what need not fit in memory."""

from tempfile import SpooledTemporaryFile
from typing import IO, Any

from firstcause.eventstore.errors import Unavailable

_IN_MEMORY_BYTES = 2**20


class _Scratch(SpooledTemporaryFile[bytes]):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            raise Unavailable(f"a temporary file cannot be written: {error.strerror}") from None


def scratch_file() -> IO[bytes]:
    """In memory while it is small. On disk it has no name, so nothing of it outlasts the process."""
    return _Scratch(_IN_MEMORY_BYTES)
