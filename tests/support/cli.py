"""Runs the command line in this process, on streams that a test chooses."""

import io
import json
import sys
from dataclasses import dataclass
from unittest import mock

from firstcause.__main__ import main


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def values(self):
        """What --json printed."""
        return [json.loads(line) for line in self.out.split("\n")[:-1]]


def run(*arguments, stdin=b"", encoding="utf-8", columns=None):
    """With `columns`, the output goes to a terminal of that width."""

    class Screen(io.BytesIO):
        def isatty(self):
            return columns is not None

    out, err = (io.TextIOWrapper(Screen(), encoding, write_through=True) for _ in range(2))
    given = io.TextIOWrapper(io.BytesIO(stdin if isinstance(stdin, bytes) else stdin.encode()))
    with (
        mock.patch.multiple(sys, stdin=given, stdout=out, stderr=err),
        mock.patch.dict("os.environ", {"COLUMNS": str(columns or 100), "FIRSTCAUSE_DEBUG": "1"}),
    ):
        status = main([str(argument) for argument in arguments])
    return Ran(status, *(stream.buffer.getvalue().decode(encoding) for stream in (out, err)))
