"""What a terminal gets and a pipe does not: colour, wrapped lines and a progress bar, all drawn by Rich."""

import os
import shutil
from collections.abc import Sequence
from typing import TYPE_CHECKING, TextIO

from rich.console import Console
from rich.text import Text

from firstcause.api.cli.output import UNENCODABLE, Output, Part, Span, Style

if TYPE_CHECKING:
    from rich.progress import Progress

_STYLES: dict[Style, str] = {
    "plain": "",
    "bold": "bold",
    "dim": "dim",
    "good": "green",
    "warn": "yellow",
    "bad": "bold red",
    "name": "cyan",
}
_NARROWEST = 24


class Terminal(Output):
    """Rich is given only `Text`, never a string, which it would read as markup."""

    is_terminal = True

    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream)
        width, height = shutil.get_terminal_size()
        self._console = Console(
            file=stream,
            force_terminal=True,
            width=width,
            height=height,
            # Rich's own handling of NO_COLOR would keep the codes for bold and dim.
            color_system=None if os.environ.get("NO_COLOR") else "auto",
        )
        self.redraws = self._console.is_interactive
        self._bar: Progress | None = None

    def line(self, *parts: Part) -> None:
        self._print(self._text(*parts))

    def wrapped(self, lead: Sequence[Part], text: Part, hang: str | None = None) -> None:
        start, words, width = self._text(*lead), self._text(text), self._console.width
        room = width - start.cell_len
        if words.cell_len <= room:
            self._print(start + words)
            return
        margin = self._text(Span(" " * start.cell_len if hang is None else hang, "dim"))
        if width - margin.cell_len < _NARROWEST:
            margin = Text("    ")
        first = self._wrap(words, max(room, 1))[0]
        if first.cell_len > room and start.cell_len > margin.cell_len:
            first = Text()
        self._print(start + first)
        if rest := words.plain[len(first) :].lstrip(" "):
            for line in self._wrap(words[-len(rest) :], max(width - margin.cell_len, 1)):
                self._print(margin + line)

    def show_progress(self, text: str, share: float | None) -> None:
        if not self.redraws:
            super().show_progress(text, share)
            return
        from rich.progress import BarColumn, Progress, TextColumn

        if self._bar is None:
            self._bar = Progress(
                TextColumn("{task.description}", markup=False),
                BarColumn(),
                console=self._console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._bar.add_task(text, total=None if share is None else 1)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], description=text, completed=share, refresh=True)

    def clear_progress(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _text(self, *parts: Part) -> Text:
        text, encoding = Text(), self._console.encoding
        for words, style in map(self._shown, parts):
            # As the stream will write it, since an escape is wider than its character.
            text.append(words.encode(encoding, UNENCODABLE).decode(encoding), _STYLES[style])
        return text

    def _wrap(self, text: Text, width: int) -> list[Text]:
        # A word that is too long stays whole, so that an id can be copied.
        text.overflow = "ignore"
        lines = list(text.wrap(self._console, width))
        for line in lines:
            line.rstrip()
        return lines

    def _print(self, text: Text) -> None:
        text.rstrip()
        self._console.print(text, soft_wrap=True)
