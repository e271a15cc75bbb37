"""Finds where a text holds credentials, by the name they go under and by their shape.

Every pattern begins with a literal and runs only on a text that has it. A candidate is judged on a bounded
stretch, and only one that is accepted is read to its end, so time is linear.
"""

import enum
import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import cache, lru_cache

from firstcause.projections.credential_shapes import IN_URLS, QUOTE, SHAPES

REDACTED = "[redacted]"
Span = tuple[int, int]


class Name(enum.Enum):
    """What a name says about the value under it."""

    PASSWORD = enum.auto()  # secret, even as a number
    SECRET = enum.auto()  # secret if it is text
    HEADER = enum.auto()  # secret to the end of the line
    WEAK = enum.auto()  # the word has everyday uses, so the value's look counts too
    OPAQUE = enum.auto()  # mostly something else, so only a value that looks generated counts


_STEMS = ("token", "secret", "pass", "pwd", "key", "auth", "cookie", "credential", "jwt", "sessid", "bearer")
_SUFFIX = r"(?:s|[_-]?\d{1,2}|[_-]?(?:value|string|hash|confirmation|header|base))?"
_KEY_KINDS = (
    "api|secret|private|access|signing|encryption|master|account|subscription|licen[sc]e|auth|app|application"
    "|client|functions|session|ssh|service|admin|consumer|developer|role|openai|anthropic|stripe|webhook"
)
# Cursors, idempotency keys, tokenizer settings and counts.
_PLAIN_TOKENS = (
    "next|page|pagination|continuation|cursor|sync|resume|progress|idempotency|cancellation"
    "|eos|bos|pad|unk|sep|cls|mask|stop|start|end|first|last|max|min|per|unexpected|input|output|from|to"
)
_PLAIN_KEYS = "idempoten|partition|routing|cache|sort|public|object|dedup|primary|foreign"
_NAMES = (
    (rf"(?:^|_)(?:{_PLAIN_TOKENS})_?token$|^(?:old_?)?pwd$|(?:^|_)(?:has|is|requires?)_|^prior_auth", None),
    (
        rf"(?:pass(?:word|wd|phrase|code)|_pwd|(?:db|smtp|user|admin|mail|proxy)_?pass){_SUFFIX}$",
        Name.PASSWORD,
    ),
    (rf"(?:^|^(?:proxy|set|http|x\w*|request|session|auth)_)(?:authorization|cookie){_SUFFIX}$", Name.HEADER),
    (r"^(?:token|pass|jwt|bearer)$|(?:^|_)(?:auth|authentication|authorization|credentials?)$", Name.WEAK),
    (r"(?:access|refresh|auth|api|bearer)_?tokens$|token(?:_?\d{1,2}|_value)?$|sessid$|_jwt$", Name.SECRET),
    (rf"^x_(?!.*(?:{_PLAIN_KEYS})).*_key$", Name.SECRET),
    (rf"(?:secret|(?:{_KEY_KINDS})_?key|_auth_header){_SUFFIX}$", Name.SECRET),
)

