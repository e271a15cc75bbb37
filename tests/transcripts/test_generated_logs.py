import copy
import random

import pytest

from firstcause.projections.providers import FORMATS
from firstcause.projections.transcripts import build_transcript
from firstcause.recorder.replica import Replica
from tests.support.provider_rules import check
from tests.transcripts.logs import Log, call
from tests.transcripts.test_providers import IMAGES, RAW

IDS = ["c1", "c1_2", "s:1", "s_1", "é", "x" * 200]
CONTENTS = ["Hi", "", " \n", None, 7, {"a": 1}, [], ["a", {"b": 2}], *([image] for image in IMAGES.values())]
ARGUMENTS = [{}, "", "{", "[1]", 3, '{"a": 1}']


def generated(seed):
    """Any events in any order: the log, how many calls each step has, and the results that must show."""
    pick = random.Random(seed).choice
    log, ids_by_step, successes = Log(pick(["guarded", "observed"])), [], {}
    for number in range(pick(range(1, 40))):
        id, step = pick(IDS), pick(range(log.step + 2))
        where = {"step": step, "late": pick([False, False, True])}
        match pick(range(10)):
            case 0:
                pick([log.user, log.user, log.system])(pick(CONTENTS))
            case 1 | 2:
                names = ["refund", "lookup", "delete", "pay.now"]
                calls = [call(pick(IDS), pick(names), pick(ARGUMENTS)) for _ in range(pick(range(4)))]
                log.reply(*calls, content=pick(CONTENTS), raw=pick([None, None, "odd", [3], *RAW.values()]))
                ids_by_step.append([each["id"] for each in calls])
            case 3:
                log.started(id, envelope=where)
            case 4 | 5:
                log.succeeded(f"result {number}", id, envelope=where)
                if step <= log.step and ids_by_step[step].count(id) == 1:
                    successes.setdefault((step, id), f"result {number}")
            case 6:
                log.failed("Failed", id, unknown=pick([True, False]), envelope=where)
            case 7:
                outcome = pick(["applied", "not_applied"])
                log.add("receipt.checked", id, where, outcome=outcome, result=pick(CONTENTS))
            case 8:
                log.add("decision.recorded", id, where, decision=pick(["approve", "reject", "supply"]))
            case 9:
                log.add("model.failed").classified(action="regenerate_with_schema", fields=["a"])
    return log, [len(ids) for ids in ids_by_step], list(successes.values())


@pytest.mark.parametrize("format", FORMATS)
def test_any_log_gives_a_valid_transcript_with_one_result_for_each_call(format):
    for seed in range(300):
        log, counts, successes = generated(seed)
        before = copy.deepcopy(log.events)
        results = check(build_transcript(log.events, format), format)
        assert len(results) == sum(counts), seed
        assert all(results.count(success) == 1 for success in successes), seed
        assert len(check(build_transcript(log.events, format, last_steps=2), format)) >= sum(counts[-2:]), (
            seed
        )
        assert log.events == before, seed


@pytest.mark.parametrize("format", FORMATS)
def test_a_new_step_leaves_the_earlier_ones_as_they_were(format):
    """Providers cache a prompt by its beginning."""
    log = Log().user()
    for id in IDS * 3:
        [earlier] = log.transcript(format).values()
        [later] = log.reply(call(id)).succeeded("paid", id).transcript(format).values()
        assert later[: len(earlier)] == earlier


@pytest.mark.parametrize("format", FORMATS)
def test_a_growing_transcript_is_the_whole_one_whatever_its_reader_did_to_the_last(format):
    for seed in range(150):
        events = generated(seed)[0].events
        replica = Replica("r")
        for count, event in enumerate(events if events[0].data.get("mode") != "observed" else (), 1):
            replica.add(event)
            fields = replica.transcript.fields(format)
            assert fields == build_transcript(events[:count], format), (seed, count)
            for items in fields.values():
                if isinstance(items, list) and items:
                    random.Random(seed + count).choice(items).clear()
                    items.append("mine")
