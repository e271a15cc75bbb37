"""Faults to plant in the store's rules. A test that still passes with one does not guard that rule."""

from firstcause import Refused
from firstcause.api.local import resends
from firstcause.projections.run import rules
from firstcause.projections.run.calls import Calls
from firstcause.projections.run.state import RunState

_check_start = rules.check_start


def _nothing(*_):
    return None


def _start_despite(code, applies=lambda call: True):
    def check_start(state, call, *more):
        try:
            _check_start(state, call, *more)
        except Refused as refused:
            if not (refused.code == code and applies(call)):
                raise

    return rules, "check_start", check_start


def _request_despite_a_write_in_doubt(state, now):
    rules.check_running(state, now)
    rules.check_all_decided(state)


FAULTS = {
    "open duplicates are not seen": (Calls, "open_duplicates", lambda *_: iter(())),
    "a write in doubt starts again": _start_despite("outcome_unknown", lambda call: call.outcome_unknown),
    "a settled call starts again": _start_despite("call_settled"),
    "a call starts without its approval": _start_despite(
        "decision_required", lambda call: call.tool == "wire"
    ),
    "a repeat of a success needs no decision": (RunState, "earlier_success", _nothing),
    "archived successes are forgotten": (Calls, "_archived_claim", _nothing),
    "a resent start always gets leave": (resends, "_must_be_judged_again", _nothing),
    "the epoch is not checked": (rules, "check_epoch", _nothing),
    "a missing decision holds nothing up": (rules, "check_all_decided", _nothing),
    "a stopped run takes new work": (rules, "check_running", _nothing),
    "the model is asked past a write in doubt": (
        rules,
        "check_model_request",
        _request_despite_a_write_in_doubt,
    ),
}
