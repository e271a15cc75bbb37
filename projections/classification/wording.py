"""What a message adds. Wording is the weakest signal: it never shows that a write was not applied."""

import re

from firstcause.projections.classification import kinds as k
from firstcause.projections.classification.protocols import HTTP

_CONTEXT = (
    r"context.(?:length|window|size|limit)|(?:prompt|input|conversation) (?:is |was )?too (?:long|large)"
    r"|input (?:token count|length).{0,40}(?:exceed|but )|too many (?:input |total )(?:tokens|text bytes)"
    r"|maximum (?:prompt|model|sequence) length|reduce the length|exceeds? (?:the )?(?:model )?token limit"
    r"|(?:number of|prompt|input) tokens.{0,40}exceed|tokens. \+ .max_new_tokens|request payload size exceeds"
)
_SPENT = (
    r"usage limits?|spend(?:ing)? (?:limit|cap)|credit balance|(?:insufficient|out of|more|no"
    r"|available) credits"
    r"|insufficient.(?:balance|quota)|billing hard limit|(?:enable|requires?) billing|credits are depleted"
    r"|monthly (?:\w+ )?(?:limit|quota)|budget has been exceeded|out of (?:\w+ ){0,2}quota"
)
_FILTER = (
    r"content.(?:filter|policy|management)|moderation|flagged|safety (?:system|filter|setting)|usage polic"
    r"|guardrail|content exists risk"
)
_KEY = r"api.?key (?:is )?(?:not valid|invalid|expired)|(?:invalid|incorrect|missing) (?:x-)?api.?key"
_THROTTLE = r"rate.?limit|too many requests|too (?:quickly|fast|frequent)|throttl|abuse detection"
_DAILY = r"(?:per|/).?(?:day|week|month)|daily|weekly|monthly|\b[rt]pd\b"
_BRIEF = r"per.?min|per.?second|concurren|\b[rt]pm\b"

# For each kind that a provider's status gave: what its wording may turn it into. The first match wins.
_REFINEMENTS: dict[k.Kind, tuple[tuple[str, k.Kind], ...]] = {
    k.THROTTLED: (
        (r"request too large", k.TOO_LONG),
        (rf"{_DAILY}|limit: 0\b", k.QUOTA),
        (rf"{_BRIEF}|retry in \d|gemini-api", k.THROTTLED),
        (rf"{_SPENT}|exceeded your current quota", k.QUOTA),
    ),
    k.BAD_INPUT: (
        (_CONTEXT, k.TOO_LONG),
        (_SPENT, k.QUOTA),
        (_KEY, k.DENIED),
        (_FILTER, k.FILTERED),
        (
            r"organization (?:has been disabled|must be verified)|must be a member|have access to the model"
            r"|account is not authorized",
            k.DENIED,
        ),
    ),
    k.DENIED: (
        (_THROTTLE, k.THROTTLED),
        (_FILTER, k.FILTERED),
        (rf"{_SPENT}|key limit exceeded", k.QUOTA),
        (_CONTEXT, k.TOO_LONG),
    ),
    k.NOT_FOUND: ((r"must be (?:a member|verified)", k.DENIED),),
    k.MISCONFIGURED: ((r"(?:project|key|organization) .{0,80}not have access", k.DENIED),),
    k.SERVER_ERROR: ((r"requires more (?:system |gpu )?memory", k.MISCONFIGURED), (_CONTEXT, k.TOO_LONG)),
}
_CERTIFICATE = (
    r"certificate.verify.failed|self.signed certificate|certificate has expired|wrong.version.number"
)

