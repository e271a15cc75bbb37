"""Histories in Gemini's and Bedrock's own forms."""

import copy
import random

import pytest
from google.genai import types

from firstcause.api.importers.files import Imported, import_files
from firstcause.projections.providers import FORMATS, provider_of_format
from tests.support.imports import imported, of_type, saved
from tests.support.provider_rules import check


def made(name, **args):
    return {"functionCall": {"name": name, "args": args}, "thoughtSignature": "c2ln"}


def answered(name, **response):
    return {"functionResponse": {"name": name, "response": response}}


CONTENTS = {
    "systemInstruction": {"parts": [{"text": "Be brief."}]},
    "contents": [
        {"role": "user", "parts": [{"text": "Refund A-1."}]},
        {"role": "model", "parts": [made("lookup", order="A-1"), made("refund", order="A-1")]},
        {
            "role": "user",
            "parts": [answered("lookup", result="shipped"), answered("refund", error="declined")],
        },
        {"role": "model", "parts": [{"text": "That failed."}]},
    ],
}
CHART = {"image": {"format": "png", "source": {"bytes": "UE5H"}}}
CONVERSE = {
    "system": [{"text": "Be brief."}, {"cachePoint": {"type": "default"}}],
    "messages": [
        {"role": "user", "content": [{"text": "Refund A-1."}, CHART]},
        {
            "role": "assistant",
            "content": [
                {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": "c2ln"}}},
                {"toolUse": {"toolUseId": "a", "name": "lookup", "input": {"order": "A-1"}}},
                {"toolUse": {"toolUseId": "b", "name": "refund", "input": {"order": "A-1"}}},
            ],
        },
        {
            "role": "user",
            "content": [
                {"toolResult": {"toolUseId": "b", "content": [{"text": "declined"}], "status": "error"}},
                {"toolResult": {"toolUseId": "a", "content": [{"json": "shipped"}]}},
            ],
        },
        {"role": "assistant", "content": [{"text": "That failed."}]},
    ],
}
each_history = pytest.mark.parametrize(("format", "history"), [("gemini", CONTENTS), ("bedrock", CONVERSE)])


def outcomes(store, run_id):
    [success], [failure] = of_type(store, run_id, "tool.succeeded"), of_type(store, run_id, "tool.failed")
    return (success.tool, success.data["result"]), (failure.tool, failure.data["error"]["message"])


@each_history
def test_a_history_comes_back_as_it_was_and_goes_to_any_provider(sqlite_store, tmp_path, format, history):
    [run_id] = imported(sqlite_store, saved(tmp_path, history))
    assert outcomes(sqlite_store, run_id) == (("lookup", "shipped"), ("refund", "declined"))
    assert provider_of_format(format).with_base64(sqlite_store.transcript(run_id, format=format)) == history
    for other in set(FORMATS) - {format}:
        transcript = sqlite_store.transcript(run_id, format=other)
        assert check(transcript, other) == ["shipped", "declined"]
        assert "That failed." in str(transcript) and "left out" not in str(transcript)


def test_geminis_results_find_their_calls_by_name_in_the_sdks_spelling_too(sqlite_store, tmp_path):
    contents = [types.Content.model_validate(each).model_dump(mode="json") for each in CONTENTS["contents"]]
    contents[2]["parts"].reverse()
    [run_id] = imported(sqlite_store, saved(tmp_path, contents))
    assert outcomes(sqlite_store, run_id) == (("lookup", "shipped"), ("refund", "declined"))
    assert sqlite_store.transcript(run_id)["messages"][0]["content"] == [
        {"type": "text", "text": "Refund A-1."}
    ]


def places_in(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *places_in(value[key])]]


@each_history
def test_a_damaged_history_is_refused_or_has_a_transcript(sqlite_store, tmp_path, format, history):
    pick = random.Random(0).choice
    records = [copy.deepcopy(history) for _ in range(150)]
    for record in records:
        holder, key = pick(places_in(record))
        holder[key] = pick([None, "", "x", 7, True, [], [None], {}, {"a": []}])
    results = list(import_files(sqlite_store, [saved(tmp_path, *records)]))
    read = {result.run_id for result in results if isinstance(result, Imported)}
    assert 0 < len(read) < len(results)
    for run_id in read:
        assert all(sqlite_store.transcript(run_id, format=each) for each in FORMATS)
