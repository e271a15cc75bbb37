"""Chooses how to write to a stream."""

from typing import TextIO

from firstcause.api.cli.output import Output


def output_to(stream: TextIO) -> Output:
    if not stream.isatty():
        return Output(stream)
    # Here, so that a command in a script does not wait for Rich to load.
    from firstcause.api.cli.terminal import Terminal

    return Terminal(stream)