# For an error that has nothing but its text. The first match wins.
_STATUS = (
    r"\b(?:http(?:/[\d.]+| error| status)?|status(?:.code)?|error(?: code)?)\W{1,4}([45]\d\d)\b(?![.,]\d)"
)
_STATUS_OPENS = r"^(?:\w{1,40}: )?(40[0-9]|41[0-5]|42[2-9]|50[0-4]):? [a-z]"
_STATUS_FIRST = r"\b([45]\d\d) (?:client error|server error|bad |not found|forbidden|unauthorized|internal )"
_BEFORE_STATUS = (
    (_CONTEXT, k.TOO_LONG),
    (
        rf"{_SPENT}|quota (?:\w+ ){{0,2}}(?:exceeded|exhausted)|exceeded (?:\w+ ){{0,2}}quota|no space left",
        k.QUOTA,
    ),
    (rf"{_THROTTLE}|频繁", k.THROTTLED),
    (r"content.(?:filter|policy)|safety (?:system|filter)|guardrail", k.FILTERED),
    (r"validation (?:errors?|failed)|invalid (?:arguments?|param|input)|field required", k.BAD_INPUT),
)
_AFTER_STATUS = (
    (rf"{_CERTIFICATE}|not (?:configured|installed)|no module named|command not found", k.MISCONFIGURED),
    (r"no such table|relation \S{1,80} does not exist", k.MISCONFIGURED),
    (
        r"environment variable|(?:in|from) the config|executable doesn.t exist|cannot find module",
        k.MISCONFIGURED,
    ),
    (
        rf"{_KEY}|unauthori[sz]ed|forbidden|(?:access|permission) (?:is |was )?denied"
        rf"|not (?:authori[sz]ed|permitted)"
        r"|authentication|(?:invalid|expired|bad) (?:access )?(?:token|credentials)|token (?:has "
        r"|is )?expired"
        r"|(?:have|insufficient|no) (?:permission|access|privilege)|\be(?:acces|perm)\b"
        r"|robots\.txt(?!.{0,300}connection)|权限",
        k.DENIED,
    ),
    (
        r"timed? ?out|deadline exceeded|connection (?:\w+ )?(?:refused|reset|closed|aborted|error"
        r"|failed|lost|issue)"
        r"|(?:failed|unable) to connect|could not (?:connect|resolve)|network (?:error|is)"
        r"|socket hang up|fetch failed"
        r"|name resolution|getaddrinfo|\be(?:conn\w+|notfound|timedout)\b|net::err_|超时",
        k.INTERRUPTED,
    ),
    (
        r"(?:service|server|temporarily) (?:is )?(?:unavailable|busy)|server.error|internal.error|bad gateway"
        r"|overloaded|try again later",
        k.SERVER_ERROR,
    ),
    (
        r"(?:was|been|operation|request|task|call|run) (?:cancell?ed|aborted)|^\W*cancell?ed|cancellederror",
        k.CANCELLED,
    ),
    (r"unknown tool|no such tool|tool \S{1,80} (?:was )?not found|not a valid tool", k.BAD_INPUT),
    (
        r"not (?:be )?found|no such|(?:does not|doesn.t|not) exist|(?:could not|couldn.t|cannot"
        r"|unable to) (?:find|locate)"
        r"|\bno (?:\w+ ){0,3}(?:found|results?|records?|match|data)|\benoent\b"
        r"|unknown (?:\w+ )?(?:id|user|order)\b"
        r"|不存在|未找到|找不到",
        k.NOT_FOUND,
    ),
    (r"already|duplicate|conflict|已存在", k.CONFLICT),
    (r"declined|insufficient|not enough|out of stock|sold out|rejected by", k.DECLINED),
    (r"not available|unavailable|no longer", k.NO_EVIDENCE),
    (r"(?:parse|decode) (?:the )?(?:response|output)|invalid (?:json )?(?:response|output)", k.BAD_OUTPUT),
    (
        r"cannot read propert|has no attribute|is not (?:a function|defined)|not (?:subscriptable|callable)",
        k.UNKNOWN,
    ),
    (r"(?:cannot|can.t|can not|can only) be \w+(?:ed|en|t)\b|not (?:allowed|eligible)", k.CONFLICT),
    (
        r"invalid|\b(?:must|should)\b|required|missing|malformed|expected|unsupported"
        r"|not (?:a )?(?:valid|supported)"
        r"|(?:does|do|did) ?n.?.?t (?:match|add up|equal)|mismatch|out of range|too (?:long|large"
        r"|many|short|small)"
        r"|incorrect|syntax|exceeds|(?:by|be|is) (?:zero|empty|negative)|bad (?:request|argument)"
        r"|unrecogni[sz]ed|无效|参数",
        k.BAD_INPUT,
    ),
)


def _readable(message: str) -> str:
    """A long text says what went wrong at its start or, after a stack trace, at its end."""
    return (message if len(message) <= 3000 else f"{message[:2000]}\n{message[-1000:]}").lower()


def _first(rows: tuple[tuple[str, k.Kind], ...], text: str) -> k.Kind | None:
    return next((kind for pattern, kind in rows if re.search(pattern, text)), None)


def refine(kind: k.Kind, message: str) -> k.Kind:
    return (
        _first(_REFINEMENTS.get(k.THROTTLED if kind == k.EXHAUSTED else kind, ()), _readable(message)) or kind
    )


def names_a_brief_limit(message: str) -> bool:
    text = _readable(message)
    return bool(re.search(_BRIEF, text)) and not re.search(_DAILY, text)


def blames_a_certificate(message: str) -> bool:
    return bool(re.search(_CERTIFICATE, _readable(message)))


def read(message: str) -> k.Kind:
    """The kind that general wording supports."""
    text = _readable(message)
    if kind := _first(_BEFORE_STATUS, text):
        return kind
    if status := re.search(_STATUS, text) or re.search(_STATUS_FIRST, text) or re.search(_STATUS_OPENS, text):
        return HTTP.get(status[1]) or HTTP[status[1][0]]
    return _first(_AFTER_STATUS, text) or k.UNKNOWN


def read_output(message: str) -> k.Kind:
    """`read` for what a command printed. A path, or a name such as `test_timeout`, says nothing."""
    return read(" ".join(word for word in message.split() if "/" not in word and "_" not in word))
