import json

import pytest
from mcp.types import CallToolResult, TextContent

from firstcause.api.importers.failures import failure_in

FLAGGED = {"content": [{"type": "text", "text": "It's gone"}], "isError": True}


def mcp(text, is_error):
    return CallToolResult.model_validate(
        {"content": [TextContent(type="text", text=text)], "isError": is_error}
    )


@pytest.mark.parametrize(
    "result",
    [
        FLAGGED,
        json.dumps(FLAGGED),
        str(FLAGGED),
        json.dumps({"result": FLAGGED}),
        [{"type": "text", "text": json.dumps(FLAGGED)}],
        str(mcp("It's gone", True)),
        repr(mcp("It's gone", True)),
        str(mcp(json.dumps(FLAGGED, indent=2), False)),
    ],
)
def test_a_flag_is_found_inside_any_wrapper_with_the_errors_own_words(result):
    assert failure_in(result, False) == "It's gone"


@pytest.mark.parametrize("result", ["Error: no", "\nError: no", [{"type": "text", "text": "Error: no"}]])
def test_a_result_that_starts_with_error_is_one(result):
    assert failure_in(result, False) == "Error: no"


@pytest.mark.parametrize(
    "result",
    [
        "No Error here",
        None,
        {**FLAGGED, "isError": False},
        {"isError": "true"},
        'The manual says that a server sets "isError": true',
        str(mcp("Set isError=True or is_error=True to report a failure", False)),
        "meta=None isError " + "'\\" * 100_000,
        '{"isError": ' + "[" * 100_000,
    ],
    ids=range(8),
)
def test_a_result_that_only_mentions_an_error_is_none(result):
    assert failure_in(result, False) is None


def test_a_flagged_result_is_an_error_even_when_empty():
    assert failure_in("", True) == "The tool reported an error, with no message."
