import pytest

from firstcause.eventstore.errors import Refused
from tests.support.story import run_started, said
from tests.support.tampering import sql


def test_a_feed_whose_end_is_damaged_is_refused_and_not_tried_for_ever(store):
    store.append("run", run_started())
    assert len(list(store.tail(follow=False))) == 1
    sql(store, "UPDATE feed SET last_seq = 0")
    store.append("run", said())
    with pytest.raises(Refused, match="the table feed is damaged"):
        list(store.tail(follow=False))
