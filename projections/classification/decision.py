"""Turns the kind of an error, and what the call does, into an action with its parameters."""

from firstcause.eventstore.signals import Action, Classification, Effect, Origin, Signal
from firstcause.projections.classification import bodies, protocols, wording
from firstcause.projections.classification import kinds as k
from firstcause.projections.classification.evidence import Judge
from firstcause.projections.classification.kinds import Kind, Verdict
from firstcause.projections.classification.messages import fields_in, safe_text
from firstcause.projections.classification.waits import asked_wait, backoff, headers_of
from firstcause.projections.policy import Policy
from firstcause.projections.secrets.redaction import redact_text

_RETRIES = ("retry_read", "retry_write")
# Tools raise these for a bad argument, and bugs do too. Only the words tell which.
_ABOUT_A_VALUE = ("builtins.ValueError", "builtins.LookupError")


def decide(
    signal: Signal,
    effect: Effect,
    origin: Origin,
    policy: Policy,
    failures: int,
    operation_id: str | None,
    tool: str | None,
    answered: bool,
    whole_call: bool,
    seed: str,
) -> Classification:
    writes = effect != "read"
    answered = answered or bool(signal.is_result)
    verdict, decider = Judge(policy, origin, tool, writes and not signal.not_applied).weigh(signal)
    text = _text(signal, decider)
    if answered and verdict.kind == k.UNKNOWN and not verdict.declared:
        kind, basis = _of_an_answer(text or signal.message or "", signal)
        verdict = Verdict(kind._replace(not_applied=False), basis, worded=True)
    elif verdict.kind == k.UNKNOWN and origin == "tool" and decider.exception in _ABOUT_A_VALUE:
        kind = wording.read(text)
        if not verdict.declared and kind.category in ("input", "data"):
            verdict = Verdict(
                kind._replace(not_applied=False), f"exception {decider.exception} and text", worded=True
            )
    kind = _in_place(verdict, writes, origin)
    proven = writes and bool(signal.not_applied or (verdict.vouched and kind.not_applied))
    if proven:
        kind = kind._replace(not_applied=True, remedy="human" if kind == k.UNCERTAIN else kind.remedy)
    elif whole_call and not _is_a_refusal(kind, decider):
        kind = kind._replace(not_applied=False)
    unknown = kind.remedy == "query_receipt" or (writes and not kind.not_applied and not answered)
    action = _action(kind, effect, unknown, verdict.worded)

    basis = verdict.basis
    asked = asked_wait(decider) if asked_wait(decider) is not None else asked_wait(signal)
    budget = verdict.max_attempts or policy.attempts_for(kind.category, tool)
    # A write is retried once its receipt says no, and then keeps the wait and the objections of its error.
    retries = action in _RETRIES or (whole_call and action == "query_receipt" and kind.remedy == "retry")
    if retries and (objection := _objection(decider, asked, policy)):
        action, basis = "query_receipt" if unknown else "human", f"{basis}; {objection}"
        retries, budget = False, failures if whole_call and unknown else budget
    if failures >= budget and action not in ("query_receipt", "stop", "human"):
        action, basis = "human", f"{basis}; {failures} of {budget} attempts failed"
    wait = None
    if retries and action != "human":
        wait = asked if asked is not None else backoff(policy, failures, f"{seed}/{operation_id}")

    category = (
        "uncertain_result" if action == "query_receipt" and kind.category != "cancelled" else kind.category
    )
    code = decider.code if decider.code is not None else signal.code
    return Classification(
        category=category,
        action=action,
        location=kind.location,
        outcome_unknown=unknown,
        not_applied=proven,
        code=None if code is None else _name(str(code)),
        operation_id=operation_id,
        max_attempts=budget,
        retry_after_s=asked,
        wait_s=wait,
        fields=_fields(signal, decider) if kind.category in ("input", "output") else [],
        basis=_name(basis, 300),
        policy_version=policy.version,
        safe_message=_safe_message(text, kind, verdict, action, signal),
    )


