import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from tests.support import pages
from tests.support.programs import require_program
from tests.support.providers import Turn, provider
from tests.support.releases import RELEASES, unpack

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
UNRUN_SPELLINGS = {"bash", "console", "py", "pycon", "python3", "shell", "zsh"}


def name_of(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


def refund_model(request):
    """The model behind OpenAI's client in the examples. It makes the refund that a user's message names."""
    history = request.get("messages") or request["input"]
    if history[-1].get("role") != "user":
        return Turn("Order A-1 is refunded.")
    if asked := re.search(r"Refund order (\S+): (\d+) cents", str(history[-1]["content"])):
        cents = int(asked[2]) // (2 if "half" in str(history[0]["content"]) else 1)
        return Turn(tool="refund", arguments=json.dumps({"order_id": asked[1], "cents": cents}))
    return Turn("You are welcome.")


def run_examples(page, tmp_path, root=ROOT):
    """The exit status and output of a page's examples. Whatever they leave running is ended.

    They begin in a folder with `examples`, and with the files that the README has its reader save.
    """
    scratch, log = tmp_path / "scratch", tmp_path / "output"
    shutil.copytree(root / "examples", scratch / "examples")
    for block in pages.blocks(root / "README.md"):
        if block.file_name:
            (scratch / block.file_name).write_text(block.code, encoding="utf-8")
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    with log.open("wb") as output, provider(refund_model) as model:
        reader = subprocess.Popen(
            [sys.executable, "-u", pages.__file__, page],
            cwd=scratch,
            env=os.environ | {"PATH": path, "OPENAI_BASE_URL": model.url, "OPENAI_API_KEY": "none"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            with suppress(subprocess.TimeoutExpired):
                reader.wait(timeout=180)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(reader.pid, signal.SIGKILL)
    return reader.wait(), log.read_text(errors="replace")


def anchors(page):
    tokens = pages.parse(page)
    titles = [tokens[n + 1].content for n, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    inline = [child for token in pages.parse(page) for child in token.children or []]
    for link in filter(None, (token.attrGet("href") or token.attrGet("src") for token in inline)):
        url = urlsplit(unquote(link))
        if url.scheme or url.netloc:
            continue
        target = page.parent / url.path if url.path else page
        if not target.exists() or (
            url.fragment and target.suffix == ".md" and url.fragment not in anchors(target)
        ):
            yield link


def code_of(page):
    return "".join(block.code for block in pages.examples(page)) if page.exists() else ""


def released_pages():
    """The pages of earlier releases, but for those whose examples today's page repeats word for word."""
    for release in RELEASES:
        with tempfile.TemporaryDirectory() as folder:
            manual = unpack(release / "manual.tar.xz", Path(folder))
            for name in sorted(page.relative_to(manual) for page in manual.rglob("*.md")):
                code = code_of(manual / name)
                if code and (code != code_of(ROOT / name) or "examples" in code):
                    yield pytest.param(release, name, id=f"{release.name}-{name.name}")


def assert_examples_run(page, tmp_path, root):
    code = code_of(page)
    if "curl " in code:
        require_program("curl")
    with open(__file__) as ports:
        if "serve" in code:  # pages name fixed ports, so their servers take turns
            fcntl.flock(ports, fcntl.LOCK_EX)
        status, output = run_examples(page, tmp_path, root)
    assert status == 0, output


@pytest.mark.parametrize("page", [page for page in PAGES if pages.examples(page)], ids=name_of)
def test_the_examples_of_a_page_run(page, tmp_path):
    assert_examples_run(page, tmp_path, ROOT)


@pytest.mark.parametrize(("release", "name"), list(released_pages()))
def test_the_examples_of_a_released_page_still_run(release, name, tmp_path):
    manual = unpack(release / "manual.tar.xz", tmp_path / "manual")
    assert_examples_run(manual / name, tmp_path, manual)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_example_escapes_the_tests_by_the_name_of_its_language(page):
    assert [block for block in pages.blocks(page) if block.language in UNRUN_SPELLINGS] == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_relative_links_lead_somewhere(page):
    assert list(broken_links(page)) == []


def test_examples_run_in_order_and_carry_their_state_along(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nimport os\nfirst = 'a'\nprint('b', file=open('note', 'w'))\n```\n"
        "```sh\nsecond=$(cat note)\nsleep 600 &\n```\n"
        "```sh no-run\nfalse\n```\n"
        "```sh\nkill -0 $!\nexport THIRD=${second}c\n```\n"
        "```python\nprint(first + os.environ['THIRD'])\n```\n"
    )
    status, output = run_examples(page, tmp_path)
    assert (status, output.splitlines()[-1]) == (0, "abc")


def test_a_block_that_names_its_file_is_saved_and_not_run(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\n# saved.py\nprint('ran', __name__)\n```\n```python\nimport saved\n```\n")
    status, output = run_examples(page, tmp_path)
    assert (status, re.findall("^ran .*", output, re.MULTILINE)) == (0, ["ran saved"])


@pytest.mark.parametrize("example", ["```sh\nfalse\ntrue\n```", "```python\n1 / 0\n```"])
def test_a_failing_example_fails_its_page(example, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(example)
    status, output = run_examples(page, tmp_path)
    assert status == 1
    assert "page.md:1" in output


def test_a_link_to_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `why` tree\n[a](page.md#the-why-tree) [b](#gone) ![c](gone.png) `[d](code)`")
    assert list(broken_links(page)) == ["#gone", "gone.png"]
