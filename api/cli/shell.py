"""Commands that are printed for the user to type. An id from a run stays one argument in them."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

_PLAIN_ON_WINDOWS = re.compile(r"[\w.:/\\=+~-]+")


def command_line(words: Sequence[str], options: Sequence[str], ids: Sequence[str] = ()) -> str:
    # An id that looks like an option would otherwise act as one.
    rest = [*options, "--", *ids] if any(id.startswith("-") for id in ids) else [*ids, *options]
    return " ".join(map(quoted, [*_program(), *words, *rest]))


def _program() -> list[str]:
    """Where the name is not on PATH, as after `make demo`, the way in which this process was started."""
    started = Path(sys.argv[0])
    if not shutil.which("firstcause"):
        if started.stem == "firstcause":
            return [sys.argv[0]]
        if started.parts[-2:] == ("firstcause", "__main__.py"):
            return [sys.executable, "-m", "firstcause"]
    return ["firstcause"]


def quoted(word: str) -> str:
    if os.name != "nt":
        return shlex.quote(word)
    # PowerShell expands nothing between single quotes, and takes the curly ones for quotes too.
    return word if _PLAIN_ON_WINDOWS.fullmatch(word) else "'" + re.sub("(['‘’‚‛])", r"\1\1", word) + "'"
