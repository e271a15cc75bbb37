"""Gives an error a category and a safe next action. The rule tables load with the first error.

Live exceptions are read without importing their libraries: openai, anthropic, google-genai, botocore, httpx,
httpx2, requests, urllib3, aiohttp, gRPC, MCP, psycopg, pydantic and the standard library. The vendors' codes
are those of OpenAI, Azure, Anthropic, Google, AWS, model gateways, Stripe, GitHub, Slack, OAuth and errno.

Even a refusal of a write needs its receipt if:

- the client had retried or followed a redirect (`resent`);
- it was raised while the tool was handling an error that proves nothing (`context`);
- its cause, another member of its group, or a 5xx beside it says that the write may have landed;
- the service answered with a success other than 200, or the tool raised after a 200;
- its `phase` is `output`, since the tool had already run.

An imported error has only its text, so it gets the category that general wording supports, and its outcome
counts as known. A shell's own exit codes come first: 124 and 143 are timeouts, 126 is `permission`, 127
`configuration` and 130 `cancelled`. Any other failed command whose output says nothing more is `input`.

`tests/errors/vendor_signals.txt` has model-labelled signals. Four are read otherwise than they were labelled:
a stream error with no code (`human`), Groq's 422 (`fix_argument`), a bare `SSLError` of requests
(`retry_read`) and a Stripe account's change of country (`fix_argument`).
"""

from collections.abc import Mapping
from typing import Any, get_args

from pydantic import ValidationError

from firstcause.eventstore.errors import Refused, describe
from firstcause.eventstore.signals import Classification, Effect, Origin, Signal
from firstcause.projections.policy import Policy
from firstcause.projections.secrets.redaction import redact_text

__all__ = ["classify", "signal_of", "split_error"]


def classify(
    error: Signal | Mapping[str, Any] | BaseException,
    effect: Effect = "read",
    origin: Origin = "tool",
    *,
    policy: Policy | None = None,
    failures: int = 1,
    operation_id: str | None = None,
    tool: str | None = None,
    answered: bool = False,
    whole_call: bool = False,
    seed: str = "",
) -> Classification:
    """What kind of error this is, and what is safe to do next for a call with this effect.

    `failures` counts this one. `answered` says that the error is a tool's answer in an imported run, so its
    outcome is known and its wording may be read. `seed` and `operation_id` fix the jitter of the wait.
    `whole_call` says that the error ended a tool's function, which may have made other requests before it.
    """
    from firstcause.projections.classification.decision import decide
    from firstcause.projections.classification.live import may_hide_an_attempt

    for name, value, allowed in (("effect", effect, get_args(Effect)), ("origin", origin, get_args(Origin))):
        if value not in allowed:
            raise Refused("invalid_request", f"{name} must be one of {', '.join(allowed)}")
    if not isinstance(failures, int) or failures < 1:
        raise Refused("invalid_request", "failures counts this failure, so it must be 1 or more")
    try:
        signal = signal_of(error) if isinstance(error, BaseException) else Signal.model_validate(error)
    except ValidationError as problem:
        raise Refused("invalid_request", f"not an error signal: {redact_text(describe(problem))}") from None
    policy = policy or Policy()
    whole_call = whole_call or (isinstance(error, BaseException) and may_hide_an_attempt(signal))
    return decide(signal, effect, origin, policy, failures, operation_id, tool, answered, whole_call, seed)


def signal_of(exception: BaseException) -> Signal:
    """What an exception shows of itself, its causes and its group. Never raises."""
    from firstcause.projections.classification.live import read_exception

    return read_exception(exception)


def split_error(error: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Parts a signal, as JSON, into what any view may show and what is restricted, without credentials."""
    from firstcause.projections.classification.messages import split

    return split(error)
