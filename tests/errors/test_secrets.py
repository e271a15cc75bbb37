import base64
import json
import random
import re
import socket
import traceback
from importlib import import_module
from urllib.parse import quote
from urllib.request import Request, urlopen

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from firstcause.projections.classification import classify, signal_of, split_error
from firstcause.projections.secrets.redaction import mask, redact, redact_text

SECRET = "Zq81LmXw03TbVr55NcKd"
# Each holds the secret where "§" stands. No whole key is written out, so that scanners stay quiet.
LEAKS = [
    "Authorization: Bearer §",
    "authorization: Basic §==",
    "Authorization: Custom §",
    "Proxy-Authorization: §",
    'Authorization: Digest username="ann", response="§"',
    "Authorization: AWS4-HMAC-SHA256 Credential=x/y, Signature=§",
    "sent bearer § twice",
    "Cookie: theme=dark; sid=§",
    "Set-Cookie: sid=§; HttpOnly",
    "X-Api-Key: §",
    "x-gateway-virtual-key: §",
    "session=§",
    "postgresql://ann:§@db/shop",
    "redis://:p@ss§@cache:6379",
    "amqp://ann:a/b§@queue",
    "https://§@git.example/x",
    "https://x.example/?page=2&token=§&next=1",
    "https://x.example/v1?key=§",
    "https://x.example/o?X-Amz-Signature=§",
    "host=db password=§ dbname=shop",
    "password=a&b;c'§",
    "Server=db;Pwd=§;",
    "export AWS_SECRET_ACCESS_KEY=§",
    "PGPASSWORD='two words §'",
    "client_secret: §",
    "api_key = '§'",
    "{'accessToken': '§'}",
    '{"password": "a \\" §"}',
    '{"api_keys": ["first-one", "§"]}',
    "[(b'x-api-key', b'§')]",
    '[{"name": "Authorization", "value": "§"}]',
    "<password>§</password>",
    '<input type="hidden" name="csrf_token" value="§">',
    "<INPUT value='a > §' required type=password>",
    "<input name=user[password] value=§>",
    '--b\r\nContent-Disposition: form-data; name="password"\r\n\r\n§\r\n--b--',
    'form-data; name="private_key"; filename="k"\nContent-Type: text/plain\n\nfirst\n§\n--b--',
    "Incorrect API key provided: §.",
    "invalid token §",
    "my password is §",
    "mysql --password §",
    "curl -u ann:§ https://x.example",
    "sk-§",
    "line one\nsk-ant-api03-§",
    "sk_live_§",
    "ghp_§0123456789abcdef",
    "xoxb-1234-§",
    "AIza§0123456789abcde",
    "fc_§§-_a",
    "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.§",
    "-----BEGIN RSA PRIVATE KEY-----\nMIIE\n§\n-----END RSA PRIVATE KEY-----",
    "https://hooks.slack.com/services/T0/B0/§",
    "Max retries exceeded with url: /services/T0000ABCD/B0000ABCD/§abcd (Caused by",
    "Max retries exceeded with url: /bot123456789:AAH§0123456789/sendMessage",
    "Command '['gh', '--token', '§']' returned non-zero exit status 1.",
    "Command '['curl', '-u', 'ann:§', 'https://x.example']' returned non-zero exit status 7.",
    "mysql -u root -p§ shop",
    "sshpass -p § ssh host",
    "redis-cli -h cache -a § ping",
    "docker login -u ann -p §",
    "ann:§@tcp(db:3306)/shop",
    "jdbc:oracle:thin:ann/§@db:1521:shop",
    "Server=db; Uid=ann; Pwd=§;",
    "PWD=§;UID=ann",
    "Server=db;Password={§};",
    "CREATE USER ann IDENTIFIED BY '§'",
    "get(url, auth=('ann', '§'))",
    "get(url, cookies={'sid': '§'})",
    "map[X-Api-Key:[§]]",
    "export MISTRAL_KEY=§",
    "REDIS_PASS='§'",
    "**Password:** §",
    "**API key**: `§`",
    "sk_§§",
]
FORMS = {
    "plain": lambda text: text,
    "in a sentence": lambda text: f"İ ß failed ({text} ) at 5",
    "in JSON": lambda text: json.dumps({"detail": text}),
    "in JSON twice": lambda text: json.dumps(json.dumps({"detail": text})),
    "URL-encoded": lambda text: quote(text, safe=""),
}
ORDINARY = [
    "<task-notification>risk-assessment-for-the-2024-quarter</task-notification>",
    "sk-learn-is-a-library-for-machine-learning",
    "max_tokens=4096, prompt_tokens: 12, next_page_token=CiAKGjBpNDd2Nmp2Zml2",
    "Invalid token: expired",
    "Unexpected token: identifier",
    "password: must be at least 8 characters",
    "The password is incorrect.",
    "Authorization: required from a manager",
    "cookie: chocolate chip",
    "the bearer of bad news has Basic understanding",
    "token = get_token(user); api_key=os.environ['KEY']; f(password=password)",
    "Authorization: Bearer $TOKEN",
    "http://localhost:8080/users?email=ann@example.com ssh://git@example.com/x",
    "fc_68b1f2a7c4d081a2b3c4d5e6f708192a3b4c5d6e7f8091a2b3 call_Zq81LmXw03TbVr55NcKd",
    "idempotency_key=7f3c2a10-9b1e-4c55-8a77-0d9e8f7a6b5c author: Ann1984 PWD=/home/ann",
    '["password", "email"]',
    "X-Idempotency-Key: 7f3c2a10-9b1e-4c55",
    "Bearer authentication failed for a Basic EconomyPLUSfare",
    "Failed to refresh access token: invalid_grant",
    "Error fetching secret: AccessDeniedException: not allowed",
    "reset_password: timeout",
    "SORT_KEY=created_at_2024 JIRA_PROJECT_KEY=OPS2 IDEMPOTENCY_KEY=Zq81LmXw03TbVr55NcKd",
    "docker run -p 8080:80 mysql -p3306:3306 x; mysql -u root -p shop; mysql --port 3306",
    "find /var/lib/mysql -print",
    "['psql', '--password', '--host', 'db']",
    "set `password=` to `x`, or f'password={password}'",
    "task_Zq81LmXw03TbVr55NcKdZq81LmXw03TbVr55NcKd",
]


