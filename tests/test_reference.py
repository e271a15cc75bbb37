import inspect

import pytest

from docs import generate, markers
from firstcause import Tool
from firstcause.recorder.opening import StartOptions

TEXTS = {page.name: page.read_text(encoding="utf-8") for page in generate.PAGES}


@pytest.mark.parametrize("page", generate.PAGES, ids=lambda page: page.name)
def test_a_page_says_what_the_code_says(page):
    assert TEXTS[page.name] == generate.current(page), "the page is stale: run `make docs`"


def test_each_generated_part_stands_on_one_page():
    assert sorted(name for text in TEXTS.values() for name in markers.names_in(text)) == sorted(
        generate.PARTS
    )


def test_each_option_of_a_tool_and_of_a_run_is_explained():
    by_hand = markers.filled(TEXTS["python.md"], lambda _: "")
    options = [*inspect.signature(Tool).parameters, *StartOptions.__annotations__]
    assert [name for name in options if f"`{name}`" not in by_hand] == []


def test_a_stale_part_is_replaced_and_the_rest_of_its_page_is_kept():
    page = "Before.\n<!--generated:tool-->\nold\n<!--/generated-->\nAfter."
    assert markers.filled(page, str.upper) == page.replace("old", "\nTOOL\n")
