"""JSON that is held in a string loses what the same object would."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firstcause import Tool
from firstcause.projections.classification import classify, split_error
from firstcause.projections.secrets.redaction import credentials_in, mask, redact
from tests.support.cli import run

SECRET = "Zq81LmXw03TbVr55NcKd"
OBJECTS = [
    {"auth": ["bob", SECRET]},
    {"secrets": {"db": SECRET, "type": "vault"}},
    {"password": {"new": SECRET}, "passcode": 4711},
    {"env": [{"value": SECRET, "name": "DB_PASSWORD"}]},
    {"Name": "/prod/db/password", "Type": "SecureString", "Value": SECRET},
    {"rawHeaders": ["Host", "x.example", "Authorization", SECRET]},
    [1.5, None, {"request": f"GET /\nCookie: sid={SECRET}", "né": 'it\'s "so"'}],
]
FORMS = {
    "JSON": json.dumps,
    "indented": lambda value: json.dumps(value, indent=2, ensure_ascii=False),
    "compact": lambda value: json.dumps(value, separators=(",", ":")),
    "twice": lambda value: json.dumps(json.dumps(value)),
    "in an MCP result": lambda value: json.dumps({"content": [{"text": json.dumps(value)}]}),
    "in a sentence": lambda value: f"it's [not] sent: {json.dumps(value)} (400)",
    "quoted in a sentence": lambda value: f"sent body={json.dumps(json.dumps(value))} twice",
    "as Python prints it": lambda value: f"Error code: 400 - {value!r}",
    "in Python's object": lambda value: f"Function(arguments={json.dumps(value)!r}, name='t')",
    "as lines": lambda value: f'{{"n": 1}}\n{json.dumps(value)}\n',
    "cut off": lambda value: json.dumps([value, "the rest"])[:-4],
}


@pytest.mark.parametrize("form", FORMS)
def test_it_loses_what_the_object_loses_and_nothing_else_changes(form):
    for value in OBJECTS:
        for clean in (mask, redact):
            text = clean(FORMS[form](value))
            assert SECRET not in text
            assert clean(text) == text
            if "Python" not in form:
                assert text == FORMS[form](clean(value))


NAMES = st.sampled_from(
    ["password", "secrets", "auth", "name", "value", "headers", "properties", "a", "token"]
)
VALUES = st.recursive(
    st.sampled_from([SECRET, "password", "--token", "two words", "", 7, 1.5, None, True]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=10,
)


@settings(max_examples=500)
@given(st.dictionaries(NAMES, VALUES))
def test_whatever_the_object_hides_the_text_hides(value):
    for clean in (mask, redact):
        read = json.loads(clean(json.dumps(value)))
        assert clean(read) == read
        assert json.dumps(read).count(SECRET) <= json.dumps(clean(value)).count(SECRET)


@pytest.mark.parametrize(
    "text",
    [
        '{ "key" : 1.10, "key":1e400,\t"author": "\\u00e9\\/", "n": 123456789012345678901234567890 }',
        '{"properties": {"password": {"type": "string", "title": "Password"}}, "required": ["password"]}',
        "{'key': b'\\xff', 'tokens': (1, 2), 'set': {'a', 'b', 'c'}}]] {\"key",
    ],
)
def test_text_without_a_secret_comes_back_as_it_was(text):
    assert mask(text) == redact(text) == text


def test_repeated_keys_escaped_names_and_odd_numbers_hide_nothing_and_stay():
    text = '{"secr\\u0065ts" : {"a": "§"}, "secrets": {"b": "§"}, "secrets": 1.10}'
    assert mask(text.replace("§", SECRET)) == text.replace("§", "[redacted]")
    text = "Login(at=now(), secrets={'db': '§'})"
    assert mask(text.replace("§", SECRET)) == text.replace("§", "[redacted]")


def test_what_is_nested_too_deep_to_read_is_hidden():
    text = json.dumps(OBJECTS[1])
    assert SECRET not in mask("[" * 5000 + text)
    for _ in range(12):
        text = json.dumps([text])
    assert SECRET not in mask(text)


def test_an_error_loses_it_before_it_is_stored():
    error = {"message": f"refused {OBJECTS[1]}", "body": json.dumps(OBJECTS[0])}
    assert SECRET not in str(split_error(error)) + classify(error).model_dump_json()


def test_no_view_shows_a_secret_in_the_arguments_that_openai_sends(sqlite_store):
    store, heard = sqlite_store, []
    function = {"name": "t", "arguments": json.dumps(OBJECTS[1])}
    message = {"role": "assistant", "tool_calls": [{"id": "c1", "type": "function", "function": function}]}
    tool = Tool(lambda secrets: json.dumps({"secrets": secrets}), name="t", effect="read")
    with store.start("run", tools=[tool], message="Go", on_event=heard.append) as recorded:
        recorded.ask(lambda **_: {"choices": [{"finish_reason": "tool_calls", "message": message}]})
        recorded.run_tools()
    commands = [
        "show run --full",
        "events --run run --json",
        "export --format csv",
        "export --withhold-credentials",
    ]
    views = [run(*command.split(), "--db", str(store.database.path)).out for command in commands]
    views += map(str, [heard, list(store.events("run")), list(store.tail(follow=False))])
    assert [view for view in views if "[redacted]" not in view and '"withheld"' not in view] == []
    assert [view for view in views if SECRET in view] == []
    assert SECRET in str(store.transcript("run"))


PLAIN = [{"id": number, "key": "two words", "tags": [[], "it's\n"]} for number in range(120)]
DISGUISED = [
    r'{"secr\u0065ts": {"db": "§"}}',
    r'"https:\/\/discord.com\/api\/webhooks\/1234567890123456\/§§"',
    r'"curl -u\u0020bob:§"',
    r'"curl -u \"bob:§\""',
    r'"{\"passw\\u006frd\": [\"a\", \"§\"]}"',
]


@pytest.mark.parametrize("form", FORMS)
def test_among_many_plain_values_it_loses_the_same(form):
    fields = {f"field{number}": SECRET[:4] for number in range(400)}
    long = [
        {"secrets": [SECRET] * 400},
        {"auth": ["bob", *[SECRET] * 400]},
        {"passcode": [4711] * 1000},
        {"value": SECRET, **fields, "name": "DB_PASSWORD"},
        {**fields, "Value": SECRET, "a": 1, "Name": "DB_PASSWORD"},
        {"rawHeaders": ["Host", "x.example"] * 300 + ["Authorization", SECRET, "Host", "x.example"]},
        ["mysql", "--password", SECRET, *["word"] * 1000],
    ]
    for value in [[*PLAIN, each, *PLAIN] for each in OBJECTS] + long:
        for clean in (mask, redact):
            text = clean(FORMS[form](value))
            assert SECRET not in text
            if "Python" not in form:
                assert text == FORMS[form](clean(value))


@settings(max_examples=100)
@given(VALUES, st.sampled_from([json.dumps, repr]))
def test_plain_neighbours_change_nothing(value, written):
    before, text = f"[{written(PLAIN)}, ", written([{"token": "1"}, value, value, 0])
    for clean in (mask, redact):
        assert clean(before + text + "]") == before + clean(text) + "]"


@pytest.mark.parametrize("item", DISGUISED)
def test_escapes_hide_nothing_among_many_plain_values(item):
    plain = json.dumps(PLAIN)[1:-1]
    text = mask(f"[{plain}, {item.replace('§', SECRET)}, {plain}]")
    assert SECRET not in text
    assert text.count(plain) == 2


@pytest.mark.parametrize("item", ['{"a":1},', "[],", '"a\\n",', '"{\\"key\\":\\"a\\"}",', '{"a":1}\n'])
def test_a_mebibyte_of_small_values_loses_only_its_secret(item):
    text = "[" + item * (2**20 // len(item)) + '{"secrets":{"db":"§"}}]'
    assert mask(text.replace("§", SECRET)) == text.replace("§", "[redacted]")


def test_what_would_take_too_long_to_read_is_hidden_and_its_secrets_are_still_known():
    text = json.dumps([{"passcode": 1}] * 30_000 + [OBJECTS[1]])
    assert mask(text) == "[redacted]"
    assert SECRET in credentials_in(text)
