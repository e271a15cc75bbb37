"""Links each error to the one it follows from, on the strongest evidence there is. Time alone is none."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from typing import Any, get_args

from firstcause.eventstore import codec
from firstcause.projections.causes.failures import CallContent, Failure, Reason, data_of
from firstcause.projections.causes.history import ErrorHistory

Evidence = Iterator[tuple[Failure | None, Reason]]

# These say nothing of the values that a call was given.
_BLIND_TO_VALUES = ("rate_limit", "quota", "cancelled")
_IDENTIFYING_FIELDS = ("code", "http_status", "exception", "grpc_status", "jsonrpc_code", "sqlstate")


def link(history: ErrorHistory) -> None:
    """Sets `cause` and `reason` on each error that is a cascade. The links never form a cycle."""
    _Linker(history).link_all()


class _Earliest:
    """For each key, the earliest error that may be blamed for a later one.

    An error that was recovered in the end is blamed only for another such error, from before its recovery.
    """

    def __init__(self) -> None:
        self.lasting: dict[Hashable, Failure] = {}
        self.passing: dict[Hashable, deque[Failure]] = {}

    def add(self, key: Hashable, failure: Failure) -> None:
        if failure.recovered:
            self.passing.setdefault(key, deque()).append(failure)
        else:
            self.lasting.setdefault(key, failure)

    def blame(self, key: Hashable, effect: Failure) -> Failure | None:
        lasting = self.lasting.get(key)
        passing = self.passing.get(key) if effect.recovered else None
        while passing and passing[0].recovered_before(effect):
            passing.popleft()
        return passing[0] if passing and (lasting is None or passing[0].seq < lasting.seq) else lasting


class _Newest:
    """For each key, the newest error that is not recovered yet."""

    def __init__(self) -> None:
        self.stacks: defaultdict[Hashable, list[Failure]] = defaultdict(list)

    def add(self, key: Hashable, failure: Failure) -> None:
        self.stacks[key].append(failure)

    def blame(self, key: Hashable, effect: Failure) -> Failure | None:
        stack = self.stacks.get(key)
        while stack and stack[-1].recovered_before(effect):
            stack.pop()
        return stack[-1] if stack else None


class _Linker:
    def __init__(self, history: ErrorHistory) -> None:
        self.history = history
        self.earliest = _Earliest()
        self.newest = _Newest()
        self.above: dict[Failure, Failure] = {}
        self.carried: dict[CallContent, list[str]] = {}
        self.bad_values: set[str] = set()
        # An event that is no error passes on the cause that it declares, as `error.classified` does.
        self.declared: dict[str | None, Failure] = {f.event.id: f for f in history.failures}
        for event in history.events:
            if event.caused_by in self.declared:
                self.declared.setdefault(event.id, self.declared[event.caused_by])
        # A cancelled call often reports before whatever cancelled it does.
        self.first_of_turn: dict[Hashable, Failure] = {}
        for failure in history.failures:
            if failure.event.type == "run.cancelled" and not failure.event.late:
                self.first_of_turn.setdefault(("cancelled", failure.epoch, failure.turn), failure)
            elif failure.call and failure.nature != "cancelled":
                self.first_of_turn.setdefault(("step", failure.epoch, failure.step), failure)

    def link_all(self) -> None:
        erasure = self.history.erasure
        kept = {link["seq"]: link for link in data_of(erasure).get("links") or ()} if erasure else {}
        by_seq = {failure.seq: failure for failure in self.history.failures}
        for failure in self.history.failures:
            if erasure and failure.seq < erasure.seq:
                link = kept.get(failure.seq, {})
                failure.planning = bool(link.get("planning"))
                if link.get("evidence") in get_args(Reason):
                    self._follow(failure, by_seq.get(link.get("caused_by", 0)), link["evidence"])
            else:
                for cause, reason in self._evidence(failure):
                    if self._follow(failure, cause, reason):
                        break
            self._remember(failure)

    def _follow(self, failure: Failure, cause: Failure | None, reason: Reason) -> bool:
        if cause is None or self._root(cause) is failure:
            return False
        failure.cause, failure.reason = cause, reason
        self.above[failure] = cause
        return True

    def _root(self, failure: Failure) -> Failure:
        path = []
        while failure in self.above:
            path.append(failure)
            failure = self.above[failure]
        self.above.update(dict.fromkeys(path, failure))
        return failure

    def _evidence(self, failure: Failure) -> Evidence:
        event = failure.event
        yield self.declared.get(event.caused_by), "declared"
        if event.type.endswith(".failed") and failure.nature == "cancelled":
            yield from self._cancellation(failure)
        for key, reason in _repeat_keys(failure):
            yield self.earliest.blame(key, failure), reason
        if failure.call and self.bad_values and failure.nature not in _BLIND_TO_VALUES:
            yield self._bad_value(failure, failure.call), "bad_value"
        if event.type == "run.failed":
            yield from self._run_end(failure)

    def _cancellation(self, failure: Failure) -> Evidence:
        yield self.newest.blame("cancelled", failure), "run_cancelled"
        yield self.first_of_turn.get(("cancelled", failure.epoch, failure.turn)), "run_cancelled"
        step = ("step", failure.epoch, failure.step)
        for other in (self.newest.blame(step, failure), self.first_of_turn.get(step)):
            if other and not other.recovered_before(failure) and not _same_call(other, failure):
                yield other, "torn_down"

    def _bad_value(self, failure: Failure, call: CallContent) -> Failure | None:
        # Looked up once for each call, however many values and attempts it has.
        if call not in self.carried:
            self.carried[call] = sorted(call.values & self.bad_values)[:100]
        blamed = [
            (cause.seq, value, cause)
            for value in self.carried[call]
            if (cause := self.earliest.blame(("value", value), failure))
        ]
        if not blamed:
            return None
        _, failure.carried, cause = min(blamed, key=lambda found: found[0])
        return cause

    def _run_end(self, failure: Failure) -> Evidence:
        signal = failure.signal
        yield self.newest.blame(("sig", failure.event.facts.get("sig")), failure), "same_signal"
        for reported in (signal, *(signal.get("causes") or ()), *(signal.get("members") or ())):
            for key in _signal_keys(reported):
                yield self.newest.blame(key, failure), "same_signal"
        stopper = self.newest.blame("may stop the run", failure)
        if stopper and stopper.stops_run:
            yield stopper, "fail_run"
        yield self.newest.blame("any", failure), "newest"

    def _remember(self, failure: Failure) -> None:
        event = failure.event
        if event.type == "write.repeated":  # it stops nothing
            return
        for key, _ in _repeat_keys(failure):
            self.earliest.add(key, failure)
        if failure.on_its_values:
            self.bad_values.update(failure.suspects)
            for value in failure.suspects:
                self.earliest.add(("value", value), failure)
        self.newest.add("any", failure)
        if failure.stops_run or not failure.call:
            self.newest.add("may stop the run", failure)
        if event.type == "run.cancelled":
            self.newest.add("cancelled", failure)
        elif event.type != "resume.refused" and failure.nature != "cancelled":
            self.newest.add(("step", failure.epoch, failure.step), failure)
        if event.facts.get("sig") and (failure.signal or event.erased):
            self.newest.add(("sig", event.facts["sig"]), failure)
        for key in _signal_keys(failure.signal):
            self.newest.add(key, failure)


def _same_call(one: Failure, other: Failure) -> bool:
    return one.event.type == other.event.type and one.call is other.call


def _repeat_keys(failure: Failure) -> Iterator[tuple[Hashable, Reason]]:
    event, call = failure.event, failure.call
    signal = event.facts.get("sig")
    if call:
        yield call, "same_call"
        if call.fingerprint:
            yield ("arguments", call.fingerprint), "same_arguments"
        if call.tool and signal:
            yield (call.operation, signal, failure.successes), "same_error"
    elif event.type == "model.failed":
        yield ("model", event.step), "same_call"
        if signal:
            yield ("provider", event.provider, signal, failure.successes), "same_error"
    elif event.type == "resume.refused":
        for lacking in data_of(event).get("calls") or ():
            yield ("undecided", lacking["step"], lacking["tool_call_id"]), "same_refusal"


def _signal_keys(signal: dict[str, Any]) -> Iterator[Hashable]:
    """What a run's failure keeps of the error that it passes on, most telling first."""
    if signal.get("message"):
        yield "message", signal["message"]
    identity = [signal.get(name) for name in _IDENTIFYING_FIELDS]
    # An exception's class alone is too common to tell one error from another.
    if any(signal.get(name) is not None for name in _IDENTIFYING_FIELDS if name != "exception"):
        yield "identity", codec.dumps(identity)
