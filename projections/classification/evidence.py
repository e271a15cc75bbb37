"""Weighs the signals of an error: the most specific names its kind, and any of them can cast doubt."""

from collections.abc import Iterator
from typing import NamedTuple

from firstcause.eventstore.signals import Origin, Signal
from firstcause.projections.classification import bodies, codes, wording
from firstcause.projections.classification import kinds as k
from firstcause.projections.classification.classes import WRAPPERS, is_low_level
from firstcause.projections.classification.kinds import Verdict
from firstcause.projections.classification.recognition import recognised
from firstcause.projections.classification.waits import asked_wait, headers_of
from firstcause.projections.policy import Policy

_UNRECOGNISED = Verdict(k.UNKNOWN, "no recognised signal")
_BEFORE_SENDING = (k.UNSENT, k.MISCONFIGURED)


class Finding(NamedTuple):
    verdict: Verdict
    signal: Signal  # the error, cause or member that decided


class Judge(NamedTuple):
    policy: Policy
    origin: Origin
    tool: str | None
    writes: bool

    def weigh(self, signal: Signal) -> Finding:
        """The outermost recognised error decides, unless it only wraps a failure to connect."""
        chain = list(_chain(signal))
        findings = [self.link(link) for link in chain]
        if self.origin == "model" and _is_a_gateways_page(chain, findings):
            return Finding(Verdict(k.SERVER_ERROR, "a web page in place of a response"), signal)
        known = [i for i, finding in enumerate(findings) if finding.verdict != _UNRECOGNISED]
        if not known:
            return findings[0]
        inner = next((i for i in known if not _is_wrapper(findings[i].verdict)), known[0])
        deciding = inner if findings[inner].verdict.kind in _BEFORE_SENDING else known[0]
        verdict, link = findings[deciding]
        in_question = self.writes and verdict.kind.not_applied and not _is_final(verdict)
        if in_question and (doubt := self.doubt(chain, findings, deciding)):
            verdict = verdict.doubted(doubt)
        return Finding(verdict, link)

    def doubt(self, chain: list[Signal], findings: list[Finding], deciding: int) -> str | None:
        """Why this refusal does not speak for the whole call."""
        if any(link.resent for link in chain):
            return "an earlier request had been sent"
        for link in chain:
            if any(not self.weigh(earlier).verdict.kind.not_applied for earlier in link.context or ()):
                return "an earlier error was being handled"
        if any(link.http_status for link in chain[:deciding]):
            return "the service had answered"
        verdict, decider = findings[deciding]
        # A client's "could not connect" knows in which phase the socket's own error came.
        knows_phase = verdict.kind in _BEFORE_SENDING and not is_low_level(decider.exception or "")
        for other, cause in findings[deciding + 1 :]:
            if other.kind.not_applied or other.kind in (k.UNKNOWN, k.INVALID):
                continue
            of_the_socket = cause.exception and is_low_level(cause.exception) and not cause.http_status
            explained = (
                other.kind.category in ("network", "cancelled", "configuration") and not other.declared
            )
            if not (knows_phase and explained and (of_the_socket or _is_wrapper(other))):
                return f"its cause has {other.basis}"
        return None

    def link(self, signal: Signal) -> Finding:
        """One error, or one group, without its causes."""
        verdict = self.alone(signal)
        if not signal.members or _is_final(verdict):
            return Finding(verdict, signal)
        own = [] if verdict == _UNRECOGNISED else [Finding(verdict, signal)]
        return max([*own, *map(self.weigh, signal.members)], key=self.gravity)

    def gravity(self, finding: Finding) -> tuple[bool, ...]:
        """Of a group's errors, the one that allows least decides. A cancellation only follows the others."""
        kind, worded = finding.verdict.kind, finding.verdict.worded
        in_doubt = self.writes and not kind.not_applied
        return in_doubt, kind != k.CANCELLED or in_doubt, kind.remedy != "retry", worded, kind != k.UNKNOWN

    def alone(self, signal: Signal) -> Verdict:
        found = list(recognised(signal, self.origin))
        verdict = self.declared(signal) or (self.refined(found[0], signal) if found else _UNRECOGNISED)
        if signal.phase == "output" and verdict.kind not in (k.MALFORMED, k.UNCERTAIN):
            says_little = not verdict.declared and verdict.kind in (k.UNKNOWN, k.INVALID, k.BAD_INPUT)
            if says_little or self.writes:  # a write had already run, whatever else is said
                return Verdict(k.BAD_OUTPUT, "phase output")
        in_question = self.writes and verdict.kind.not_applied and not (verdict.vouched or _is_final(verdict))
        if in_question and (against := _contradiction(verdict, found, signal.http_status)):
            return verdict.doubted(against)
        return verdict

    def declared(self, signal: Signal) -> Verdict | None:
        for number, rule in enumerate(self.policy.rules, 1):
            if rule.matches(signal, self.tool):
                usual = k.OF_CATEGORY[rule.category]
                kind = usual._replace(
                    remedy=rule.action or usual.remedy,
                    location=rule.location or usual.location,
                    not_applied=usual.not_applied if rule.not_applied is None else rule.not_applied,
                )
                basis, vouched = f"policy rule {number}", bool(rule.not_applied)
                return Verdict(kind, basis, declared=True, vouched=vouched, max_attempts=rule.max_attempts)
        own = codes.OWN.get(str(signal.code).lower())
        if own and (signal.phase != "arguments" or own == k.UNCERTAIN):
            return Verdict(own, f"code {signal.code}", declared=True)
        return Verdict(k.BAD_INPUT, "phase arguments", declared=True) if signal.phase == "arguments" else None

    def refined(self, verdict: Verdict, signal: Signal) -> Verdict:
        """What headers, and then a provider's wording, add to a status."""
        kind, message = verdict.kind, signal.message or ""
        headers = headers_of(signal)
        limited = "retry-after" in headers or headers.get("x-ratelimit-remaining") == "0"
        if limited and verdict.basis == "http_status 403":
            return Verdict(k.THROTTLED, "http_status 403 with a rate-limit header")
        if not message or (_is_wrapper(verdict) and signal.causes):
            return verdict
        if kind.category == "network" and wording.blames_a_certificate(message):
            new = k.MISCONFIGURED
        elif not (signal.provider or self.origin == "model"):
            return verdict
        elif kind == k.QUOTA and signal.http_status == 429 and wording.names_a_brief_limit(message):
            new = k.THROTTLED
        else:
            new = wording.refine(kind, message)
        # Only a header's wait is believed here: Gemini's body names a few seconds for a day's quota too.
        wait = asked_wait(signal) if limited else None
        passes_soon = kind.category == "rate_limit" and wait is not None and wait <= self.policy.max_wait_s
        if new == kind or (new == k.QUOTA and passes_soon):
            return verdict
        worded = new.remedy == "retry" and (verdict.worded or kind.remedy != "retry")
        basis = f"{verdict.basis} and its wording"
        return Verdict(new._replace(not_applied=kind.not_applied), basis, worded=worded)


