"""What real instrumentations send.

Each file in `spans` was written by the instrumentation and version in its name, against a scripted model. Its
first reply thinks, searches where the provider can, and refunds two orders. The second refund fails.
"""

import json
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import pytest
from opentelemetry import trace

from firstcause.api import narration
from firstcause.api.importers.otlp import receive
from tests.support.imports import chat, first_cause, imported, of_type, saved
from tests.support.traces import JSON, Tracing, as_export, calls, lookups, says, send, spans_in

SPANS = Path(__file__).with_name("spans")
# Cache writes, writes for an hour and reasoning, as far as the span tells.
PARTS = {
    "openinference-openai-0.1.81": (0, 0, 30),
    "openinference-anthropic-3.1.0": (90, 40, 0),
    "openinference-google-genai-1.4.14": (0, 0, 30),
    "openinference-bedrock-0.1.61": (90, 0, 0),
    "opentelemetry-google-genai-1.3b0": (0, 0, 30),
    "opentelemetry-botocore-0.66b2": (90, 0, 0),
    "vercel-ai-5": (90, 0, 30),
    "vercel-ai-6": (90, 0, 30),
    "vercel-ai-7": (90, 0, 0),
}
WITH_MESSAGES = [name for name in PARTS if "botocore" not in name]
LLM = {"openinference.span.kind": "LLM", "llm.model_name": "m"}


def captured(name, keep=lambda key: True):
    spans = spans_in(json.loads((SPANS / f"{name}.json").read_text()))
    for span in spans:
        span["attributes"] = [each for each in span.get("attributes", ()) if keep(each["key"])]
    return sorted(spans, key=lambda span: int(span["endTimeUnixNano"]))


def export_of(spans):
    return {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}


def take(store, *requests):
    for spans in requests:
        assert receive(store, json.dumps(export_of(spans)).encode(), JSON).body == b"{}"
    [run] = store.runs()
    return run.run_id


def refunds(store, run):
    """Each call's tool and order, with how it ended."""
    ended = {e.tool_call_id: e.type for e in store.events(run) if e.type in ("tool.succeeded", "tool.failed")}
    made = [call for e in of_type(store, run, "model.responded") for call in e.data.get("tool_calls", ())]
    return [(call["name"], call["arguments"]["order"], ended.get(call["id"])) for call in made]


REFUNDS = [("refund", "A", "tool.succeeded"), ("refund", "B", "tool.failed")]


@pytest.mark.parametrize("together", [True, False], ids=["in one request", "span by span"])
@pytest.mark.parametrize("name", WITH_MESSAGES)
def test_no_call_is_lost_or_invented(sqlite_store, name, together):
    spans = captured(name)
    run = take(sqlite_store, *([spans] if together else ([span] for span in spans)))

    traced_search = [("web_search", "q", "tool.succeeded")] if name == "vercel-ai-7" else []
    assert refunds(sqlite_store, run) == traced_search + REFUNDS
    said = [message for message in chat(sqlite_store, run) if message[0] != "tool"]
    assert said == [
        ("system", "Be brief."),
        ("user", "Refund"),
        ("assistant", "On it."),
        ("assistant", "Done."),
    ]
    assert of_type(sqlite_store, run, "tool.failed")[0].data["error"]["message"].endswith("no B")
    assert not any("context" in event.data for event in of_type(sqlite_store, run, "model.requested"))
    state = sqlite_store.state(run)
    assert (state.status, state.step) == ("completed", 1)
    assert of_type(sqlite_store, run, "run.completed")[0].data == {"output": "Done."}


@pytest.mark.parametrize("name", [name for name in PARTS if name.startswith("openinference")])
def test_without_the_whole_reply_the_numbered_messages_give_the_same_calls(sqlite_store, name):
    run = take(sqlite_store, captured(name, lambda key: key not in ("input.value", "output.value")))

    found = refunds(sqlite_store, run)
    assert [call[:2] for call in found] == [call[:2] for call in REFUNDS]
    assert all(ended for *_, ended in found)
    assert of_type(sqlite_store, run, "model.responded")[0].data["content"] == "On it."


