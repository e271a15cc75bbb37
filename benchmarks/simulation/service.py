"""The service behind the tools. Only its idempotent tools honour operation ids."""

import time

import firstcause
from benchmarks.crashes.scripts import ServiceError
from benchmarks.simulation.model import newest_call
from benchmarks.simulation.scenario import REFUSALS

_EXCEPTIONS = {"connection refused": ConnectionRefusedError, "time-out": TimeoutError, "exception": KeyError}


class Service:
    def __init__(self, scenario, ledger, interrupt):
        self.scenario, self.ledger, self._interrupt = scenario, ledger, interrupt

    def send(self, tool, arguments):
        context = firstcause.current_call()
        call, reply = newest_call(self.ledger, context.tool_call_id)
        moment = f"request {len(self.ledger.of('request')) + 1}"
        self._interrupt(moment, only=("receipt", "rival"), call=context)
        with self.ledger.lock:
            request = self._serve(tool, arguments, call, context.operation_id)
        if len(reply.calls) == 1:  # another call could be past its start, and then may rightly finish
            self._interrupt(moment, only=("cancel",))
        return _fail(request.failure) if request.failure else _result(request)

    def _serve(self, tool, arguments, call, operation_id):
        requests = self.ledger.of("request")
        tries = sum(request.intention == call["intention"] for request in requests)
        planned = self.scenario.failures[call["intention"]][tries:]
        failure, acts = (planned[0].name, planned[0].acts_first) if planned else (None, True)
        confirmation, is_stale = f"confirmation-{len(requests) + 1}!", False
        if self.scenario.tools[tool].effect == "idempotent_write":
            earlier = [request for request in requests if request.operation_id == operation_id]
            if made := next((request for request in earlier if request.made), None):
                acts, confirmation = False, made.confirmation
            # As payment services do, it gives an id that it has declined the same answer again.
            elif any(old.failure in REFUSALS and old.intention != call["intention"] for old in earlier):
                failure, acts, is_stale = "402", False, True
        return self.ledger.note(
            "request",
            label=call["label"],
            intention=call["intention"],
            tool=tool,
            arguments=arguments,
            operation_id=operation_id,
            made=acts,
            failure=failure,
            confirmation=confirmation,
            is_stale=is_stale,
        )

    def find(self, operation_id):
        """A receipt function, to which a write shows only after `settle_s`."""
        settle_s = self.scenario.tools[firstcause.current_call().tool].settle_s
        return self.look_up(operation_id, until=time.time() - settle_s)

    def look_up(self, operation_id, until=float("inf")):
        made = (request for request in self.ledger.of("request") if request.made and request.at <= until)
        return next((_result(request) for request in made if request.operation_id == operation_id), None)


def _result(request):
    return {"done": request.confirmation}


def _fail(failure):
    if failure == "MCP error":
        return {"content": [{"type": "text", "text": "The order is locked."}], "isError": True}
    if failure in _EXCEPTIONS:
        raise _EXCEPTIONS[failure]("the mail service")
    error = ServiceError(int(failure[-3:]))
    if failure.startswith("NotApplied"):
        raise firstcause.NotApplied("nothing was sent") from error
    raise error
