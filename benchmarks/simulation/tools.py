"""The tools. Building their schemas costs more than a call does, so all scenarios of a process share them."""

from functools import cache

from benchmarks.simulation import features
from firstcause import Receipt, Tool

_service = {}


def connect(send, find):
    """From now on every tool goes to this service."""
    _service.update(send=send, find=find)


def function_named(name):
    def function(order: str, cents: int, currency: str = "usd", note: str | None = None):
        """Writes to the service."""
        return _service["send"](name, {"order": order, "cents": cents, "currency": currency, "note": note})

    function.__name__ = name
    return function


def on_error_of(tool):
    return "fail-run" if tool.fails_run else "return-to-model"


@cache
def runnable(tool):
    """For the plain loop, where only a `Tool` can ask for approval."""
    return Tool(function_named(tool.name), needs_approval=bool(tool.approval), **_options_of(tool))


def declarations(scenario):
    """What a user gives an integration."""
    declared = [tool for tool in scenario.tools.values() if tool.effect]
    return [Tool(name=t.name, needs_approval=t.approval == "Tool", **_options_of(t)) for t in declared]


def _options_of(tool):
    options = {"effect": tool.effect, "on_error": on_error_of(tool)}
    if tool.name == "pay" and features.WRITES:  # the others show what a fork does without the declaration
        options["writes"] = "add"
    if tool.has_receipt:
        options["receipt"] = Receipt(lambda operation_id: _service["find"](operation_id), tool.settle_s)
    return options | ({"key": ["order", "cents"]} if tool.is_keyed else {})