@pytest.mark.parametrize("name", PARTS)
def test_usage_includes_the_cache_and_reasoning_and_keeps_them_apart(sqlite_store, name):
    run = take(sqlite_store, captured(name))

    names = ("input", "output", "cached", "cache_write", "cache_write_1h", "reasoning")
    stored = [event.data["usage"] for event in of_type(sqlite_store, run, "model.responded")]
    counts = [tuple(usage.get(f"{name}_tokens", 0) for name in names) for usage in stored]
    assert counts == [(1000, 50, 900, *PARTS[name])] * 2
    assert sqlite_store.state(run).usage.total_tokens == 2100


def one_span(store, attributes, error=None):
    tracing = Tracing()
    with tracing.span("span", attributes | ({"error.type": error} if error else {})):
        pass
    send(store, tracing.spans)
    return tracing.run_id


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({"prompt": 10, "completion": 5, "prompt_details.cache_read": 90}, (100, 5)),
        ({"prompt": 100, "completion": 5, "prompt_details.cache_read": 90, "total": 195}, (190, 5)),
        ({"prompt": 100, "completion": 5, "prompt_details.cache_read": 90, "total": 105}, (100, 5)),
        ({"prompt": 100, "completion": 5, "completion_details.reasoning": 3, "total": 108}, (100, 8)),
    ],
)
@pytest.mark.parametrize("error", [None, "500"])
def test_parts_that_were_left_out_of_a_count_are_added_once(sqlite_store, stated, expected, error):
    run = one_span(sqlite_store, LLM | {f"llm.token_count.{k}": n for k, n in stated.items()}, error)

    usage = sqlite_store.state(run).usage
    assert (usage.input_tokens, usage.output_tokens) == expected


def test_other_choices_are_not_part_of_the_answer(sqlite_store):
    choices = {f"llm.output_messages.{n}.message.content": text for n, text in enumerate(["Yes", "No"])}
    run = one_span(sqlite_store, LLM | choices | {"llm.invocation_parameters": '{"n": 2}'})

    assert chat(sqlite_store, run) == [("assistant", "Yes")]


@pytest.mark.parametrize("answer", ['{"output": []}', '{"output": ["a"], "usage": {}}', '{"choices": [1]}'])
def test_an_answer_that_looks_like_a_providers_reply_stays_the_answer(sqlite_store, answer):
    run = one_span(
        sqlite_store, LLM | {"llm.output_messages.0.message.content": answer, "output.value": answer}
    )

    assert chat(sqlite_store, run) == [("assistant", answer)]


def test_dropped_attributes_leave_a_mark_and_make_nobody_the_user(sqlite_store):
    lost = (
        "input.value",
        "llm.input_messages.0",
        "llm.input_messages.1",
        "llm.input_messages.2.message.role",
    )
    _, span, _ = captured(
        "openinference-anthropic-3.1.0", lambda key: not key.startswith((*lost, "openinference"))
    )
    run = take(sqlite_store, [span | {"droppedAttributesCount": 7, "droppedEventsCount": 1}])

    assert of_type(sqlite_store, run, "message.added") == []
    assert of_type(sqlite_store, run, "model.responded")[0].data["content"] == "Done."
    [mark] = of_type(sqlite_store, run, "x.dropped")
    assert (mark.step, mark.data) == (0, {"dropped_attributes": 7, "dropped_events": 1})
    assert "dropped 7 of its attributes" in narration.summary(mark)


def test_the_whole_request_stands_in_for_dropped_messages(sqlite_store):
    span, *_ = captured("openinference-openai-0.1.81", lambda key: not key.startswith("llm.input_messages.1"))
    run = take(sqlite_store, [span | {"droppedAttributesCount": 2}])

    assert chat(sqlite_store, run)[:2] == [("system", "Be brief."), ("user", "Refund")]