_NOT_DONE = r"""(?![\\"'=: ]{1,12}+\[redacted\])"""
_AFTER_NAME = (
    rf"""(?:(?P<pair>{QUOTE},\s{{0,40}}(?P<field>{QUOTE}value{QUOTE}: ?)?(?=b?{QUOTE}))"""
    rf"""|(?P<set>(?P<closed>{QUOTE}\]?)?(?:\*\*|`)?[ \t]{{0,8}}(?:=>|:=|=(?!=)|:(?!:)(?:\*\*(?= ))?)"""
    rf"""(?:\s{{0,40}}(?={QUOTE})(?(closed)|(?!))|[ \t]{{0,8}}))"""
    r"""|(?P<tag>>)|(?P<said>(?: is| was| provided)?:? ))"""
    rf"""(?P<list>\[\s{{0,40}}(?={QUOTE}))?(?:b?(?P<quote>{QUOTE}|(?(set)`(?=[^\s`]{{1,200}}+`)|(?!))))?"""
)
_NOT_A_VALUE = (
    r"(?:(?:none|null|nil|true|false|undefined|required|missing|invalid|expired|revoked|incorrect|wrong|empty"
    r"|unknown|optional|str|string|int|bool|any|yes|no|unset|denied|failed|bearer|basic)\.?"
    r"|\*+|x{3,}|\(\w+\) ?|\.{3}|\$\{?[a-z_]+\}?|your[_-][a-z_-]+|<[a-z _-]+>"
    r"|\{\{?[a-z_. ]+\}\}?)\Z|\[redacted\]"
)
_CODE = r"[A-Za-z_]+(?:\.[A-Za-z_]+)*[(\[]|(?:self|os|process|settings|config|args)\.|(?:https?:)?//"
# "Could not refresh the token: invalid_grant" gives the reason, which is what its reader came for.
_REASON = (
    r"(?:(?:[a-z_]+\.)*[A-Z][A-Za-z]*(?:Error|Exception)|[Tt]imeout|[Uu]nauthorized|[Ff]orbidden"
    r"|(?:invalid|unauthorized|unsupported|missing|expired|access)_[a-z_]+)[:.]?\Z"
)
_BARE = r"""[^\s&,;"'`<>)}\]\\]"""
_BARE_PASSWORD = r"""(?:[^\s&,;"'`<>)}\]\\]|[&,;'<>)}\]](?![\w-]{1,40}=)(?=[\w!@#$%^*]))"""
_SCHEMES = "bearer|basic|token|apikey|api-key|key|bot|negotiate|ntlm|sharedkey|ssws|dpop"
_ENCODED = r"%([0-9a-fA-F]{2})|\\u00([0-9a-fA-F]{2})"
_ENCODED_MARKS = ("%3d", "%3a", "%20", "%2f", "%22", "%25", "\\u003", "\\u002")
_PEEK = 64


@cache
def _re(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.ASCII)


def has_stem(text: str) -> bool:
    """Whether the text has a part of any credential's name."""
    return any(map(text.lower().__contains__, _STEMS))


@lru_cache(maxsize=4096)
def kind_of_name(name: str) -> Name | None:
    """What a field, header or variable of this name holds. Give it the name's last 64 characters."""
    if not has_stem(name):
        return None
    words = _re(r"(?<=[a-z0-9])(?=[A-Z])|[^A-Za-z0-9]+").sub("_", name.strip()).lower().strip("_")
    is_variable = name.isupper() and _re(rf"(?!.*(?:{_PLAIN_KEYS})).+_(?:key|pass)$").match(words)
    kinds = (kind for pattern, kind in _NAMES if _re(pattern).search(words))
    return next(kinds, Name.OPAQUE if is_variable else None)


def looks_generated(value: str) -> bool:
    """Stricter than `looks_random`: a long stretch of letters and digits with no break in it."""
    return bool(_re(r"(?=[A-Za-z]*+\d)(?=\d*+[A-Za-z])[A-Za-z0-9]{14}").search(value[:_PEEK]))


def looks_random(value: str) -> bool:
    """Whether a value could be a generated credential and not a word."""
    start = value[:_PEEK]
    if len(start) < 6 or " " in start:
        return False
    return len(start) >= 16 or not _re(r"[A-Z]?[a-z]+\.?|[A-Z]+|[\d.]+").fullmatch(start)


def find(text: str, *, strict: bool, decodings: int = 2) -> list[Span]:
    """The stretches that are credentials, in no order. `strict` trusts a weak name whatever its value."""
    # One character for each of the text's, so that positions agree.
    lower = (text if text.isascii() else text.encode("ascii", "replace").decode()).lower()
    if len(text) < 120 and not _any_mark().search(lower):
        return []
    spans: list[Span] = []
    for sign, shapes in _shapes_by_sign().items():
        for mark, pattern in shapes if sign in lower else ():
            if mark in lower:
                spans += _shaped(text, _re(pattern))
    if "=" in text or "@" in text:
        for mark, pattern in IN_URLS:
            if mark in lower:
                spans += (match.span(1) for match in _re(pattern).finditer(lower))
    for stem in _STEMS:
        if stem in lower:
            spans += _named(text, lower, stem, strict)
    if decodings and ("%" in text or "\\" in text) and any(mark in lower for mark in _ENCODED_MARKS):
        spans += _encoded(text, strict, decodings - 1)
    return spans


