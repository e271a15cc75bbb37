"""A masked export confirms no guess at a credential that it leaves out."""

import json

import pytest

from firstcause import verify_export
from firstcause.eventstore.signals import Signal
from firstcause.projections.run.digests import call_fingerprint, error_fingerprint
from tests.support.story import called, event, refusal, run_started, said, started, succeeded

LOGIN = {"user": "bob", "password": "hunter2"}
ERROR = {"message": "cannot reach postgres://bob:hunter2@db/shop"}


@pytest.mark.parametrize(
    ("given", "digest_of_the_guess"),
    [
        (called("lookup", arguments=LOGIN), lambda key: call_fingerprint(key, "lookup", LOGIN)),
        (event("model.failed", error=ERROR), lambda key: error_fingerprint(key, Signal(**ERROR))),
    ],
    ids=["in arguments", "in an error"],
)
def test_no_salt_in_it_is_the_key_of_a_credentials_digest(sqlite_store, tmp_path, given, digest_of_the_guess):
    def confirms(export):
        salts = (json.loads(line).get("salt") for line in export.splitlines())
        return any(digest_of_the_guess(bytes.fromhex(salt)) in export for salt in salts if salt)

    sqlite_store.append("run", [run_started(), given])
    whole, masked = ("".join(sqlite_store.export(withhold_credentials=each)) for each in (False, True))
    assert (confirms(whole), confirms(masked)) == (True, False)
    (tmp_path / "masked.jsonl").write_text(masked)
    assert verify_export(tmp_path / "masked.jsonl", sqlite_store.seal()).ok


def has_its_key(store, run_id):
    return "salt" in json.loads(next(iter(store.export(run_id, withhold_credentials=True))))


def test_the_key_goes_if_only_a_spans_error_quoted_a_secret(sqlite_store):
    sqlite_store.append("run", [run_started(mode="observed"), started(name="lookup")])
    assert has_its_key(sqlite_store, "run")
    [span] = sqlite_store.append("run", event("x.span", error={"message": "cannot bind with hunter2"}))
    assert ("as_sent" in span.facts, has_its_key(sqlite_store, "run")) == (True, False)


def test_the_key_goes_if_only_an_inherited_write_has_the_credential(sqlite_store):
    store = sqlite_store
    log_in = started(name="refund", arguments=LOGIN)
    store.append("r", [run_started(), said(), log_in, succeeded()])
    store.fork("r", 0, "f")
    store.append("child", run_started(parent={"run_id": "f"}))
    assert refusal(store.append, "child", log_in).code == "call_settled"
    assert not has_its_key(store, "child")
