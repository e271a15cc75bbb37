"""One response gives the same counts, however it reaches the log."""

# ruff: noqa: F811

import pydantic_ai
import pytest
from langchain_core.messages import AIMessageChunk, HumanMessage, messages_to_dict
from langchain_core.messages.ai import InputTokenDetails, OutputTokenDetails, UsageMetadata
from pydantic_ai.models.instrumented import InstrumentationSettings

from firstcause.integrations.langchain import create_agent
from firstcause.projections.providers import count_usage
from firstcause.projections.providers.provider import Tokens
from tests.integrations.test_finishes import Agents, each_client
from tests.recorder.test_gemini_and_bedrock import asks, server  # noqa: F401
from tests.support.imports import imported, saved
from tests.support.providers import Turn
from tests.support.traces import Tracing, send

COUNTS = Tokens(input=1000, output=50, cache_read=900, reasoning=30)
USAGES = {
    "openai": {"prompt_tokens": 1000, "completion_tokens": 50, "total_tokens": 1050}
    | {
        "prompt_tokens_details": {"cached_tokens": 900},
        "completion_tokens_details": {"reasoning_tokens": 30},
    },
    "openai-responses": {"input_tokens": 1000, "output_tokens": 50, "total_tokens": 1050}
    | {"input_tokens_details": {"cached_tokens": 900}, "output_tokens_details": {"reasoning_tokens": 30}},
    "anthropic": {"input_tokens": 100, "cache_read_input_tokens": 900, "output_tokens": 50}
    | {"output_tokens_details": {"thinking_tokens": 30}},
    "gemini": {"promptTokenCount": 1000, "cachedContentTokenCount": 900, "totalTokenCount": 1050}
    | {"candidatesTokenCount": 20, "thoughtsTokenCount": 30},
    "bedrock": {"inputTokens": 100, "cacheReadInputTokens": 900, "outputTokens": 50, "totalTokens": 1050},
}


def counted(store, run_id="r"):
    [reply] = store.events(run_id, type="model.responded")
    assert (reply.facts["usage"], reply.facts["cached"]) == ([1000, 50], 900)
    return count_usage(reply.data["usage"])


@pytest.mark.parametrize("api", USAGES)
def test_by_the_recorder(sqlite_store, server, asks, api):
    server.turns.append(Turn("Done.", usage=USAGES[api]))
    sqlite_store.start("r", message="Go.").loop(asks(api))
    # Bedrock does not tell reasoning apart.
    assert counted(sqlite_store) == (COUNTS._replace(reasoning=0) if api == "bedrock" else COUNTS)


@each_client
def test_by_a_framework(sqlite_store, server, framework, api):
    Agents(sqlite_store, server, stream=False).run(framework, api, Turn("Done.", usage=USAGES[api]))
    assert counted(sqlite_store) == COUNTS


@pytest.fixture
def langchain_reply():
    usage = UsageMetadata(
        input_tokens=1000,
        output_tokens=50,
        total_tokens=1050,
        input_token_details=InputTokenDetails(cache_read=900),
        output_token_details=OutputTokenDetails(reasoning=30),
    )
    return AIMessageChunk("Done.", usage_metadata=usage, response_metadata={"finish_reason": "stop"})


def test_by_langgraph(sqlite_store, server, langchain_reply):
    Agents(sqlite_store, server, stream=True).langgraph([langchain_reply])
    assert counted(sqlite_store) == COUNTS


def test_by_langchain(sqlite_store, server, langchain_reply):
    Agents(sqlite_store, server, stream=True).langgraph([langchain_reply], build=create_agent)
    assert counted(sqlite_store) == COUNTS


def test_by_import(sqlite_store, tmp_path, langchain_reply):
    langchain = messages_to_dict([HumanMessage("Go."), langchain_reply])
    event = {"author": "a", "invocationId": "i", "content": {"role": "model", "parts": [{"text": "Done."}]}}
    adk = {"events": [event | {"usageMetadata": USAGES["gemini"]}]}
    runs = imported(sqlite_store, saved(tmp_path, langchain, adk))
    assert [counted(sqlite_store, run_id) for run_id in runs] == [COUNTS, COUNTS]


@pytest.mark.parametrize("api", ["openai", "openai-responses", "anthropic"])
def test_by_a_trace(sqlite_store, server, api):
    tracing = Tracing()
    pydantic_ai.Agent.instrument_all(InstrumentationSettings(tracer_provider=tracing.provider))
    try:
        Agents(sqlite_store, server, stream=False).run("pydantic_ai", api, Turn("Done.", usage=USAGES[api]))
    finally:
        pydantic_ai.Agent.instrument_all(False)
    send(sqlite_store, tracing.spans)
    assert counted(sqlite_store, tracing.run_id) == COUNTS
