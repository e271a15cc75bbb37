import hashlib

import psycopg
import pytest
from hypothesis import given
from hypothesis import strategies as st

from firstcause.eventstore import bodies
from firstcause.eventstore.postgres_session import literals


@given(st.binary() | st.text().map(lambda text: (text * 30).encode()))
def test_a_body_gives_back_its_text_and_digest(text):
    body = bodies.new_body(text)
    assert (bodies.text_of(body.stored), bodies.digest_of(body.stored)) == (text, body.digest)
    assert len(body.stored) <= 1 + bodies.SALT_BYTES + len(text)


def test_the_dictionary_that_stored_bodies_need_has_not_changed():
    assert hashlib.sha256(bodies.DICTIONARY).hexdigest()[:16] == "5fa448653ab053f4"


@pytest.mark.parametrize("conforming", ["on", "off"])
def test_postgresql_reads_each_literal_as_the_value_that_it_was(postgres_db, conforming):
    texts = st.text(st.sampled_from("'\\%s$;-/*\"\n x0é日") | st.characters(codec="utf-8", min_codepoint=1))
    with psycopg.connect(postgres_db, autocommit=True, client_encoding="utf8") as connection:
        connection.execute(f"SET standard_conforming_strings = {conforming}")

        @given(st.tuples(texts, st.binary(), st.integers(-(2**63), 2**63 - 1), st.booleans(), st.none()))
        def check(values):
            statement = "SELECT {}::text, {}::bytea, {}, {}, {}".format(*literals(values))
            assert connection.execute(statement.encode()).fetchone() == values

        check()


def test_a_nul_never_cuts_a_statement_short():
    with pytest.raises(psycopg.DataError):
        literals(["a\0b"])