def _chain(signal: Signal) -> Iterator[Signal]:
    yield signal
    for cause in signal.causes or ():
        yield from _chain(cause)


def _is_a_gateways_page(chain: list[Signal], findings: list[Finding]) -> bool:
    """It came with a status of success, so nothing says more than that it could not be read."""
    verdicts = [finding.verdict for finding in findings]
    if any(each.declared or each.kind not in (k.UNKNOWN, k.BAD_OUTPUT) for each in verdicts):
        return False
    # An error about the model's output may quote a page that the model wrote.
    is_unknown = all(each.kind == k.UNKNOWN for each in verdicts)
    return any(
        bodies.is_a_web_page(link.body) or (is_unknown and bodies.quotes_a_web_page(link.message))
        for link in chain
    )


def _is_final(verdict: Verdict) -> bool:
    """The tool's own word, or the user's, needs no second opinion as long as it offers no retry."""
    return verdict.declared and verdict.kind.remedy != "retry"


def _is_wrapper(verdict: Verdict) -> bool:
    by_class = verdict.kind == k.INTERRUPTED and verdict.basis.startswith("exception ")
    return by_class and verdict.basis.removeprefix("exception ").rpartition(".")[2] in WRAPPERS


def _accepted(verdict: Verdict, status: int) -> bool:
    """A 200 may carry a refusal in its body. Any other success says that work was done or begun."""
    return 200 < status < 300 or (status == 200 and verdict.basis.startswith("exception "))


def _contradiction(verdict: Verdict, found: list[Verdict], status: int | None) -> str | None:
    """Another signal of the same error by which the write may have landed."""
    if status and (verdict.kind == k.UNSENT or _accepted(verdict, status)):
        return f"http_status {status}"
    for other in found:
        if other.kind.not_applied or other.kind == k.EXHAUSTED or _is_wrapper(other):
            continue
        # A service that sheds load says so with 503 and a code, and its SDK raises the class for any 5xx.
        if other.kind == k.SERVER_ERROR and status == 503:
            continue
        # A server that fails halfway may pass on the code of whatever refused it.
        if verdict.kind.remedy == "retry" or other.basis.startswith("http_status"):
            return other.basis
    return None