def _of_an_answer(text: str, signal: Signal) -> tuple[Kind, str]:
    if not (signal.exit_code or signal.code == "command_failed"):
        return wording.read(text), "text"
    basis = f"exit_code {signal.exit_code}" if signal.exit_code else f"code {signal.code}"
    if kind := protocols.EXIT_CODES.get(str(signal.exit_code)):
        return kind, basis
    if (kind := wording.read_output(text)) != k.UNKNOWN:
        return kind, "text"
    # The command ran and said no, so the model must change it or what it works on.
    return k.INVALID, basis


def _is_a_refusal(kind: Kind, decider: Signal) -> bool:
    """A no to what was asked. Trouble on the way may as well have met a request after the write."""
    return kind.remedy != "retry" and (kind.category != "configuration" or bool(decider.http_status))


def _in_place(verdict: Verdict, writes: bool, origin: Origin) -> Kind:
    """The same failure asks for different things of a model request, a read and a write."""
    kind = verdict.kind
    if verdict.declared:
        return kind
    if origin == "model":
        if kind == k.INVALID and not verdict.worded:
            return k.BAD_OUTPUT
        return k.MISCONFIGURED._replace(not_applied=kind.not_applied) if kind[:3] == k.NOT_FOUND[:3] else kind
    if kind.category == "data" and kind.remedy == "try_other_source" and writes:
        return kind._replace(remedy="fix_argument")
    if kind == k.TOO_LONG and verdict.basis == "http_status 413":
        return k.BAD_INPUT
    if (
        kind[:3] == k.BAD_OUTPUT[:3]
        and not kind.not_applied
        and not verdict.basis.startswith("finish_reason")
    ):
        return kind._replace(remedy="human" if writes else "try_other_source")
    return kind


def _action(kind: Kind, effect: Effect, unknown: bool, worded: bool) -> Action:
    if kind.remedy != "retry":
        return "query_receipt" if unknown else kind.remedy
    if effect == "read":
        return "retry_read"
    if not worded and (kind.not_applied or effect == "idempotent_write"):
        return "retry_write"
    return "query_receipt" if unknown else "human"


def _objection(signal: Signal, asked: float | None, policy: Policy) -> str | None:
    headers = headers_of(signal)
    if "false" in (headers.get("x-should-retry"), headers.get("stripe-should-retry")):
        return "the service says not to retry"
    if asked is not None and asked > policy.max_wait_s:
        return f"the wait is over {policy.max_wait_s:g} s"
    return None


def _name(text: str, longest: int = 100) -> str:
    return "".join(char if char.isprintable() else " " for char in redact_text(text)[:longest])


def _fields(signal: Signal, decider: Signal) -> list[str]:
    named = signal.fields or decider.fields or fields_in(decider.message or signal.message or "")
    return list(
        dict.fromkeys(_name(field, 200) for field in (named or bodies.read(decider.body).fields)[:50])
    )


def _text(signal: Signal, decider: Signal) -> str:
    """The service's own words where it gave any. A group's own message only counts its members."""
    from_service = decider.http_status or decider.sqlstate or decider.code or decider.fields or signal.members
    for each in (decider, signal) if from_service else (signal, decider):
        message = each.message or ""
        if isinstance(each.body, str) and each.body.strip() and bodies.parsed(each.body) is None:
            message = message.replace(each.body, "") if len(each.body) > 100 else message
        if text := safe_text(message):
            return text
    return ""


_NOTHING_KNOWN = "It failed, and nothing was recorded of why."


def _safe_message(text: str, kind: Kind, verdict: Verdict, action: Action, signal: Signal) -> str:
    if not text:
        known = verdict.basis if kind != k.UNKNOWN else signal.exception or signal.code
        category = kind.category.replace("_", " ")
        text = f"The call failed: {category} ({_name(str(known), 200)})." if known else _NOTHING_KNOWN
    if action != "query_receipt":
        return text
    sentence = text if text[-1] in ".!?…" else f"{text}."
    return f"{sentence} The write may have taken effect: check before repeating it."