def test_jaegers_count_of_dropped_attributes_leaves_a_mark(sqlite_store, tmp_path):
    tags = [
        {"key": key, "value": value} for key, value in (LLM | {"otel.dropped_attributes_count": 3}).items()
    ]
    trace = {"traceID": "a1", "spans": [{"traceID": "a1", "spanID": "b2", "tags": tags}]}
    [run] = imported(sqlite_store, saved(tmp_path, trace))

    assert [mark.data for mark in of_type(sqlite_store, run, "x.dropped")] == [{"dropped_attributes": 3}]


def test_messages_that_were_cut_short_keep_their_whole_values_and_leave_a_mark(sqlite_store):
    history = json.dumps([says("user", "Refund"), says("user", "and also")])
    answer = json.dumps([calls("c1", "refund", order="A", cents=1500)])
    cut = {
        "gen_ai.input.messages": history[: history.index("also")],
        "gen_ai.output.messages": answer[: answer.index("00")],
    }
    run = one_span(sqlite_store, {"gen_ai.operation.name": "chat"} | cut)

    assert [event.data["content"] for event in of_type(sqlite_store, run, "message.added")] == ["Refund"]
    [response] = of_type(sqlite_store, run, "model.responded")
    assert response.data["tool_calls"] == [{"id": "c1", "name": "refund", "arguments": {"order": "A"}}]
    assert of_type(sqlite_store, run, "x.dropped")[0].data == {"cut_attributes": list(cut)}


@pytest.mark.parametrize(
    ("status", "category"),
    [
        ({"rpc.system.name": "grpc", "rpc.response.status_code": "PERMISSION_DENIED"}, "permission"),
        ({"rpc.system.name": "connectrpc", "rpc.response.status_code": "permission_denied"}, "permission"),
        ({"rpc.system": "grpc", "rpc.grpc.status_code": 7}, "permission"),
        ({"mcp.method.name": "tools/call", "rpc.response.status_code": "-32602"}, "input"),
    ],
)
def test_an_rpc_status_classifies_the_error(sqlite_store, status, category):
    run = one_span(sqlite_store, {"gen_ai.tool.name": "refund"} | status, "_OTHER")

    assert first_cause(sqlite_store, run).category == category


@pytest.mark.parametrize(
    ("spans", "shown"), [(3, "completed"), (2, "no end recorded"), (1, "no end recorded")]
)
def test_a_file_without_the_root_ends_at_an_answer_and_is_never_shown_as_running(
    sqlite_store, tmp_path, spans, shown
):
    [run] = imported(sqlite_store, saved(tmp_path, as_export(lookups(1).spans[:spans])))

    assert narration.status_words(sqlite_store.run(run)) == shown


@pytest.mark.parametrize("fails", [False, True])
def test_a_file_ends_with_the_span_that_another_process_called(sqlite_store, tmp_path, fails):
    tracing = Tracing()
    caller = trace.set_span_in_context(
        trace.NonRecordingSpan(trace.SpanContext(7, 7, True, trace.TraceFlags(1)))
    )
    with suppress(RuntimeError), tracing.span("graph", {"openinference.span.kind": "CHAIN"}, context=caller):
        tracing.turn([says("user", "Where is it?")], calls("c1"))
        if fails:
            raise RuntimeError("no such tool")
    [run] = imported(sqlite_store, saved(tmp_path, as_export(tracing.spans)))

    assert sqlite_store.run(run).status == ("failed" if fails else "completed")


def test_a_traced_run_began_with_its_first_span(sqlite_store):
    spans = captured("vercel-ai-6")
    for span in spans:
        for name in ("startTimeUnixNano", "endTimeUnixNano"):
            span[name] = f"1000000{span[name][7:]}"
    run = take(sqlite_store, spans)

    assert sqlite_store.run(run).started_at.date() == datetime(2001, 9, 9).date()
    assert list(sqlite_store.events(since=datetime(2002, 1, 1, tzinfo=UTC))) == []
