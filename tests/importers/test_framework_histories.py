"""The messages of LangChain, Vercel's AI SDK, ADK and Strands."""

import csv
import json
import random
from datetime import UTC, datetime

import pytest
from google.genai import types
from langchain_core.load import dumpd
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    messages_to_dict,
)

from firstcause.api.importers.files import Broken, Imported, import_files
from firstcause.projections.providers import FORMATS
from tests.importers.test_histories import damaged
from tests.support.imports import chat, first_cause, imported, of_type, saved, story
from tests.support.provider_rules import check

ORDER = {"order": "A1"}
WHEN = datetime(2026, 3, 1, 12, tzinfo=UTC)
KEY = "sk-" + "a1B2" * 10
ASK = {"role": "user", "content": "Refund it"}
DONE = {"role": "assistant", "content": "Sorry"}

LANGCHAIN = [
    HumanMessage("Refund it"),
    AIMessage(
        [{"type": "reasoning", "reasoning": "musing"}],
        tool_calls=[{"id": "a", "name": "look", "args": ORDER}, {"id": "b", "name": "refund", "args": ORDER}],
    ),
    ToolMessage("card declined", tool_call_id="b", status="error"),
    ToolMessage("found", tool_call_id="a"),
    AIMessage(
        "Sorry",
        response_metadata={"model_name": "m1", "created_at": WHEN.isoformat()},
        usage_metadata={"input_tokens": 100, "output_tokens": 10, "total_tokens": 110},
    ),
]


def model_messages(arguments, found, declined):
    calls = [{"toolCallId": "a", "toolName": "look"}, {"toolCallId": "b", "toolName": "refund"}]
    results = [{**calls[0], **found}, {**calls[1], **declined}]
    return [
        ASK,
        {"role": "assistant", "content": [{"type": "tool-call", **call, arguments: ORDER} for call in calls]},
        {"role": "tool", "content": [{"type": "tool-result", **result} for result in results]},
        DONE,
    ]


def ui(*parts, **fields):
    ask = {"id": "1", "role": "user", "parts": [{"type": "text", "text": "Refund it"}]}
    return [ask, {"id": "2", "role": "assistant", "parts": list(parts), **fields}]


def tool_part(name, id, state, **fields):
    return {"type": f"tool-{name}", "toolCallId": id, "state": state, "input": ORDER, **fields}


def event(author, *parts, **fields):
    content = types.Content(role="user" if author == "user" else "model", parts=list(parts))
    spelt = content.model_dump(mode="json", by_alias=fields.pop("by_alias", False))
    return {"author": author, "invocation_id": "i", "timestamp": WHEN.timestamp(), "content": spelt, **fields}


def call(name, id=None, args=ORDER):
    return types.Part(function_call=types.FunctionCall(id=id, name=name, args=args))


def answer(name, id=None, **response):
    return types.Part(function_response=types.FunctionResponse(id=id, name=name, response=response))


def adk_events(**spelling):
    usage = {"promptTokenCount": 100, "candidatesTokenCount": 4, "thoughtsTokenCount": 6}
    return [
        event("user", types.Part(text="Refund it"), id="first", **spelling),
        event("shop", types.Part(text="musing", thought=True), call("look"), call("refund"), **spelling),
        event("shop", answer("refund", error="card declined"), answer("look", result="found"), **spelling),
        event("billing", types.Part(text="Sor"), partial=True, **spelling),
        event("billing", types.Part(text="Sorry"), modelVersion="m1", usageMetadata=usage, **spelling),
    ]


INVOCATIONS = [
    {"state": "result", "step": 0, "toolCallId": id, "toolName": name, "args": ORDER, "result": result}
    for id, name, result in (("a", "look", "found"), ("b", "refund", "Error: card declined"))
]
STEP = {"type": "step-start"}
SORRY = {"type": "text", "text": "Sorry"}
LOOK = tool_part("look", "a", "output-available", output="found")
DECLINE = tool_part("refund", "b", "output-error", errorText="card declined")
MODEL_5 = model_messages(
    "input",
    {"output": {"type": "json", "value": "found"}},
    {"output": {"type": "error-text", "value": "card declined"}},
)
USAGE_6 = {"inputTokens": 100, "outputTokens": 10, "inputTokenDetails": {"cacheReadTokens": 40}}
CONVERSE = [
    {"role": "user", "content": [{"text": "Refund it"}]},
    {
        "role": "assistant",
        "content": [
            {"toolUse": {"toolUseId": name, "name": name, "input": ORDER}} for name in ("look", "refund")
        ],
    },
    {
        "role": "user",
        "content": [
            {"toolResult": {"toolUseId": "look", "status": "success", "content": [{"text": "found"}]}},
            {
                "toolResult": {
                    "toolUseId": "refund",
                    "status": "error",
                    "content": [{"text": "card declined"}],
                }
            },
        ],
    },
    {
        "role": "assistant",
        "content": [{"text": "Sorry"}],
        "metadata": {"usage": {"inputTokens": 100, "outputTokens": 10, "totalTokens": 110}},
    },
]
STRANDS = [
    {"message": each, "message_id": n, "created_at": WHEN.isoformat()} for n, each in enumerate(CONVERSE)
]

