"""A record's calls, results, errors and histories are all read, or the record is refused."""

import pytest
from pydantic_ai.messages import (
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    NativeToolCallPart,
    NativeToolReturnPart,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

from firstcause.api.importers.files import import_files
from firstcause.api.importers.format import run_id_of
from firstcause.api.narration.events import NO_CALL
from firstcause.api.web.timeline import describe
from tests.importers.test_histories import ANTHROPIC, ASK, CHAT, DONE, function, use
from tests.support.imports import chat, first_cause, imported, of_type, saved

KEY = "sk-" + "a1B2" * 10
CALLING = {"role": "assistant", "tool_calls": [function("a")]}
RESULT = {"role": "tool", "tool_call_id": "a", "content": "paid"}
OTHER = [ASK, {"role": "assistant", "content": "No"}]


def pydantic(*parts, state="complete", then=()):
    messages = [ModelRequest([UserPromptPart("Hi")]), ModelResponse(list(parts)), *then]
    dumped = ModelMessagesTypeAdapter.dump_python(messages, mode="json")
    dumped[1]["state"] = state
    return dumped


def phaseo(*messages, **beside):
    return {"run": {"id": "r", "agent_id": "a", "status": "completed", "messages": list(messages)}, **beside}


@pytest.fixture
def load(sqlite_store, tmp_path):
    return lambda record: list(import_files(sqlite_store, [saved(tmp_path, record)]))


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ([ASK, {**CALLING, "content": [use("z")]}], "[1].content[0] is a tool call"),
        ([{**ASK, "tool_calls": [function("z")]}, DONE], "[0].tool_calls[0] is a tool call"),
        ([ASK, {**DONE, "content": [{"type": "toolCall", "id": "z", "arguments": {}}]}], "is a tool call"),
        ([ASK, {**DONE, "content": [{"toolRequest": {"name": "pay", "input": {}}}]}], "is a tool call"),
        ([ASK, {**DONE, "extra": {"function_call": {"name": "pay", "arguments": "{}"}}}], "is a tool call"),
        (
            [ASK, CALLING, {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]}],
            "[2].content[0] is a tool's result",
        ),
        ({"messages": [ASK], "last": CALLING}, "last.tool_calls[0] is a tool call"),
        (
            {"messages": [ASK], "log": '[{"type": "tool_use", "id": "z", "input": {}}]'},
            "log[0] is a tool call",
        ),
        (
            {"messages": [ASK, CALLING, RESULT], "tool_results": [{"tool_call_id": "a", "is_error": True}]},
            "tool_results[0] is an error",
        ),
        ({"messages": CHAT, "retry": [ASK, DONE, 7]}, "retry: message 3: it is not an object"),
        (
            {"messages": pydantic(TextPart("Hi")), "before": pydantic(TextPart("No"))},
            "before holds a further",
        ),
        ({"messages": pydantic(TextPart("Hi")), "chat": {"log": OTHER}}, "chat holds a further"),
        (pydantic(TextPart("Hi"), state="levitating"), "state"),
        (phaseo(ASK, {**DONE, "toolCalls": [{"id": "z", "name": "pay", "input": {}}]}), "is a tool call"),
        (phaseo(ASK, DONE, messages=[ASK, RESULT]), "messages[1] is a tool's result"),
    ],
)
def test_what_no_reader_takes_is_refused_by_its_place(sqlite_store, load, record, cause):
    [broken] = load(record)
    assert cause in broken.cause and list(sqlite_store.runs()) == []


@pytest.mark.parametrize(
    "beside",
    [
        {"tools": [{"type": "function", "function": {"name": "pay", "parameters": {}}}]},
        {"tool_choice": {"type": "function", "function": {"name": "pay"}}, "function_call": {"name": "pay"}},
        {"expected_tool_calls": [function("z")], "num_tool_calls": 2, "error": 0.5},
        {"last_request": CHAT[:4], "last_reply": CHAT[2]},
        {"users": [{"role": "user", "name": "mia"}]},
    ],
)
def test_what_never_happened_or_is_only_repeated_changes_nothing(sqlite_store, load, beside):
    [run] = load({"messages": CHAT, **beside})
    assert (run.calls, run.errors) == (2, 1)


