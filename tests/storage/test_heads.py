from tests.support.story import run_started, said


def test_a_writer_remembers_an_observed_run_only_once_it_goes_on(sqlite_store):
    for run_id in ("imported", "streamed"):
        sqlite_store.observe(run_id, [run_started(mode="observed"), said()])
    sqlite_store.observe("streamed", said())
    sqlite_store.append("guarded", run_started())
    slots = sqlite_store.writer._slots
    assert [run_id for (_, run_id), slot in slots.items() if slot.head] == ["streamed", "guarded"]
