"""What every framework's agent is made of: a scripted model, a shop's tools, and a ledger.

All that happens is written to files in one folder, so it outlives a worker that is killed.
"""

import json
import os
import signal
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator

import firstcause
from firstcause import Receipt, Tool

SYSTEM = "You handle refunds."
REQUEST = "Please refund order A-1."
ANSWER = "The refund is on its way."
PROVIDER, MODEL = "scripted", "refund-script"
INPUT_TOKENS, OUTPUT_TOKENS = 11, 7
APPROVER = "ana"
REASON = "over the limit"
DECLINE = "the card has expired"
SUPPLIED = "paid by hand"
SECRET = "sk-proj-4f9Qx7Lm2Zt8Vb1Nc6Hd3Kp5Rw0Ys9Ua"
SETTLE_S = 0.3
TOOL_TIMEOUT_S = 0.3
HOLD = {"lease_s": 1.0}
PATIENCE_S = 60


def call(call_id, name, **arguments):
    return {"id": call_id, "name": name, "arguments": arguments}


def calls(*made, **more):
    """`until_told_of=text`: for a call whose id an earlier one has, what its own result will hold."""
    return {"calls": list(made), **more}


def says(text, **more):
    """`fails=n`: the first n requests for this turn get a 503. `stalls`: its first stream never ends."""
    return {"text": text, **more}


class BadArgument(ValueError):
    code = "bad_argument"


class ServiceError(Exception):
    def __init__(self, status_code, message):
        super().__init__(message)
        self.status_code = status_code


@dataclass
class Turn:
    """One answer of the model. A stream sends `text` word by word."""

    request_id: str
    text: str | None = None
    calls: list = field(default_factory=list)
    stalls: bool = False
    """Send the first word only, and then nothing more until the run is cancelled."""

    @property
    def words(self):
        first, *rest = (self.text or "").split(" ")
        return [first, *(f" {word}" for word in rest)] if self.text else []


@dataclass
class World:
    folder: str
    script: list
    child_script: list = field(default_factory=list)
    needs_approval: bool = True
    """Of `refund`, declared in the framework's own way."""
    approval_above: int | None = None
    """In cents. It is our `Tool`'s own rule, beside the framework's."""
    research_effect: str | None = "idempotent_write"
    errors_to_model: bool = False
    """Whether a tool's failure goes to the model. Otherwise it fails the run."""
    has_receipt: bool = True
    refund_fault: str | None = None
    """Once, after paying: `kill` the process, `hold` until released, be `slow`, or `lose_reply`.

    Or fail to mail the customer: `mail_refused`, `mail_down`. Without paying: `not_applied`, `mcp_error`.
    """
    pays_late: bool = False
    """A `slow` refund pays only once it is released, which is after its time-out."""
    declares_refund: bool = True
    refund_key: list | None = None
    rate: int = 1
    """By which the framework's validation multiplies an amount."""

    @property
    def cents(self):
        return Annotated[int, AfterValidator(lambda cents: cents * self.rate)]

    @property
    def tools(self):
        """All that a user adds to the framework's own declarations."""
        receipt = Receipt(self.find_refund, settle_s=SETTLE_S) if self.has_receipt else None
        limit = self.approval_above
        rule = limit is not None and (lambda arguments: arguments["amount_cents"] > limit)
        refund = Tool(
            name="refund", effect="write", receipt=receipt, needs_approval=rule, key=self.refund_key
        )
        return [
            Tool(name="lookup_order", effect="read"),
            *([refund] if self.declares_refund else []),
            Tool(name="research", effect=self.research_effect),
        ]

    def model(self, user_messages, results, *, child=False):
        """The next turn, from what the framework showed the model: `results` maps call ids to text."""
        self.note("shown", {"user_messages": user_messages, "results": results, "child": child})
        turns_done = 0
        for number, turn in enumerate(self.child_script if child else self.script):
            told = [results.get(made["id"]) for made in turn.get("calls", ())]
            if told and all(each is not None and turn.get("until_told_of", "") in each for each in told):
                continue
            if "calls" not in turn and (turns_done := turns_done + 1) < len(user_messages):
                continue
            name = f"{'child' if child else 'req'}_{number}"
            if any(self._first_time(f"{name}-fails-{n}") for n in range(turn.get("fails", 0))):
                raise ServiceError(503, "the model is overloaded")
            stalls = turn.get("stalls", False) and self._first_time(f"{name}-stalls")
            return Turn(name, turn.get("text"), turn.get("calls", []), stalls)
        raise AssertionError("the script has no more turns")

    def lookup_order(self, order_id):
        self.note("lookups", order_id)
        if not order_id:
            raise BadArgument("order_id is empty")
        if order_id == "busy" and self._first_time("busy"):
            raise ServiceError(503, "try again")
        if order_id == "locked":
            raise ServiceError(403, f"the key {SECRET} may not read this order")
        if order_id.startswith("https://"):
            raise ServiceError(403, f"nobody signs in with {urlsplit(order_id).password}")
        if order_id == "unknown":
            raise ServiceError(404, "no such order: unknown")
        return {"order_id": order_id, "amount_cents": 500}

    def refund(self, order_id, amount_cents):
        operation_id = firstcause.current_call().operation_id
        entry = {"operation_id": operation_id, "order_id": order_id, "amount_cents": amount_cents}
        fault = self.refund_fault if self._first_time("refund-fault") else None
        if fault == "not_applied":
            raise firstcause.NotApplied("the bank took no request") from ServiceError(503, "try again")
        if fault == "mcp_error":
            return {"content": [{"type": "text", "text": DECLINE}], "isError": True}
        if fault == "slow" and self.pays_late:
            time.sleep(3 * TOOL_TIMEOUT_S)
            self.note("timed_out")
            self.wait_for("released")
        self.note("ledger", entry)
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "hold":
            self.wait_for("released")
        elif fault == "slow":
            time.sleep(3 * TOOL_TIMEOUT_S)
        elif fault == "lose_reply":
            raise ConnectionResetError("the reply was lost")
        elif fault:
            raise ServiceError({"mail_refused": 403, "mail_down": 503}[fault], "no mail was sent")
        return entry

    def find_refund(self, operation_id):
        return next((entry for entry in self.ledger if entry["operation_id"] == operation_id), None)

    @property
    def ledger(self):
        """It does not deduplicate: a refund that was sent twice is there twice."""
        return self.notes("ledger")

    @property
    def shown(self):
        """What the model was shown, request by request."""
        return self.notes("shown")

    def saved_by_the_driver(self):
        """What a client holds of a pause. A late copy of its answer is made from this."""
        return {path: path.read_bytes() for path in Path(self.folder).glob("*.json")}

    def restore(self, saved):
        for path, content in saved.items():
            path.write_bytes(content)

    def note(self, name, value=True):
        with Path(self.folder, name).open("a") as file:
            file.write(json.dumps(value) + "\n")

    def notes(self, name):
        path = Path(self.folder, name)
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def wait_for(self, name):
        give_up_at = time.monotonic() + PATIENCE_S
        while not self.notes(name):
            assert time.monotonic() < give_up_at, f"still no {name}"
            time.sleep(0.01)

    def _first_time(self, name):
        try:
            Path(self.folder, name).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True
