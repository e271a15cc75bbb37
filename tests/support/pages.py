"""Read a Markdown page, and run its examples as a reader would: `python pages.py PAGE`.

A block whose first line is a comment with a file's name is saved under that name, and not run.
"""

import importlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt
from markdown_it.token import Token


class Block(NamedTuple):
    language: str
    line: int
    code: str

    @property
    def file_name(self) -> str | None:
        named = re.match(r"# (\w+\.(?:py|toml))\n", self.code)
        return named and named[1]


def parse(page: Path) -> list[Token]:
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page: Path) -> list[Block]:
    return [Block(t.info.strip(), t.map[0] + 1, t.content) for t in parse(page) if t.type == "fence"]


def examples(page: Path) -> list[Block]:
    return [block for block in blocks(page) if block.language in ("python", "sh") or block.file_name]


def run_in_shell(shell: subprocess.Popen[str], code: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        script, environment = Path(folder, "example.sh"), Path(folder, "environment")
        script.write_text(code, encoding="utf-8")
        source, report = shlex.quote(str(script)), shlex.quote(str(environment))
        print(
            f". {source} </dev/null; env -0 >{report}~; mv {report}~ {report}", file=shell.stdin, flush=True
        )
        while not environment.exists():
            if shell.poll() is not None:
                sys.exit(f"The shell ended with status {shell.returncode}")
            time.sleep(0.01)
        # Python started from that shell would have its exports and its directory.
        os.environ.update(entry.split("=", 1) for entry in environment.read_text().split("\0") if entry)
        os.chdir(os.environ["PWD"])


def run(page: Path) -> None:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    sys.path[0] = ""
    shell = subprocess.Popen(["bash", "-e"], stdin=subprocess.PIPE, text=True)
    for block in examples(page):
        print(f"--- {page.name}:{block.line}", flush=True)
        code = "\n" * block.line + block.code  # so that errors give the page's line numbers
        if block.file_name:
            Path(block.file_name).write_text(block.code, encoding="utf-8")
            importlib.invalidate_caches()
        elif block.language == "python":
            exec(compile(code, page, "exec"), vars(main))
        else:
            run_in_shell(shell, code)


if __name__ == "__main__":
    run(Path(sys.argv[1]))