# The same run in each form. These also have its time, model and usage.
DETAILED = {
    "langchain model_dump": [message.model_dump() for message in LANGCHAIN],
    "langchain messages_to_dict": messages_to_dict(LANGCHAIN),
    "langchain dumpd": dumpd(LANGCHAIN),
    "langgraph state": {"input": {"messages": [ASK]}, "output": {"messages": dumpd(LANGCHAIN)}},
    "adk": {"id": "s1", "app_name": "shop", "events": adk_events()},
    "adk api": {"id": "s1", "appName": "shop", "events": adk_events(by_alias=True)},
    "strands session": {"model": "m1", "messages": STRANDS[::-1]},
    "vercel ui": ui(
        *(STEP, {"type": "reasoning", "text": "musing"}, LOOK, DECLINE, STEP, SORRY),
        metadata={"createdAt": WHEN.timestamp() * 1000, "model": "m1", "totalUsage": USAGE_6},
    ),
    **{
        f"vercel {version} result": {
            "prompt": "Refund it",
            "steps": [
                {"response": {"messages": MODEL_5[1:3], "timestamp": WHEN.isoformat()}},
                {"response": {"messages": MODEL_5[since:], "modelId": "m1"}, "usage": usage},
            ],
        }
        for version, since, usage in ((4, 1, {"promptTokens": 100, "completionTokens": 10}), (7, 3, USAGE_6))
    },
}
RECORDS = DETAILED | {
    "vercel 4 model": model_messages(
        "args", {"result": "found"}, {"result": "card declined", "isError": True}
    ),
    "vercel 5 model": MODEL_5,
    "vercel 4 ui": ui(
        *({"type": "tool-invocation", "toolInvocation": each} for each in INVOCATIONS),
        SORRY,
        content="Sorry",
        toolInvocations=INVOCATIONS,
    ),
    "vercel 4 ui before parts": [ASK, {**DONE, "toolInvocations": INVOCATIONS}],
    "converse": CONVERSE,
    "openai agents for javascript": [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Refund it"}]},
        *(
            {"type": "function_call", "id": f"fc_{id}", "callId": id, "name": name, "arguments": ORDER}
            for id, name in (("a", "look"), ("b", "refund"))
        ),
        *(
            {
                "type": "function_call_result",
                "callId": id,
                "status": status,
                "output": {"type": "text", "text": text},
            }
            for id, status, text in (("a", "completed", "found"), ("b", "incomplete", "card declined"))
        ),
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Sorry"}]},
    ],
    "plain calls": [
        ASK,
        {
            "role": "assistant",
            "tool_calls": [{"id": n, "name": n, "arguments": ORDER} for n in ("look", "refund")],
        },
        {"role": "tool", "id": "refund", "content": "card declined", "error": True},
        {"role": "tool", "id": "look", "content": "found", "error": False},
        DONE,
    ],
}


@pytest.fixture
def load(sqlite_store, tmp_path):
    return lambda record: imported(sqlite_store, saved(tmp_path, record))


@pytest.mark.parametrize("form", RECORDS)
def test_every_form_gives_the_same_run(sqlite_store, load, form):
    [run_id] = load(RECORDS[form])
    told = [
        (role, said and said[0]["text"] if role == "user" and isinstance(said, list) else said)
        for role, said in chat(sqlite_store, run_id)
    ]
    assert told[:3] == [("user", "Refund it"), ("assistant", ["look", "refund"]), ("tool", "found")]
    assert told[3][1].endswith("card declined") and told[4:] == [("assistant", "Sorry")]
    first, last = of_type(sqlite_store, run_id, "model.responded")
    assert [each["arguments"] for each in first.data["tool_calls"]] == [ORDER] * 2
    assert [each.tool for each in of_type(sqlite_store, run_id, "tool.failed")] == ["refund"]
    assert sqlite_store.state(run_id).status == "completed"
    for format in FORMATS:
        assert len(check(sqlite_store.transcript(run_id, format), format)) == 2
    if form in DETAILED:
        assert (last.model, last.facts["usage"], first.facts.get("usage")) == ("m1", [100, 10], None)
        assert {each.at for each in story(sqlite_store, run_id)} == {WHEN}