def test_a_call_that_is_only_quoted_or_returned_is_no_call(load):
    quoted = {"role": "user", "content": '{"type": "tool_use", "id": "z", "input": {}}'}
    [run] = load([quoted, CALLING, {**RESULT, "content": [use("z")]}])
    assert run.calls == 1


@pytest.mark.parametrize(
    ("record", "places"),
    [
        ({"chosen": CHAT, "rejected": OTHER}, ["chosen", "rejected"]),
        ({"trials": [{"messages": CHAT}] * 2}, ["trials[0].messages", "trials[1].messages"]),
        ({"messages": OTHER, "helper": {"a": {"b": ANTHROPIC}}}, ["messages", "helper.a.b.messages"]),
    ],
)
def test_each_history_of_a_record_is_a_run(sqlite_store, load, record, places):
    starts = [of_type(sqlite_store, run.run_id, "run.started")[0] for run in load(record)]
    assert [start.data["labels"]["firstcause.place"] for start in starts] == places
    assert [run.new for run in load(record)] == [False, False]


def test_a_response_beside_its_request_is_the_last_step(sqlite_store, load):
    usage = {"prompt_tokens": 9, "completion_tokens": 2}
    response = {"model": "m1", "choices": [{"message": CALLING}], "usage": usage}
    [run] = load({"request": {"messages": [ASK]}, "response": response})
    [reply] = of_type(sqlite_store, run.run_id, "model.responded")
    assert (run.calls, reply.model, reply.facts["usage"]) == (1, "m1", [9, 2])


@pytest.mark.parametrize("key", ["choices", "candidates"])
def test_each_choice_is_a_run_and_their_usage_counts_once(sqlite_store, load, key):
    asked = {"role": "user", "parts": [{"text": "Hi"}]} if key == "candidates" else ASK
    choices = [
        {"content": {"role": "model", "parts": [{"text": text}]}}
        if key == "candidates"
        else {"message": {"role": "assistant", "content": text}}
        for text in ("Yes", "No")
    ]
    response = {"model": "m1", key: choices, "usage": {"prompt_tokens": 9, "completion_tokens": 2}}
    runs = load({"request": {"messages": [asked]}, "response": response})
    replies = [reply for run in runs for reply in of_type(sqlite_store, run.run_id, "model.responded")]
    assert [(each.data["content"], each.model, each.facts.get("usage")) for each in replies] == [
        ("Yes", "m1", [9, 2]),
        ("No", "m1", None),
    ]


@pytest.mark.parametrize(
    "record",
    [
        {"input": [ASK], "output": "Done"},
        {"prompt": "Be brief", "messages": [ASK, CALLING, RESULT], "response": "Done"},
        {"request": {"contents": [{"role": "user", "parts": [{"text": "Hi"}]}]}, "completion": "Done"},
        {"messages": [ASK, {"role": "assistant", "content": "Done"}], "output": "results.json"},
    ],
)
def test_text_beside_an_unanswered_history_is_its_reply(sqlite_store, load, record):
    [run] = load(record)
    assert chat(sqlite_store, run.run_id)[-1] == ("assistant", "Done")
    assert sqlite_store.run(run.run_id).status == "completed"
    format = of_type(sqlite_store, run.run_id, "run.started")[0].data["labels"]["firstcause.format"]
    assert "Done" in str(sqlite_store.transcript(run.run_id, format))


def test_an_item_that_declares_more_tools_is_kept(sqlite_store, load):
    tools = [{"type": "function", "name": "pay", "parameters": {}}]
    record = {"input": [{"type": "additional_tools", "role": "developer", "tools": tools}, ASK, DONE]}
    [run] = load(record)
    assert sqlite_store.transcript(run.run_id, "openai-responses") == record


@pytest.mark.parametrize("flag", [{"status": "error"}, {"error": "No"}, {"error": True}, {"success": False}])
def test_a_results_own_flag_makes_it_an_error(load, flag):
    [run] = load([ASK, CALLING, {**RESULT, **flag}])
    assert run.errors == 1


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [ASK], "error": f"Overloaded {KEY}"},
        {"messages": [ASK], "response": {"error": {"message": f"Overloaded {KEY}"}}},
        [ASK, {"role": "assistant", "content": "", "error": {"message": f"Overloaded {KEY}"}}],
    ],
)
def test_an_error_beside_the_messages_fails_the_run(sqlite_store, load, record):
    [run] = load(record)
    assert sqlite_store.state(run.run_id).status == "failed"
    assert "Overloaded" in of_type(sqlite_store, run.run_id, "run.failed")[0].data["error"]["message"]
    assert not any(KEY in event.model_dump_json() for event in sqlite_store.events(exact=True))


