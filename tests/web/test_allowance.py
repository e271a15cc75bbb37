"""A page holds only so much content, and says what it left out."""

import random

import pytest

from firstcause.api.web import allowance
from firstcause.api.web.links import run_url
from firstcause.eventstore.scattered import SeqRange
from tests.support.service import Service
from tests.support.story import called, event, run_started, said, started, succeeded


def large_results(store, filler):
    story = [run_started(), said()]
    for number in range(4):
        call = f"c{number}"
        story += [called("lookup", call), started(call), succeeded(call, result=f"A-{number} {filler}")]
    asked = event("approval.requested") | {"tool_call_id": "pay"}
    store.append("large", [*story, called("refund", "pay", arguments={"order": "A-0"}), asked])


@pytest.mark.parametrize("filler", ["ab " * 30_000, random.Random(1).randbytes(45_000).hex()], ids=["a", "b"])
def test_large_events_past_the_allowance_are_named_and_not_held(db, person, monkeypatch, filler):
    monkeypatch.setattr(allowance, "LARGE_BYTES_A_PAGE", 200_000)
    with Service(db) as service:
        store, someone = service.local.acting_as("large", "agent"), person(at=service, tenant="large")
        large_results(store, filler)
        with store.database.reading() as connection:
            run = store.run_key(connection, "large")
            records = allowance.Allowance(connection).read([run], SeqRange(run).holds_event())
        assert [each.seq for each in records if not each.content] == [8, 5]
        page = someone.get(run_url("large")).text
        assert page.count("too large for this page") == 2 and "A-2 " in page and "A-1 " not in page
        assert "not found in the latest events" in someone.get("/ui/inbox").text
