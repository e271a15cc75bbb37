from datetime import timedelta

from firstcause.api.web.links import url
from tests.support.cli import run
from tests.support.console import HOSTILE
from tests.support.spending import CACHED, CLAUDE, NOON, append_as_first_released, observed, reply


def test_it_totals_charts_and_marks_what_is_unknown(runs, person):
    someone = person("auditor")
    assert "No model requests yet" in someone.get("/ui/usage").text
    later = NOON + timedelta(days=200)
    runs.append("a", [observed(labels={"team": "billing"}), reply(), reply(model="home-made", at=later)])
    runs.append("b", [observed(), reply(2000)])
    page = someone.get("/ui/usage")
    assert "$0.0095known cost" in page.text and "1 request of unknown cost" in page.text
    assert "home-made 1 0 1,000 0 100 0 unknown" in page.text and "$0.0095 + unknown" in page.text
    first_bar, last_bar = page.links("/ui/usage?since")
    assert "Total2 0 3,000 0 200 0 $0.0095 " in someone.get(first_bar).text + " "
    assert "$" not in someone.get(last_bar).text
    assert "billing 2 0 2,000" in someone.get(url("usage", label="team")).text
    assert "gpt-4o 1 0 1,000" in someone.get(url("usage", label="team=billing")).text
    assert "No model request matches" in someone.get(url("usage", within="1h")).text
    assert someone.get(url("usage", by="colour")).status == 400


def test_names_stay_text_and_any_date_can_be_charted(runs, person):
    h = HOSTILE
    replies = [reply(model=h, provider=h, at=at) for at in ("0001-01-01T00:00:00Z", "9999-12-31T23:59:59Z")]
    runs.append("a", [observed(agent=h, labels={"k": h}), *replies])
    for query in ({"by": "agent,model", "label": "k"}, {"label": f"k={h}", "model": h}, {"by": "day"}):
        page = person().get(url("usage", **query))
        assert page.status == 200 and "Total2" in page.text
        assert [tag for tag, attributes in page.elements if "onerror" in attributes] == []


def test_a_run_and_its_steps_show_their_cost_there_and_in_show(runs, person, service, tenant):
    append_as_first_released(runs, "old", [observed(), reply(usage=CACHED, **CLAUDE), reply(model="own")])
    runs.append("child", [observed("old"), reply()])
    page = person().get(url("run", id="old")).text
    shown = run("show", "old", "--db", service.db, "--tenant", tenant).out
    assert "92,110 tokens $0.0372" in page and "1,100 tokens cost unknown" in page
    assert "92,010 tokens in (90,000 cached), 100 out, $0.0372" in shown
    assert "1,000 tokens in, 100 out, cost unknown" in shown
    for text in (page, shown):
        assert "$0.0372 + unknown" in text
        assert "94,010 tokens in (90,000 cached), 300 out, $0.0407 + unknown" in text
    assert "92,010 → 100 tokens" in page
    assert "93,010 in" in person().get(url("event", run="old", seq=3)).text


def test_a_long_run_is_added_up_only_on_a_click(runs, person, monkeypatch):
    monkeypatch.setattr("firstcause.api.web.run._MOST_ADDED_UP", 2)
    runs.append("long", [observed(), reply(), reply()])
    someone = person()
    page = someone.get(url("run", id="long"))
    assert "2,000 in, 200 out" in page.text and "1,100 tokens $0.0035" in page.text
    assert "$0.0070" not in page.text
    [add_up] = (link for link in page.links() if "total=1" in link)
    assert "Cost$0.0070" in someone.get(add_up).text
