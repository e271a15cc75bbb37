import fcntl

import firstcause
from tests import test_docs
from tests.support.programs import require_program


def test_the_commands_of_the_service_guide_work_on_postgresql(postgres_db, tmp_path, monkeypatch):
    require_program("curl")
    require_program("openssl")
    monkeypatch.setenv("FIRSTCAUSE_DB", postgres_db)
    with open(test_docs.__file__) as ports:
        fcntl.flock(ports, fcntl.LOCK_EX)
        status, output = test_docs.run_examples(test_docs.ROOT / "docs/guides/service.md", tmp_path)
    assert status == 0, output
    with firstcause.open(postgres_db) as store:
        assert [event.recorded_by for event in store.events("first")] == ["refund-agent"] * 2