@pytest.mark.parametrize("form", RECORDS)
def test_a_damaged_history_is_either_refused_or_gives_every_transcript(sqlite_store, tmp_path, form):
    pick = random.Random(2).choice
    path = saved(tmp_path, *({"n": n, "log": damaged(RECORDS[form], pick)} for n in range(25)))
    runs = [run for run in import_files(sqlite_store, [path]) if isinstance(run, Imported)]
    assert runs and all(sqlite_store.transcript(run.run_id, format) for run in runs for format in FORMATS)


@pytest.mark.parametrize("count", [100.0, "100"])
def test_a_count_that_was_saved_as_another_type_still_counts(sqlite_store, load, count):
    [run_id] = load(ui(SORRY, metadata={"usage": {**USAGE_6, "inputTokens": count}}))
    assert of_type(sqlite_store, run_id, "model.responded")[0].facts["usage"] == [100, 10]


@pytest.mark.parametrize("name", ["call", "result", "error"])
def test_a_tool_may_be_named_like_one_of_vercels_parts(sqlite_store, load, name):
    [run_id] = load(ui(tool_part(name, "a", "output-error", errorText="No")))
    assert [each.tool for each in of_type(sqlite_store, run_id, "tool.failed")] == [name]


def test_a_request_that_an_adk_session_logged_is_no_further_run(load):
    events = adk_events()
    contents = [each["content"] for each in events[:3]]
    assert len(load({"events": events, "event_logs": [{"model_request": {"contents": contents}}]})) == 1


def test_langchains_attachments_and_system_prompt_reach_a_transcript(sqlite_store, load):
    image = {"type": "image", "base64": "AAAA", "mime_type": "image/png"}
    [run_id] = load(dumpd([SystemMessage("Be brief"), HumanMessage([image])]))
    assert chat(sqlite_store, run_id) == [
        ("system", "Be brief"),
        ("user", [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]),
    ]


def test_a_call_that_langchain_could_not_parse_failed_without_running(sqlite_store, load):
    reply = AIMessage(
        "", invalid_tool_calls=[{"id": "a", "name": "refund", "args": "{", "error": "bad JSON"}]
    )
    [run_id] = load(dumpd([LANGCHAIN[0], reply]))
    assert first_cause(sqlite_store, run_id).type == "tool.failed"
    assert of_type(sqlite_store, run_id, "tool.started") == []


@pytest.mark.parametrize(
    "record",
    [
        dumpd([*LANGCHAIN[:2], ToolMessage("No", tool_call_id="b", artifact={"messages": LANGCHAIN})]),
        ui(tool_part("refund", "b", "output-available", output=ui(LOOK, DECLINE, SORRY)[1])),
    ],
)
def test_a_sub_agent_is_a_child_run_of_its_call(sqlite_store, load, record):
    parent, child = load(json.loads(json.dumps(record).replace("card declined", f"declined {KEY}")))
    link = sqlite_store.run(child).parent
    assert (link.run_id, link.step, link.tool_call_id) == (parent, 0, "b")
    assert [each.tool for each in of_type(sqlite_store, child, "tool.failed")] == ["refund"]
    assert not any(KEY in each.model_dump_json() for each in sqlite_store.events(exact=True))


CONFIRM = "adk_request_confirmation"
UNCONFIRMED = [
    event("user", types.Part(text="Refund it"), id="first"),
    event("shop", call("refund", "b")),
    event("shop", call(CONFIRM, "c", {"originalFunctionCall": {"id": "b", "name": "refund", "args": ORDER}})),
    event(
        "shop", answer("refund", "b", error="This tool call requires confirmation, please approve or reject.")
    ),
]


