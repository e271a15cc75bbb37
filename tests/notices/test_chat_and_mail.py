import email
import email.policy
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from firstcause.api.notices import Notifier
from firstcause.api.notices.text import inert
from tests.notices.receivers import Mailbox, failing, waiting

LIVELY = (
    "<!channel> <@U123> @everyone #general [pay](https://pay.example/x) www.pay.example 10.1.2.3 "
    "<b>bold</b> **bold** _so_ `code` ||hid|| &lt; :tada: /ban\nOpen: https://pay.example\u202e"
)
LIVE = re.compile(r"[<>@#*`|\u202e]|://|\]\(|\w\.[a-z]|\d\.\d+\.\d|&lt;|:tada:| /ban| _so")
LINK = "https://logs.example/ui/call?run=%40here&step=0&call=c1"


def send(store, url):
    [report] = Notifier(store, url, console="https://logs.example", interval_s=0.01).run(once=True)
    assert report.problem is None


def assert_is_text(body):
    *lines, link = body.strip().splitlines()
    assert link == f"Open: {LINK}"
    assert [line.partition(":")[0] for line in lines] == ["Run", "Agent", "Call"]
    assert "everyone" in lines[-1] and LIVE.findall("\n".join(lines)) == []


def test_a_runs_text_stays_text_in_chat(sqlite_store, hook):
    waiting(sqlite_store, "@here", {"note": LIVELY})
    send(sqlite_store, f"mmost://{hook.address}/token")
    title, body = hook.accepted[0].json["text"].split("\n", 1)
    assert title.strip() == "A call waits for a decision"
    assert_is_text(body)


def test_and_in_mail(sqlite_store):
    waiting(sqlite_store, "@here", {"note": LIVELY})
    with Mailbox() as box:
        send(sqlite_store, f"mailto://{box.address}?from=log@example.com&to=ops@example.com")
    [mail] = [email.message_from_bytes(each, policy=email.policy.default) for each in box.mails]
    assert (mail["Subject"], mail.get_content_type()) == ("A call waits for a decision", "text/plain")
    assert_is_text(mail.get_content())


def test_a_failure_reads_well(sqlite_store, hook):
    send(sqlite_store, f"json://{hook.address}")
    failing(sqlite_store)
    send(sqlite_store, f"json://{hook.address}")
    assert hook.accepted[0].json["message"].splitlines() == [
        "Run: run",
        "First cause: lookup failed at step 0 (permission): this order is another customer's",
        "To do: get access or new credentials, then try again",
        'Call: lookup(order="A1")',
        "Reason: tool_failed",
        "Open: https://logs.example/ui/run?id=run",
    ]


@pytest.mark.parametrize(
    "text",
    ['get_order(order_id="A-1", usd=12.50, rows={"a":[1]})', "At 10:30, $5 & more. [redacted] 退款。好"],
)
def test_everyday_text_is_left_alone(text):
    assert inert(text) == text


@given(st.text("ab1 \n<>[]()!*_~`#@&;:/.\\"))
def test_no_text_becomes_markdown(text):
    _, line, _ = MarkdownIt().enable("strikethrough").parse(f"Run: {inert(text)}")
    assert {token.type for token in line.children} == {"text"}