@cache
def _shapes_by_sign() -> dict[str, list[tuple[str, str]]]:
    """Looking for one character is many times quicker than for a word, and rules out most shapes in prose."""
    groups: dict[str, list[tuple[str, str]]] = {}
    for mark, pattern in SHAPES:
        groups.setdefault(next((sign for sign in "_-/" if sign in mark), ""), []).append((mark, pattern))
    return groups


@cache
def _any_mark() -> re.Pattern[str]:
    marks = {*_STEMS, *_ENCODED_MARKS, *(mark for mark, _ in SHAPES + IN_URLS)}
    return re.compile("|".join(map(re.escape, sorted(marks))))


def _shaped(text: str, shape: re.Pattern[str]) -> Iterator[Span]:
    # The end of a word ("task-"), or the middle of a base64 blob, begins nothing. "\n" is not a word's end.
    inside = _re(r"(?<=[A-Za-z0-9])(?<!\\[nrt])|(?<=[A-Za-z0-9_-]{24})|(?<=[A-Za-z0-9+/]{40})(?=A)")
    for match in shape.finditer(text):
        if shape.groups or text.startswith("-----", match.start()) or not inside.match(text, match.start()):
            yield match.span(shape.groups)
        elif match.end() - match.start() < 4096:  # a word's end may have swallowed the start of a real key
            later = _re(r"[_-]").search(text, match.start(), match.end())
            if later and (again := shape.match(text, later.end())) and not inside.match(text, later.end()):
                yield again.span()


def _named(text: str, lower: str, stem: str, strict: bool) -> Iterator[Span]:
    pattern = _re(rf"{stem}[\w-]{{0,24}}+(?P<end>){_NOT_DONE}{_AFTER_NAME}")
    position = 0
    while match := pattern.search(lower, position):
        position = match.end("end")
        if (
            match["said"]
            and not match["quote"]
            and _re(r"[a-z]{0,15}+(?:\s|[.,]\s|\Z)").match(lower, match.end())
        ):
            flagged = "--" in lower[max(0, match.start() - 12) : match.start()]
            if not flagged:
                continue  # the commonest case by far: the word stands in a sentence
        before = lower[max(0, match.start() - 40) : match.start()]
        rest = before.rstrip("abcdefghijklmnopqrstuvwxyz0123456789_-")
        name = text[match.start() - len(before) + len(rest) : position]
        if rest.endswith(("api ", "secret ", "access ", "private ", "unexpected ")):
            name = f"{rest.split()[-1]}_{name}"
        kind = kind_of_name(name)
        if kind and _introduces_value(match, name, kind, rest):
            for span in _values(text, match, name, kind, strict):
                yield span
                position = max(position, span[1])


def _introduces_value(match: re.Match[str], name: str, kind: Name, before: str) -> bool:
    if (
        match["pair"] and not match["field"]
    ):  # ("x-api-key", "…") is a header; ["password", "email"] is a list
        if name.startswith("--"):  # a command's arguments
            return not match.string.startswith("-", match.end())
        return (kind is Name.HEADER or "-" in name) and before.rstrip("\\\"'b \n").endswith(("(", "["))
    return before.endswith(("<", ":")) if match["tag"] else True


def _values(text: str, match: re.Match[str], name: str, kind: Name, strict: bool) -> Iterator[Span]:
    start, quote = match.end(), match["quote"]
    if quote:
        body = _up_to(quote)
    elif match["tag"]:
        body = r"[^<\n]*"
    elif kind is Name.HEADER and not match["said"]:
        yield from _header(text, start, name)
        return
    else:
        body = (_BARE_PASSWORD if kind is Name.PASSWORD else _BARE) + "*+"
    peeked = _re(body).match(text, start, start + _PEEK)
    value = peeked[0] if peeked else ""
    if not value or text.startswith(REDACTED, start) or _re(_NOT_A_VALUE).match(value.lower()):
        return
    if not _is_secret(text, match, name, kind, value, strict):
        return
    while whole := _re(body).match(text, start):
        yield whole.span()
        following = match["list"] and _re(rf"{QUOTE},\s{{0,40}}{QUOTE}").match(text, whole.end())
        if not following:
            return
        start = following.end()