SEARCH = [
    {"type": "server_tool_use", "id": "s", "name": "search", "input": {}},
    {
        "type": "web_search_tool_result",
        "tool_use_id": "s",
        "content": {"type": "web_search_tool_result_error", "error_code": "unavailable"},
    },
    {"type": "text", "text": "Done"},
]
MCP = {"type": "mcp_call", "id": "s", "name": "search", "arguments": "{}", "error": "Down"}
CODE = [{"executableCode": {"code": "1/0"}}, {"codeExecutionResult": {"outcome": "OUTCOME_FAILED"}}]


@pytest.mark.parametrize(
    ("record", "format"),
    [
        ({"messages": [ASK, {"role": "assistant", "content": SEARCH}]}, "anthropic"),
        ({"input": [ASK, MCP, DONE]}, "openai-responses"),
        (
            {"contents": [{"role": "user", "parts": [{"text": "Hi"}]}, {"role": "model", "parts": CODE}]},
            "gemini",
        ),
        (
            pydantic(
                NativeToolCallPart("search", {}, "s"),
                NativeToolReturnPart("search", "Down", "s", outcome="failed"),
                TextPart("Done"),
            ),
            None,
        ),
    ],
)
def test_a_call_that_the_provider_ran_counts_and_stays_in_its_reply(sqlite_store, load, record, format):
    [run] = load(record)
    assert (run.calls, run.errors, sqlite_store.state(run.run_id).status) == (1, 1, "completed")
    if format:
        assert sqlite_store.transcript(run.run_id, format) == record


@pytest.mark.parametrize("content", ["paid", "Error: no"])
def test_a_result_with_no_call_is_marked(sqlite_store, load, content):
    [run] = load([ASK, CALLING, RESULT, {"role": "tool", "tool_call_id": "z", "content": content}])
    [stray] = [event for event in sqlite_store.events(run.run_id) if event.facts.get("no_call")]
    assert stray.tool_call_id == "z" and NO_CALL in describe(stray).notes


def test_a_record_that_an_earlier_release_misread_becomes_another_run(sqlite_store, load):
    record = [ASK, CALLING, {**RESULT, "status": "error"}]
    misread = run_id_of("import", record)
    sqlite_store.observe(misread, [{"id": "e1", "type": "run.started", "data": {"mode": "observed"}}])
    [run], [again] = load(record), load(record)
    assert misread != run.run_id == again.run_id and run.errors == 1
    assert (run.new, again.new) == (True, False)
    assert of_type(sqlite_store, run.run_id, "run.started")[0].data["labels"]["rereading_of"] == misread


def test_a_pydantic_ai_response_that_ended_early_fails_the_run(sqlite_store, load):
    [run] = load(pydantic(TextPart("So"), state="incomplete"))
    assert sqlite_store.state(run.run_id).status == "failed"
    assert first_cause(sqlite_store, run.run_id).type == "model.failed"


def test_the_messages_that_a_pydantic_ai_tool_kept_are_a_child_run(sqlite_store, tmp_path):
    inner = pydantic(ToolCallPart("look", {}, "l"))
    returned = ModelRequest([ToolReturnPart("ask", "Done", "a", metadata={"messages": inner})])
    record = pydantic(ToolCallPart("ask", {}, "a"), then=[returned])
    parent, child = imported(sqlite_store, saved(tmp_path, record))
    link = sqlite_store.run(child).parent
    assert (link.run_id, link.tool_call_id) == (parent, "a")


@pytest.mark.parametrize(
    "lines",
    [
        [{"id": "m1", "role": "assistant", "modelID": "m1"}],
        [{"role": role, "message": {"content": "Hi"}} for role in ("user", "assistant")],
    ],
)
def test_lines_with_a_role_and_no_content_are_of_an_unknown_format(sqlite_store, tmp_path, lines):
    [broken] = import_files(sqlite_store, [saved(tmp_path, *lines)])
    assert "Import reads Claude Code" in broken.cause and list(sqlite_store.runs()) == []
