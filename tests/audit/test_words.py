"""What a typed text finds. These rules are the same on every database."""

import hashlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firstcause.projections.indexes.search import words
from firstcause.projections.indexes.search.terms import Digester, digests_of
from firstcause.projections.indexes.search.words import Phrase, Words, terms_in

# What is typed, a text, and the part of it that is found.
FOUND = [
    ("a-1", "Refund order A-1.", "A-1"),
    ("A-1", "order A\u20111 is late", "A\u20111"),
    ("order A-1", '{"order": "A-1"}', 'order": "A-1'),
    ("#W123", "W1234 and #w123!", "w123"),
    ("mia.li@example.com", "<Mia.Li@Example.com>", "Mia.Li@Example.com"),
    ("example.com", "mia@example.com", "example.com"),
    ("mia li", "user mia_li_3668", "mia_li"),
    ("49.99", "$49.99", "49.99"),
    ("STRASSE", "Die Straße hier", "Straße"),
    ("οδός", "ΟΔΟΣ 5", "ΟΔΟΣ"),
    ("istanbul", "to İSTANBUL", "İSTANBUL"),
    ("ISPARTA", "\u0131sparta", "\u0131sparta"),
    ("ВОЗВРАТ", "нужен возврат", "возврат"),
    ("caf\u00e9", "ﬁne cafe\u0301 here", "cafe\u0301"),
    ("A-1", "注文\uff21\uff0d\uff11です", "\uff21\uff0d\uff11"),
    ("退款", "请给订单A-1退款。", "退款"),
    ("退", "请退款", "退"),
    ("订单A-1", "订单 A-1 已退款", "订单 A-1"),
    ("キャンセル", "注文をｷｬﾝｾﾙします", "ｷｬﾝｾﾙ"),
    ("คืนเงิน", "ขอคืนเงินสำหรับคำสั่งซื้อ", "คืนเงิน"),
    ("คำสั่งซื้อ", "ขอคืนเงินสำหรับคำสั่งซื้อ", "คำสั่งซื้อ"),
    ("A-1", "เลขที่A-1", "A-1"),
    ("주문", "내 주문을 취소", "주문"),
    ("वापसी", "धन वापसी चाहिए", "वापसी"),
    ("كتب", "هو كَتَب", "كَتَب"),
    ("acme", "Acme™ pens", "Acme"),
    ("👍", "good👍", "👍"),
    ('"paid" OR NEAR(x*', "paid or near x", "paid or near x"),
    ("a a-1", "a a a-1", "a a-1"),
    ("2378156", "order #W2378156.", "2378156"),
    ("declined", "raised PaymentDeclinedError", "Declined"),
    ("http", "an HTTPError", "HTTP"),
]
NOT_FOUND = [
    ("A-1", "A-10, BA-1, a 1 and A.1"),
    ("W123", "#W1234"),
    ("fund", "refund funds"),
    ("blue whale", "a whale is blue, a blue big whale"),
    ("blue whale", "bluewhale blue"),
    ("退款", "款退 退。款"),
    ("かき", "かぎ"),
    ("주무", "주문"),
    ("ปา", "ป่า"),
    ("कम", "काम कमी"),
    ("म", "काम"),
    ("*", "a * b"),
    ("237815", "#W2378156"),
    ("1", "A1"),
    ("the", "call_9xThe3"),
]


@pytest.mark.parametrize(("typed", "text", "part"), FOUND)
def test_it_is_found_and_the_index_has_its_terms(typed, text, part):
    phrase = Phrase(typed)
    assert text[slice(*phrase.find(text))] == part
    assert phrase.terms and phrase.terms <= terms_in(text)


@pytest.mark.parametrize(("typed", "text"), NOT_FOUND)
def test_it_is_not_found(typed, text):
    assert Phrase(typed).find(text) is None


def test_an_identifier_is_looked_up_whole_however_common_its_parts_are():
    assert Phrase("order A-1").terms == {"order", "a-1"}


def test_what_spaces_set_apart_is_found_in_any_order_and_best_as_it_was_typed():
    text = "Mia wants a refund for order A-1. The refund A-1 is paid. 请退款"
    for typed, part in [("A-1 refund mia", "refund"), ("refund a-1", "refund A-1"), ("退款 * mia", "Mia")]:
        assert text[slice(*Words(typed).find(text))] == part and Words(typed).terms <= terms_in(text)
    assert [Words(typed).find(text) for typed in ("refund A-10", "1-A mia", "款退 mia", "* ?")] == [None] * 4


TEXTS = st.text("aB1 -_.,ßİ退款ก\u0e48\u0e33क\u093e주が\u0301\u200b👍", max_size=12) | st.text(max_size=12)


@given(TEXTS, TEXTS, TEXTS)
def test_the_index_never_hides_a_match(before, typed, after):
    phrase = Phrase(typed)
    assert not phrase.terms or phrase.find(f"{before} {typed} {after}")
    for text in (before + typed + after, after):
        assert not phrase.find(text) or phrase.terms <= terms_in(text)


@given(TEXTS, TEXTS)
def test_chunks_have_the_terms_of_the_whole(first, second):
    for text in (first + second, f"{first}={second}"):
        assert Digester("t").of_event(text, []) == digests_of("t", terms_in(text))


def test_a_long_text_has_the_same_terms_wherever_it_is_cut(monkeypatch):
    text = " ".join(text for _, text, _ in FOUND)
    whole = terms_in(text)
    for size in range(1, 30):
        monkeypatch.setattr(words, "_CHARACTERS_AT_ONCE", size)
        assert terms_in(text) == whole
        assert Digester("t").of_event(text, []) == digests_of("t", whole)


def test_what_is_stored_changes_only_with_a_migration_that_empties_the_index():
    digests = digests_of("default", terms_in(" ".join(text for _, text, _ in FOUND)))
    assert hashlib.sha256(digests).hexdigest()[:16] == "31815b589574ce7e"
