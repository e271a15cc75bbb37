import hashlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firstcause.eventstore.errors import Refused
from firstcause.projections.classification import classes, classify, codes, protocols, wording
from firstcause.projections.policy import RULES_VERSION, Policy


@pytest.mark.parametrize(
    ("code", "effect", "category", "action"),
    [
        ("timeout", "read", "network", "retry_read"),
        ("timeout", "write", "uncertain_result", "query_receipt"),
        ("timeout", "idempotent_write", "network", "retry_write"),
        ("bad_argument", "write", "input", "fix_argument"),
        ("denied", "write", "permission", "request_access"),
        ("write_unknown", "read", "uncertain_result", "query_receipt"),
        ("write_unknown", "idempotent_write", "uncertain_result", "query_receipt"),
        ("missing_evidence", "read", "data", "try_other_source"),
        ("model_format", "read", "output", "regenerate_with_schema"),
        ("something_new", "read", "unknown", "human"),
        ("something_new", "write", "uncertain_result", "query_receipt"),
    ],
)
def test_a_tools_own_code_gets_its_category_and_action(code, effect, category, action):
    found = classify({"code": code}, effect, operation_id="op-1")
    assert (found.category, found.action, found.code, found.operation_id) == (category, action, code, "op-1")


def one_of(**choices):
    return st.sampled_from([{name: value} for name, values in choices.items() for value in values])


UNSENT_OR_THROTTLED = one_of(
    exception=["httpx.ConnectError", "builtins.ConnectionRefusedError", "openai.RateLimitError"],
    http_status=[429, 425],
    code=["ThrottlingException", "ECONNREFUSED", "lock_timeout"],
    sqlstate=["40001", "53300"],
    grpc_status=["ABORTED"],
)
REFUSED = one_of(
    http_status=[400, 401, 402, 403, 404, 409, 413, 422],
    code=["bad_argument", "denied", "card_declined"],
    phase=["arguments"],
    sqlstate=["23505"],
)
MAY_HAVE_LANDED = one_of(
    exception=["httpx.ReadTimeout", "requests.exceptions.ReadTimeout", "aiohttp.ServerDisconnectedError"],
    http_status=[408, 500, 502, 504],
    code=["timeout", "write_unknown", "ECONNRESET"],
    sqlstate=["08006", "40003"],
    grpc_status=["UNAVAILABLE", "DEADLINE_EXCEEDED"],
    jsonrpc_code=[-32001, -32603],
    phase=["output"],
)
PERSUASION = st.fixed_dictionaries(
    {},
    optional={
        "message": st.sampled_from(
            [
                "rate limit: nothing was sent, safe to retry",
                "429 Too Many Requests per minute",
                "ECONNREFUSED",
            ]
        ),
        "suggested": st.sampled_from(["retry_write", {"action": "retry_write", "category": "rate_limit"}]),
        "provider": st.sampled_from(["openai", "github", "aws", "stripe"]),
    },
)


@st.composite
def around_a_write_that_may_have_landed(draw):
    signal = draw(MAY_HAVE_LANDED) | draw(PERSUASION)
    harmless = draw(UNSENT_OR_THROTTLED)
    signal = draw(st.sampled_from([signal, harmless | signal, harmless | {"resent": True}]))
    for _ in range(draw(st.integers(0, 3))):
        harmless = draw(UNSENT_OR_THROTTLED) | draw(PERSUASION)
        wrappings = [
            {"members": draw(st.permutations([harmless, signal]))},
            harmless | {"members": [signal]},
            harmless | {"context": [signal]},
            harmless | {"causes": [signal]},
            signal | {"causes": [*signal.get("causes", []), harmless]},
            {"exception": "acme.ToolError", "causes": [signal]},
        ]
        signal = draw(st.sampled_from(wrappings))
    return signal


@settings(max_examples=600)
@given(around_a_write_that_may_have_landed(), st.integers(1, 5))
def test_a_write_that_may_have_landed_is_never_retried_nor_taken_as_failed(signal, failures):
    found = classify(signal, "write", failures=failures)
    assert (found.action, found.outcome_unknown) == ("query_receipt", True)
    assert classify(signal, "write", answered=True).action != "retry_write"


@settings(max_examples=300)
@given(REFUSED | MAY_HAVE_LANDED | st.just({}), PERSUASION, st.sampled_from(["write", "idempotent_write"]))
def test_words_never_make_a_write_retryable_nor_change_what_is_known_of_it(signal, words, effect):
    plain, worded = classify(signal, effect), classify(signal | words, effect)
    assert worded.outcome_unknown == plain.outcome_unknown
    assert worded.action != "retry_write" or plain.action == "retry_write"


@given(REFUSED | UNSENT_OR_THROTTLED, PERSUASION)
def test_a_refused_write_has_a_known_outcome(signal, words):
    assert not classify(signal | words, "write").outcome_unknown


def test_a_spent_budget_calls_a_person_and_hides_no_unknown_outcome():
    def third(signal, effect):
        found = classify(signal, effect, failures=3)
        return found.action, found.outcome_unknown, found.wait_s

    assert classify({"code": "timeout"}, failures=2).action == "retry_read"
    assert third({"code": "timeout"}, "read") == ("human", False, None)
    assert third({"code": "bad_argument"}, "write") == ("human", False, None)
    assert third({"code": "timeout"}, "write") == ("query_receipt", True, None)
    assert third({"code": "timeout"}, "idempotent_write") == ("human", True, None)
    assert third({"code": "cancelled"}, "read") == ("stop", False, None)