def _up_to(quote: str) -> str:
    """The inside of a string that opened with this quote. JSON inside JSON has a deeper escape."""
    mark, depth = quote[-1], len(quote) - 1
    return (
        rf"(?:[^{mark}\\\n]++|(?!\\{{{depth}}}{mark})\\++{mark}?)*+"
        if depth
        else rf"(?:[^{mark}\\\n]++|\\.)*+"
    )


def _is_secret(text: str, match: re.Match[str], name: str, kind: Name, value: str, strict: bool) -> bool:
    if kind is Name.OPAQUE:
        return looks_generated(value)
    if match["said"] and not name.startswith("--"):
        if kind is Name.PASSWORD and (match["quote"] or match["said"] != " "):
            return bool(match["quote"]) or bool(_re(r"(?=.*[A-Za-z])(?=.*\d)\S{6}").match(value))
        return bool(_re(r"(?=.*[A-Za-z])(?=(?:\D*\d){3})[\w+/=.-]{16,}\Z").match(value))
    if match["quote"] or match["tag"]:
        return kind is not Name.WEAK or looks_random(value) or (strict and name.lower() == "token")
    if value[0] in "{[(-":  # a template, a list or the next option, unless what follows is no name
        return looks_generated(value)
    if _re(_CODE).match(value) or value.lower() == name.lower():
        return False
    if match["closed"]:  # unquoted after a quoted name: a number or a variable
        return kind is Name.PASSWORD and value.isdigit() or (len(value) >= 16 and looks_random(value))
    if match["set"] == "=":
        return kind is not Name.WEAK or name.lower() == "token" or looks_random(value)
    if _re(_REASON).match(value):
        return False
    if kind is Name.WEAK:
        return looks_random(value)
    in_a_sentence = name[:2].lower() != "x-" and _re(r"[A-Za-z']{1,15},? [A-Za-z0-9]").match(
        text, match.end()
    )
    return looks_random(value) or (len(value) > 3 and not in_a_sentence)


def _header(text: str, start: int, name: str) -> Iterator[Span]:
    line = r"""(?:[^\r\n"'\\]|(?<==)\\{0,7}"[^"\r\n]{0,2000}+")*+"""
    if "cookie" in name.lower():
        pattern = rf"((?=[\w.%-]{{1,80}}=|[\w.%-]{{16}}){line})"
    else:
        pattern = (
            rf"((?i:digest|oauth|aws4-hmac-sha256|signature|hawk) (?=\w{{1,40}}=){line}"
            rf"|(?i:{_SCHEMES}) {{1,4}}(?![\[${{]){_BARE}++"
            rf"|(?:[A-Za-z-]{{2,20}} )?(?=[\w+/.:-]{{0,40}}?[A-Za-z]\d|[\w+/.:-]{{16}}){_BARE}{{6,}}+)"
        )
    if match := _re(pattern).match(text, start):
        yield match.span(1)


def _encoded(text: str, strict: bool, decodings: int) -> Iterator[Span]:
    """Finds credentials behind %XX and \\u00XX, and says where they lie in the text as it is."""
    escape = _re(_ENCODED)
    decoded = escape.sub(lambda match: chr(int(match[1] or match[2], 16)), text)
    spans = find(decoded, strict=strict, decodings=decodings) if len(decoded) < len(text) else []
    if not spans:
        return
    places, saved = [], [0]
    for match in escape.finditer(text):
        places.append(match.start() - saved[-1])
        saved.append(saved[-1] + len(match[0]) - 1)
    for start, end in spans:
        yield start + saved[bisect_left(places, start)], end + saved[bisect_left(places, end)]
