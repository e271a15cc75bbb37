from contextlib import closing

from benchmarks import page, report, work
from benchmarks.__main__ import PARTS
from benchmarks.contenders.ours import Firstcause
from benchmarks.figures import Figures, Setting, Table, Target
from benchmarks.parts import features
from benchmarks.places import SQLITE, Places
from docs import markers


def test_the_page_holds_the_figures_of_the_last_run():
    stale = "run `python -m benchmarks --render`"
    assert report.PAGE.read_text(encoding="utf-8") == report.current_page(), stale


def test_each_part_is_on_the_page_or_named_as_left_out():
    text = report.PAGE.read_text(encoding="utf-8")
    assert [part for part in PARTS if part not in markers.names_in(text) and f"`{part}`" not in text] == []


def test_each_summary_finds_its_figures():
    parts = report.last_figures()
    assert [
        each for each in page.SUMMARIES if not page.figures_of(each, parts[each.part].table, SQLITE)
    ] == []


def test_a_peer_is_ahead_only_if_it_is_better_and_the_floor_is_no_peer():
    rows = {"firstcause": 100, "raw driver": 300, "eventsourcing": 50, "DBOS": 200, "LangGraph": 400}
    figures = Figures(table=Table(subject="", rows={name: {"here": value} for name, value in rows.items()}))
    assert page.ahead({"writers": figures}) == "- Appending, here: LangGraph 4.00×; DBOS 2.00×."
    assert page.ahead({"long_run": figures}) == "- A long run, here: eventsourcing 2.00×."


def test_a_target_that_was_missed_is_marked_so():
    rows = [
        Target(measure="m", database="d", ratio=ratio, bound=bound, goal=1.5)
        for bound in ("at least", "at most")
        for ratio in (1.4, 1.6)
    ]
    marks = [line.split("|")[-2].strip() for line in report.targets(rows).splitlines()[2:]]
    assert marks == ["**no**", "yes", "yes", "**no**"]


def test_the_measured_work_is_a_guarded_run_that_gives_back_every_result(tmp_path):
    steps = work.some_steps(20)
    with closing(Firstcause(str(tmp_path / "runs.db"))) as ours:
        ours.write("run", steps)
        state, messages = ours.store.state("run"), ours.store.transcript("run")["messages"]
    assert (state.mode, state.seq) == ("guarded", 3 + 4 * len(steps))
    assert [message["content"] for message in messages[2::2]] == [step.result for step in steps]


def test_each_feature_is_timed_through_each_interface_that_offers_it():
    with Places() as places:
        figures = features.measure(Setting(places, [SQLITE], scale=0.01, only=[]))
    timed = {name.removeprefix("fork: ") for name in figures.details.rows if name.startswith("fork: ")}
    assert timed == {"library", "async", "HTTP", "command line", "console"}
    assert {tuple(row) for row in figures.details.rows.values()} == {("SQLite, small", "SQLite, large")}
    assert {tuple(row) for row in figures.table.rows.values()} == {
        (SQLITE, "Growth", "Slowest other interface")
    }