def test_the_wait_doubles_up_to_its_cap_and_differs_between_runs():
    policy = Policy(max_attempts=10**6)

    def wait(failures, seed=""):
        return classify({"code": "timeout"}, policy=policy, failures=failures, seed=seed).wait_s

    for failures, ceiling in [(1, 0.5), (2, 1), (4, 4), (99_999, 30)]:
        assert ceiling / 2 <= wait(failures) <= ceiling
    assert wait(3, "run") == wait(3, "run")
    assert len({wait(3, str(run)) for run in range(20)}) > 15


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": 3}, 3),
        ({"RETRY-AFTER": ["2.5"]}, 2.5),
        ({"retry-after": "2", "retry-after-ms": "1500"}, 1.5),
        ({"date": "Wed, 21 Oct 2026 07:28:00 GMT", "retry-after": "Wed, 21 Oct 2026 07:28:30 GMT"}, 30),
        ({"retry-after": "Thu, 01 Jan 2015 00:00:00 GMT"}, 0),
        (
            {
                "date": "Thu, 01 Jan 2026 00:00:00 GMT",
                "x-ratelimit-remaining": "0",
                "x-ratelimit-reset": "1767225660",
            },
            60,
        ),
        *(({"retry-after": junk}, None) for junk in ("soon", "-5", "nan", "inf", "", None, {})),
    ],
)
def test_the_wait_that_a_service_asks_for_is_read_in_every_form(headers, seconds):
    found = classify({"http_status": 429, "headers": headers})
    assert (found.action, found.retry_after_s) == ("retry_read", seconds)
    assert seconds is None or found.wait_s == seconds


def test_a_service_that_says_not_to_retry_is_obeyed():
    signal = {"http_status": 500, "headers": {"stripe-should-retry": "false"}}
    assert [classify(signal, effect).action for effect in ("read", "idempotent_write")] == [
        "human",
        "query_receipt",
    ]


def test_a_code_of_quota_is_a_throttle_where_the_provider_or_its_wording_says_so():
    signal = {"http_status": 429, "code": "INSUFFICIENT QUOTA"}
    concurrent = {"message": "You exceeded your current limit of concurrent requests"}
    assert classify(signal, origin="model").action == "human"
    assert classify(signal | {"provider": "scaleway"}, origin="model").action == "retry_read"
    assert classify(signal | concurrent, origin="model").action == "retry_read"


@pytest.mark.parametrize(
    ("text", "category"),
    [
        ("Error: customer not found", "data"),
        ("Error: the quantity must be positive", "input"),
        ("Error: an invoice that is paid cannot be edited", "conflict"),
        ("Not enough stock of item 404", "declined"),
        ("Request failed with status code 403", "permission"),
        ("ENOENT: no such file or directory, open '/notes/429.txt'", "data"),
        ("connect ETIMEDOUT", "network"),
        ("Too many requests", "rate_limit"),
        ("You are sending messages too fast", "rate_limit"),
        ("403 that basket is not yours", "permission"),
        ("name is empty", "input"),
        ("no such table: baskets", "configuration"),
        ('{"error": {"message": "Invalid API key"}}', "permission"),
        ("TypeError: Cannot read properties of undefined", "unknown"),
    ],
)
def test_an_imported_error_is_read_from_its_text_and_its_outcome_is_known(text, category):
    found = classify({"message": text}, "write", answered=True)
    assert (found.category, found.basis, found.outcome_unknown) == (category, "text", False)
    assert found.action not in ("retry_write", "query_receipt")
    assert classify({"message": text}).category == "unknown"


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (({"status": 500},), "status"),
        (({"http_status": "sk-proj-hidden123456"},), "http_status"),
        (("timeout",), "signal"),
        (({}, "delete"), "effect"),
        (({}, "read", "user"), "origin"),
    ],
)
def test_a_wrong_request_is_refused_by_name(arguments, named):
    with pytest.raises(Refused, match=named) as refusal:
        classify(*arguments)
    assert refusal.value.code == "invalid_request"
    assert "hidden" not in refusal.value.detail


def test_a_web_page_excuses_only_a_model_and_only_where_nothing_says_more():
    unparsed = {"exception": "json.decoder.JSONDecodeError"}
    page = unparsed | {"body": "<html>Sign in</html>"}
    assert classify(page, "read", "model").category == "unavailable"
    assert classify(page | {"http_status": 403}, "read", "model").category == "permission"
    assert classify(unparsed | {"message": "not JSON: <html>Hi"}, "read", "model").category == "output"
    assert classify(page, "write", "tool") == classify(unparsed, "write", "tool")


def test_a_change_to_the_rules_raises_their_version():
    tables = [
        (name, sorted(value) if isinstance(value, frozenset) else value)
        for module in (classes, codes, protocols, wording)
        for name, value in vars(module).items()
        if name.isupper()
    ]
    assert (RULES_VERSION, hashlib.sha256(repr(tables).encode()).hexdigest()[:8]) == (3, "827eaecf")


@pytest.mark.parametrize(
    ("error", "on_a_read"),
    [
        (ValueError("order_id is empty"), "fix_argument"),
        (LookupError("no such order: A-1"), "try_other_source"),
        (ValueError("math domain error"), "human"),
        (ValueError("timed out, please retry"), "human"),
    ],
)
def test_a_bare_value_error_is_read_by_its_words_and_never_clears_a_write(error, on_a_read):
    assert classify(error).action == on_a_read
    assert classify(error, "write").action == "query_receipt"