@pytest.mark.parametrize(
    ("waiting", "denied"),
    [
        (
            ui(tool_part("refund", "b", "approval-requested", approval={"id": "c"})),
            ui(tool_part("refund", "b", "output-denied", approval={"id": "c", "approved": False})),
        ),
        (
            UNCONFIRMED,
            [
                *UNCONFIRMED,
                event("user", answer(CONFIRM, "c", confirmed=False)),
                event("shop", answer("refund", "b", error="This tool call is rejected.")),
            ],
        ),
    ],
)
def test_a_call_waits_for_its_approval_and_does_not_run_when_denied(sqlite_store, load, waiting, denied):
    [run_id] = load(waiting)
    assert sqlite_store.state(run_id).status == "waiting" and sqlite_store.causes(run_id).errors == []
    [run_id] = load(denied)
    types = [each.type for each in story(sqlite_store, run_id) if each.tool_call_id == "b"]
    assert types == ["approval.requested", "x.decision", "tool.failed"]
    assert of_type(sqlite_store, run_id, "tool.failed")[0].category == "declined"


def test_an_adk_session_that_has_grown_extends_its_run(sqlite_store, load):
    failure = event("billing", error_code="MALFORMED_FUNCTION_CALL", error_message="No good")
    events = [*adk_events(), event("user", types.Part(text="Again")), failure]
    ids = {run_id for count in (2, 5, 7, 5) for run_id in load({"id": "s1", "events": events[:count]})}
    [run_id] = ids
    assert [each.data["agent"] for each in of_type(sqlite_store, run_id, "x.agent")] == ["shop", "billing"]
    assert len(of_type(sqlite_store, run_id, "model.responded")) == 2
    assert sqlite_store.state(run_id).status == "failed"
    assert first_cause(sqlite_store, run_id).type == "model.failed"


@pytest.mark.parametrize("form", ["langchain dumpd", "vercel ui", "adk", "strands session"])
def test_one_message_on_each_line_is_one_history(sqlite_store, tmp_path, form):
    record = RECORDS[form]
    messages = record if isinstance(record, list) else record.get("events") or record["messages"]
    [run] = import_files(sqlite_store, [saved(tmp_path, *messages)])
    assert (run.calls, run.errors) == (2, 1)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (dumpd([AIMessageChunk("So", id="1"), AIMessageChunk("rry", id="1")]), "message 2: it is a piece"),
        (ui(tool_part("refund", "b", "output-lost")), "message 2: a tool part has a state"),
        (STRANDS[2], "one message of a Strands session"),
    ],
)
def test_what_cannot_be_read_whole_is_refused(sqlite_store, tmp_path, record, cause):
    [broken] = import_files(sqlite_store, [saved(tmp_path, record)])
    assert cause in broken.cause and list(sqlite_store.runs()) == []


def test_a_strands_session_is_read_from_its_folder_and_grows(sqlite_store, tmp_path):
    folder = tmp_path / "session_1/agents/agent_a/messages"
    folder.mkdir(parents=True)
    seen = []
    for message in [*STRANDS, {**STRANDS[0], "message_id": 10}]:
        (folder / f"message_{message['message_id']}.json").write_text(json.dumps(message, indent=2))
        [run] = import_files(sqlite_store, [tmp_path / "session_1"])
        seen.append((run.run_id, sqlite_store.run(run.run_id).status))
    assert seen == [(run.run_id, status) for status in ["running"] * 3 + ["completed", "running"]]
    assert (run.calls, run.errors) == (2, 1)
    (folder / "message_1.json").write_text("")
    assert [type(each) for each in import_files(sqlite_store, [folder])] == [Broken, Broken]


def test_version_5_of_the_ai_sdk_may_leave_the_cache_out_of_its_input(sqlite_store, tmp_path):
    usage = {"inputTokens": 10, "outputTokens": 5, "totalTokens": 15, "cachedInputTokens": 90}
    [run] = import_files(sqlite_store, [saved(tmp_path, ui(SORRY, metadata={"usage": usage}))])
    [reply] = sqlite_store.events(run.run_id, type="model.responded")
    assert (reply.facts["usage"], reply.facts["cached"]) == ([100, 5], 90)


def test_every_public_history_gives_its_counts_or_is_refused_whole(sqlite_store, shared):
    folder = shared / "data/histories"
    rows = list(csv.DictReader((folder / "expected.tsv").read_text().splitlines(), delimiter="\t"))
    refused = []
    for row in rows:
        runs = list(import_files(sqlite_store, [folder / row["file"]]))
        if all(isinstance(run, Broken) for run in runs):
            refused.append((row["file"], row["must"], len(runs)))
            continue
        tops = [run for run in runs if not run.parent]
        counts = len(tops), sum(run.calls for run in runs), sum(run.errors for run in runs)
        assert counts == (int(row["runs"]), int(row["calls"]), int(row["errors"])), row["file"]
    assert refused == [("langfuse.json", "read or refuse", 1)]