@pytest.mark.parametrize("leak", LEAKS)
def test_a_credential_is_taken_out_in_every_form(leak):
    for form, written in FORMS.items():
        text = written(leak.replace("§", SECRET))
        for clean in (redact, mask):
            assert SECRET[4:16] not in clean(text), form
            assert clean(clean(text)) == clean(text), form


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_text_is_left_alone(text):
    assert redact_text(text) == mask(text) == text


@pytest.mark.parametrize("line", ["A_KEY=", "user_key 7\n", '"key-1234",', "%E4%B8%AD%20", '{"token":"Hi"},'])
def test_a_long_and_odd_text_loses_only_its_credential(line):
    odd = line * (2**19 // len(line))
    assert mask(f"{odd}\npassword={SECRET} end") == f"{odd}\npassword=[redacted] end"


def test_each_of_thousands_of_credentials_goes_and_so_does_one_that_another_hid():
    text = "".join(f"SERVICE_{n}_API_KEY={SECRET}{n}\n" for n in range(3000))
    clean = "".join(f"SERVICE_{n}_API_KEY=[redacted]\n" for n in range(3000))
    assert mask(text) == clean
    assert mask(f"{text}dapi{'0' * 32}ghp_{SECRET}") == f"{clean}[redacted][redacted]"


@pytest.mark.parametrize("line", ["a{}key=x ", "sk-", "token%253D{}%20"])
def test_a_text_of_nothing_but_candidates_is_hidden_whole(line):
    assert mask("".join(map(line.format, range(100_000)))) == "[redacted]"


def test_a_form_loses_only_the_values_of_its_secret_fields():
    page = (
        '<input name="user" value="bob"><input type="password" name="p" value="§">'
        '<input type="password" value=""><input type="submit" name="reset_password" value="Reset">'
    )
    part = '--b\r\nContent-Disposition: form-data; name="{}"\r\n\r\n{}\r\n'.format
    body = part("user", "bob") + part("api_key", "§") + part("page_token", "a1b2c3d4") + "--b--"
    for text in (page, body):
        for spelt in (text, json.dumps({"text": text}), f"sent {text.replace('§', '@').encode()}"):
            assert mask(re.sub(r"§|@|\\u00a7", "swordfish", spelt)) == re.sub(
                r"§|@|\\u00a7", "[redacted]", spelt
            )


def test_only_the_credential_goes():
    assert redact_text(f"using fct_{'0a' * 24}.") == "using [redacted]."
    assert redact_text("GET /a?token=abc&page=2 failed") == "GET /a?token=[redacted]&page=2 failed"
    assert redact_text("postgres://ann:pw@db/shop") == "postgres://ann:[redacted]@db/shop"
    assert redact_text("next=%2Fa%3Ftoken%3Dabc%26page%3D2") == "next=%2Fa%3Ftoken%3D[redacted]%26page%3D2"
    inner = json.loads(json.loads(redact_text(json.dumps(json.dumps({"password": "x y", "page": 2})))))
    assert inner == {"password": "[redacted]", "page": 2}


@pytest.mark.parametrize("client", ["httpx", "requests", "urllib"])
def test_a_key_that_was_read_with_its_line_break_is_not_quoted_back(client):
    headers = {"x-api-key": f"{SECRET}\n"}
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(Exception, match=SECRET) as raised:
            if client == "urllib":
                urlopen(Request(url, headers=headers), timeout=5)
            else:
                import_module(client).get(url, headers=headers, timeout=5)
    stored = split_error(signal_of(raised.value).model_dump(mode="json"))
    assert SECRET not in json.dumps(stored) + classify(raised.value).safe_message


def test_a_command_and_its_environment_are_read_as_data_too():
    call = {
        "argv": ["gh", "--token", SECRET, "--repo", "shop"],
        "env": {"GROQ_KEY": SECRET, "SORT_KEY": "id"},
    }
    clean = {
        "argv": ["gh", "--token", "[redacted]", "--repo", "shop"],
        "env": {"GROQ_KEY": "[redacted]", "SORT_KEY": "id"},
    }
    assert mask(call) == redact(call) == clean
    assert mask({"auth": ["ann", SECRET]}) == {"auth": ["ann", "[redacted]"]}


def test_signatures_and_blobs_are_left_alone():
    source = random.Random(1)
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        blobs = [{"signature": encode(source.randbytes(3000)).decode()} for _ in range(200)]
        assert mask(blobs) == redact(blobs) == blobs
    start = "EqQBCkgIBxABGAIiQJ3x0c1Lm9TbVr55NcKdZq81LmXw03"
    for chance in (f"{start}-sk-{SECRET}", f"{start}/AIza{SECRET}0123456789abcde/Q=="):
        assert mask(chance) == chance


def test_real_traces_that_hold_no_credential_are_shown_as_they_are(shared):
    readers = {".json": json.loads, ".jsonl": lambda text: text.splitlines(), ".yaml": yaml.safe_load}
    files = [file for file in shared.glob("data/*/*") if file.suffix in readers]
    traces = {file.name: readers[file.suffix](file.read_text()) for file in files}
    assert traces
    assert [name for name, trace in traces.items() if mask(trace) != trace] == []


def test_parameters_lose_their_credentials_and_keep_their_settings():
    schema = {
        "properties": {"password": {"type": "string", "title": "Password"}},
        "required": ["password", "id"],
    }
    settings = {
        "max_tokens": 9,
        "prompt_cache_key": "k1",
        "stop_token": "</s>",
        "api_key": None,
        "tools": [schema],
    }
    credentials = {
        "extra_headers": {"X-Api-Key": SECRET, "Helicone-Auth": SECRET, "cf-aig-authorization": SECRET},
        "headers": [["Cookie", SECRET], {"name": "authorization", "value": SECRET}, f"Api-Key: {SECRET}"],
        "rawHeaders": ["Host", "x.example", "Authorization", SECRET],
        "auth": ["ann", SECRET],
        "vertex_credentials": {"type": "service_account", "blob": SECRET},
        "mcp_servers": [{"authorization_token": SECRET}],
        f"sk-{SECRET}": 1,
        "raw": {"$bytes": base64.b64encode(f"\0token={SECRET}".encode()).decode()},
    }
    clean = redact(settings | credentials)
    assert {name: clean[name] for name in settings} == settings
    assert SECRET not in json.dumps(clean)
    assert base64.b64decode(clean["raw"]["$bytes"]) == b"\0token=[redacted]"
    assert redact(clean) == clean


def test_a_view_masks_a_password_but_not_a_word_that_is_called_a_token():
    shown = mask({"password": "swordfish", "logprobs": [{"token": "Hello"}], "auth": "none", "token": SECRET})
    assert shown == {
        "password": "[redacted]",
        "logprobs": [{"token": "Hello"}],
        "auth": "none",
        "token": "[redacted]",
    }


PIECES = [
    *"=:\"' \n&@/\\%,[>",
    "token",
    "password",
    "Cookie",
    "Bearer ",
    "://",
    "%3D",
    "sk-",
    "[redacted]",
    SECRET,
]


@settings(max_examples=800)
@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
def test_redacting_twice_changes_nothing_more(text):
    assert redact_text(redact_text(text)) == redact_text(text)


def python_trace():
    try:
        try:
            json.loads("{")
        except ValueError as error:
            raise ExceptionGroup("tasks", [RuntimeError("ledger is down")]) from error
    except ExceptionGroup:
        return traceback.format_exc()


@pytest.mark.parametrize(
    ("message", "hidden"),
    [
        (python_trace(), ".py"),
        (python_trace(), "raise "),
        (
            'Traceback (most recent call last):\n  File "a.py", line 1\n    pay(42)\nOSError: ledger is down',
            "pay",
        ),
        ('ledger is down Traceback (most recent call last): File "a.py", line 1, in pay', "a.py"),
        ("Error: ledger is down\n    at pay (/srv/pay.js:10:5)\n    at /srv/app.js:3:1", "/srv"),
        ("Error: ledger is down\\n    at pay (/srv/pay.js:10:5)", "/srv"),
        ("java.io.IOException: ledger is down\n\tat com.acme.Pay.run(Pay.java:7)\n\t... 3 more", "acme"),
        ("panic: ledger is down\n\ngoroutine 1 [running]:\nmain.pay(0x1)\n\t/srv/pay.go:8 +0x1d", "pay"),
        ("Error code: 500 - {'error': {'message': 'ledger is down', 'host': 'db-7'}}", "db-7"),
        ("502: <html><title>ledger is down</title><body>db-7</body></html>", "db-7"),
        ("ledger is down [type=value_error, input_value='4111', input_type=str]", "4111"),
        ("ledger is down\nDETAIL:  Key (email)=(ann@example.com) already exists.", "ann@"),
    ],
    ids=range(12),
)
def test_a_stack_a_body_or_a_value_in_a_message_is_restricted(message, hidden):
    shown, restricted = split_error({"message": message})
    for text in (classify({"message": message}).safe_message, shown["message"]):
        assert "ledger is down" in text
        assert hidden not in text
    assert restricted == {"stack": {"message": message}}


def test_a_safe_message_is_one_short_line_of_plain_text():
    text = classify({"message": "\x1b[31mno\x1b[0m\r\n\0way " + "x" * 100_000}).safe_message
    assert text.startswith("no way xxx")
    assert len(text) == 400


def test_no_part_of_a_classification_carries_a_credential():
    key = f"sk-{SECRET}"
    for name in ("code", "message", "exception", "provider", "sqlstate", "finish_reason", "stack", "body"):
        for signal in ({name: key}, {name: f"22 {key}", "phase": "arguments", "fields": [key]}):
            assert SECRET.lower() not in classify(signal).model_dump_json().lower(), name


def test_the_stack_and_body_of_a_cause_are_restricted_too():
    shown, restricted = split_error({"code": "x", "body": "b", "causes": [{"code": "y", "stack": "s"}]})
    assert shown == {"code": "x", "causes": [{"code": "y"}]}
    assert restricted == {"body": "b", "stack": {"causes.0.stack": "s"}}
