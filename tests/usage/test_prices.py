"""Listed prices and a policy's, and that a budget and a report agree."""

from datetime import UTC, datetime, timedelta

import genai_prices
import pytest
from genai_prices.data import providers

import firstcause
from firstcause import Budget, Paused, Policy, Reply, Tool
from firstcause.eventstore.clock import to_micros
from firstcause.projections.prices import FINE_PER_DOLLAR, Tariff
from firstcause.projections.providers.provider import Tokens
from tests.support.spending import NOON, observed, reply
from tests.support.story import refusal

USAGE = {"input_tokens": 1000, "output_tokens": 100}


def listed_cost(used, provider, model, at):
    usage = genai_prices.Usage(
        input_tokens=used.input,
        output_tokens=used.output,
        cache_read_tokens=used.cache_read,
        cache_write_tokens=used.cache_write,
        cache_write_1h_tokens=used.cache_write_1h,
    )
    return float(
        genai_prices.calc_price(usage, model, provider_id=provider, genai_request_timestamp=at).total_price
    )


def test_every_listed_model_costs_what_the_library_says():
    compared = 0
    for provider, model in ((each.id, listed.id) for each in providers for listed in each.models):
        for used in (Tokens(9000, 700, 4000, 3000, 1000), Tokens(600_000, 700, 4000, 3000, 1000)):
            try:
                expected = listed_cost(used, provider, model, NOON)
            except LookupError:  # an id that is not among its own names
                continue
            if rates := Tariff([], provider, model).rates(to_micros(NOON), used.input):
                assert rates.cost(used) / FINE_PER_DOLLAR == pytest.approx(expected, abs=1e-9), model
                compared += 1
    assert compared > 2000


def test_a_model_that_is_listed_without_rates_has_no_price():
    assert Tariff([], "github-copilot", "gpt-4o").rates(0, 10) is None


@pytest.mark.parametrize(
    ("provider", "model", "times", "sizes"),
    [
        ("anthropic", "claude-sonnet-4-5", ["2026-03-10T12:00"], [150_000, 150_000, 200_000, 200_001]),
        ("openai", "o3", ["2025-06-09T23:59:59", "2025-06-10T00:00", "2026-01-01T00:00"], [1000]),
        (
            "deepseek",
            "deepseek-chat",
            ["2025-03-01T00:29:59", "2025-03-01T00:30", "2025-03-02T16:30"],
            [1000],
        ),
    ],
)
def test_each_request_pays_the_rate_of_its_own_size_and_time(store, provider, model, times, sizes):
    asked = [(datetime.fromisoformat(at).replace(tzinfo=UTC), size) for at in times for size in sizes]
    store.append(
        "a", [observed(), *(reply(size, at=at, provider=provider, model=model) for at, size in asked)]
    )
    costs = [listed_cost(Tokens(size, 100), provider, model, at) for at, size in asked]
    assert len({round(cost / size, 12) for cost, (_, size) in zip(costs, asked, strict=True)}) > 1
    assert store.usage()[0].usd == store.run_usage("a").total.usd == pytest.approx(sum(costs))


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "runs.db")


def cost_under(path, *prices):
    with firstcause.open(path, policy=Policy(prices=list(prices))) as store:
        assert store.verify().ok
        return store.usage()[0].usd


def test_a_policy_prices_the_past_unless_it_says_since_when(path):
    with firstcause.open(path) as store:
        later = NOON + timedelta(days=1)
        replies = [reply(10**6, 0, model="llama-x"), reply(2 * 10**6, 0, model="llama-x", at=later)]
        store.append("a", [observed(), *replies])
    price = {"model": "llama-*", "input": 1, "output": 5}
    assert cost_under(path) is None
    assert cost_under(path, price) == 3
    assert cost_under(path, price | {"provider": "groq"}) is None
    assert cost_under(path, price, price | {"input": 10, "since": "2026-03-11"}) == 21
    assert cost_under(path, price, price | {"input": 100, "over_tokens": 10**6}) == 201
    assert cost_under(path, price | {"input": 0}) == 0


def test_a_wrong_price_is_refused_and_a_right_one_is_no_change_of_rules():
    price = {"model": "m", "input": 1, "output": 2}
    assert "prices[1].input" in refusal(Policy, prices=[price | {"input": -1}]).detail
    assert Policy(prices=[price]).version == Policy().version


def test_what_a_budget_was_charged_stands_in_every_report(path):
    def model(messages, **_):
        call = {"id": f"c{len(messages)}", "name": "look", "arguments": {"n": len(messages)}}
        return Reply(tool_calls=[call], usage=USAGE)

    price = {"model": "home-made", "input": 1000, "output": 0}
    look = Tool(lambda n: n, name="look", effect="read")
    with (
        firstcause.open(path, policy=Policy(prices=[price])) as store,
        pytest.raises(Paused) as paused,
        store.start("a", tools=[look], message="Go.", budget=Budget(usd=2.5)) as run,
    ):
        run.loop(model, model="home-made")
    assert paused.value.halted == "usd"
    assert cost_under(path) == cost_under(path, price | {"input": 1}) == 3


def test_a_summary_given_as_a_response_is_counted_and_spends_the_budget(store):
    class TooLong(Exception):
        code = "context_length_exceeded"

    def model(messages, **_):
        if len(messages) > 1:
            raise TooLong
        return Reply(tool_calls=[{"id": "c1", "name": "look", "arguments": {}}], usage=USAGE)

    def summarize(history):
        choice = {"message": {"role": "assistant", "content": "It looked."}, "finish_reason": "stop"}
        usage = {"prompt_tokens": 10**6, "completion_tokens": 0}
        return {"object": "chat.completion", "model": "gpt-4o-mini", "choices": [choice], "usage": usage}

    look = Tool(lambda: "seen", name="look", effect="read")
    with (
        pytest.raises(Paused) as paused,
        store.start("a", tools=[look], message="Go.", budget=Budget(usd=0.1)) as run,
    ):
        run.loop(model, model="gpt-4o", summarize=summarize)
    assert paused.value.halted == "usd"
    assert next(store.events("a", type="history.compacted")).data["summary"] == "It looked."
    assert {row.model: row.usd for row in store.usage(["model"])} == {"gpt-4o-mini": 0.15, "gpt-4o": 0.0035}
    assert store.state("a").usage.input_tokens == store.run_usage("a").own.input_tokens == 1_001_000
