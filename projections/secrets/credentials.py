"""Finds where a text holds credentials, by the name they go under and by their shape.

Every pattern begins with a literal and runs only on a text that has it. A candidate is judged on a bounded
stretch, and only one that is accepted is read to its end, so time is linear. A text that consists of little
but candidates would still cost many times what prose does, and is hidden whole instead.
"""

import enum
import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import accumulate, groupby
from operator import sub

from firstcause.projections.secrets import forms
from firstcause.projections.secrets.credential_shapes import IN_URLS, QUOTE, SHAPES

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
# All that `_NAMES` allows after a name's last stem. It rules most words out before they are looked at.
_ENDING = (
    r"(?:word|wd|phrase|code|entication|orization|{gap}header)?{gap}"
    r"(?:s|[0-9][0-9]?|value|string|hash|confirmation|header|base)?{gap}"
)
_ENDS_IN_A_STEM = rf"(?:{'|'.join(_STEMS)}){_ENDING.format(gap='[^a-z0-9]*+')}\Z"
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

# All that can follow a name's stem. Testing one character is quicker than trying each form.
_MAY_GO_ON = r"""(?=[\w\\"'*`\t :=>-])"""
# Too common to be judged each time: "key" alone, and a token that is too short to look random.
_HARMLESS_IN_JSON = {
    "key": r"""(?!(?<=["']key)[\\"'])""",
    "token": r"""(?!(?<="token)": ?"(?: |[^"\\]{0,5}"))""",
}
_NOT_DONE = r"""(?![\\"'=: ]{1,12}+\[redacted\])"""
# In a sentence, only a quotation or a word with a digit can be a credential. After an option, any word can.
_IN_A_SENTENCE = rf"(?=(?:\[\s{{0,40}})?b?{QUOTE}|(?=\S{{6}})[^\s\d]{{0,63}}+\d)"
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
_BARE_PASSWORD = r"""(?:[^\s&,;"'`<>)}\]\\]|[&,;'<>)}\]](?![\w-]{1,40}=)(?=[\w!@#$%^*]))*+"""
_SCHEMES = "bearer|basic|token|apikey|api-key|key|bot|negotiate|ntlm|sharedkey|ssws|dpop"
_ENCODED = r"(%[0-9a-fA-F]{2}|\\u00[0-9a-fA-F]{2})"
_ENCODED_MARKS = ("%3d", "%3a", "%20", "%2f", "%22", "%25", "\\u003", "\\u002")
_DECODINGS = 2
_PEEK = 64
_BEHIND = 40
_SHORT = 120
# A unit of work costs about as much as 40 characters of prose.
_FREE_WORK = 60_000
_CHARACTERS_PER_WORK = 8
_WORK_OF_A_SHAPE = 2
_WORK_OF_A_CANDIDATE = 1.4
_WORK_OF_A_JUDGEMENT = 3.6
_WORK_OF_A_NEW_NAME = 14
_WORK_OF_A_NEW_FIND = 4
_WORK_OF_A_FIELD = 6
_WORK_OF_PLACING = 4  # a credential that was found in decoded text
_ESCAPES_PER_WORK = 2


@cache
def _re(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.ASCII)


def has_stem(text: str) -> bool:
    """Whether the text has a part of any credential's name."""
    return any(map(text.lower().__contains__, _STEMS))


def lowered(text: str) -> str:
    """One character for each of the text's, so that positions agree."""
    return (text if text.isascii() else text.encode("ascii", "replace").decode()).lower()


@cache
def name_endings() -> list[tuple[str, re.Pattern[str]]]:
    """Each stem, with what matches it in lower-cased text where it may end a name: not in "author"."""
    ending = _ENDING.format(gap="[_-]{0,8}+")
    return [(stem, _re(rf"{stem}(?={ending}(?![a-z0-9]))")) for stem in _STEMS]


def shape_marks(lower: str) -> list[str]:
    """Those that the text has, whether or not its slashes are escaped."""
    # A URL holds a password only before an @.
    marks = {"@", *_ENCODED_MARKS, *(mark for mark, _ in SHAPES + IN_URLS if mark[0] != ":")}
    words = {max(mark.split("/"), key=len) if mark.count("/") > 1 else mark for mark in marks}
    return [word for word in sorted(words) if word in lower]


@lru_cache(maxsize=4096)
def kind_of_name(name: str) -> Name | None:
    """What a field, header or variable of this name holds. Give it the name's last 64 characters."""
    if not _re(_ENDS_IN_A_STEM).search(name.lower()):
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


def find(text: str, *, strict: bool) -> list[Span]:
    """The stretches that are credentials, in no order. `strict` trusts a weak name whatever its value."""
    if len(text) < _SHORT and not _any_mark().search(text.lower()):
        return []
    try:
        return _Search(strict, _FREE_WORK + len(text) // _CHARACTERS_PER_WORK).spans(text, _DECODINGS)
    except _TooDense:
        return [(0, len(text))]


class _TooDense(Exception):
    pass


class _Search:
    __slots__ = ("strict", "work_left")

    def __init__(self, strict: bool, work_left: float) -> None:
        self.strict = strict
        self.work_left = work_left

    def spans(self, text: str, decodings: int) -> list[Span]:
        lower = lowered(text)
        spans: list[Span] = []
        for sign, shapes in _shapes_by_sign().items():
            for mark, pattern in shapes if sign in lower else ():
                if mark in lower:
                    self._spend(lower.count(mark) * _WORK_OF_A_SHAPE)
                    spans += _shaped(text, _re(pattern))
        stems = [stem for stem in _STEMS if stem in lower]
        for stem in stems:
            spans += self._named(text, lower, stem, (_DECODINGS - decodings) * _WORK_OF_PLACING)
        if stems and (fields := sum(map(lower.count, forms.MARKS))):
            self._spend(fields * _WORK_OF_A_FIELD)
            spans += _in_forms(text, lower)
        if "=" in text or "@" in text:
            for mark, pattern in IN_URLS:
                if mark in lower:
                    spans += (match.span(1) for match in _re(pattern).finditer(lower))
        if decodings and ("%" in text or "\\u00" in text) and any(map(lower.__contains__, _ENCODED_MARKS)):
            spans += self._encoded(text, decodings - 1)
        return spans

    def _spend(self, work: float) -> None:
        self.work_left -= work
        if self.work_left < 0:
            raise _TooDense

    def _named(self, text: str, lower: str, stem: str, work_of_a_find: int) -> list[Span]:
        pattern = _name_pattern(stem, "--" in text, self.strict)
        # The surroundings decide, so those that recur, as in a log, are judged once.
        judged: dict[str, re.Pattern[str] | None] = {}
        names: set[str] = set()
        spans: list[Span] = []
        position, work_left = 0, self.work_left
        for match in pattern.finditer(lower):
            start, end = match.span()
            if start < position:  # inside the credential before
                continue
            work_left -= _WORK_OF_A_CANDIDATE
            if work_left < 0:
                break
            around = text[start - _BEHIND : end + _PEEK] if start >= _BEHIND else ""
            if around and around in judged:
                value = judged[around]
            else:
                known = len(names)
                value = judged[around] = _value_pattern(text, match, self.strict, names)
                work_left -= _WORK_OF_A_JUDGEMENT + (_WORK_OF_A_NEW_FIND if value else 0)
                work_left -= (len(names) - known) * _WORK_OF_A_NEW_NAME
            while value and (whole := value.match(text, end)):
                position = whole.end()
                spans.append((end, position))
                work_left -= work_of_a_find
                following = match["list"] and _re(rf"{QUOTE},\s{{0,40}}{QUOTE}").match(text, position)
                if not following:
                    break
                end = following.end()
        self._spend(self.work_left - work_left)
        return spans

    def _encoded(self, text: str, decodings: int) -> list[Span]:
        """Finds credentials behind %XX and \\u00XX, and says where they lie in the text as it is."""
        parts = _re(_ENCODED).split(text)
        if len(parts) == 1:
            return []
        self._spend(len(parts) // 2 // _ESCAPES_PER_WORK)
        decoded = parts.copy()
        decoded[1::2] = map(_character_of, parts[1::2])
        spans = self.spans("".join(decoded), decodings)
        if not spans:
            return []
        ends = list(accumulate(map(len, decoded)))
        saved = list(map(sub, accumulate(map(len, parts)), ends))
        return [
            (start + saved[bisect_left(ends, start)], end + saved[bisect_left(ends, end)])
            for start, end in spans
        ]


@cache
def _character_of(escape: str) -> str:
    return chr(int(escape[-2:], 16))


@cache
def _name_pattern(stem: str, has_options: bool, strict: bool) -> re.Pattern[str]:
    """A name that ends in this stem, up to where its value would begin."""
    ending, said = _ENDING.format(gap="[_-]{0,8}+"), "" if has_options else _IN_A_SENTENCE
    after = (
        rf"""(?:(?P<pair>{QUOTE},\s{{0,40}}(?P<field>{QUOTE}value{QUOTE}: ?)?(?=b?{QUOTE}))"""
        rf"""|(?P<set>(?P<closed>{QUOTE}\]?)?(?:\*\*|`)?[ \t]{{0,8}}(?:=>|:=|=(?!=)|:(?!:)(?:\*\*(?= ))?)"""
        rf"""(?:\s{{0,40}}(?={QUOTE})(?(closed)|(?!))|[ \t]{{0,8}}))"""
        rf"""|(?P<tag>>)|(?P<said>(?: is| was| provided)?:? ){said})"""
        rf"""(?P<list>\[\s{{0,40}}(?={QUOTE}))?(?:b?(?P<quote>{QUOTE}|(?(set)`(?=[^\s`]{{1,200}}+`)|(?!))))?"""
    )
    harmless = "" if strict and stem == "token" else _HARMLESS_IN_JSON.get(stem, "")
    return _re(rf"{stem}{_MAY_GO_ON}{harmless}(?>{ending}(?![\w-]))(?P<end>){_NOT_DONE}{after}")


@cache
def _shapes_by_sign() -> dict[str, list[tuple[str, str]]]:
    """Looking for one character is many times quicker than for a word, and rules out most shapes in prose."""
    groups: dict[str, list[tuple[str, str]]] = {}
    for mark, pattern in SHAPES:
        groups.setdefault(next((sign for sign in "_-/" if sign in mark), ""), []).append((mark, pattern))
    return groups


@cache
def _any_mark() -> re.Pattern[str]:
    """Grouped by first letter, since alternatives are tried one by one."""
    marks = sorted({*_STEMS, *_ENCODED_MARKS, *(mark for mark, _ in SHAPES + IN_URLS)})
    groups = groupby(marks, key=lambda mark: mark[0])
    return re.compile(
        "|".join(
            f"{re.escape(first)}(?:{'|'.join(re.escape(m[1:]) for m in same)})" for first, same in groups
        )
    )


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


def _in_forms(text: str, lower: str) -> Iterator[Span]:
    for name, start, end in forms.fields_in(text, lower):
        kind, value = kind_of_name(name[-64:]), text[start : min(end, start + _PEEK)]
        if kind and value and not _re(_NOT_A_VALUE).match(value.lower()):
            looks_secret = {Name.WEAK: looks_random, Name.OPAQUE: looks_generated}.get(kind, bool)
            if looks_secret(value):
                yield start, end


def _value_pattern(text: str, match: re.Match[str], strict: bool, names: set[str]) -> re.Pattern[str] | None:
    """What reads the credential after this name, or None if none follows. Adds the name to `names`."""
    lower, start = match.string, match.start()
    before = lower[max(0, start - _BEHIND) : start]
    if (
        match["said"]
        and not match["quote"]
        and "--" not in before[-12:]
        and _re(r"[a-z]{0,15}+(?:\s|[.,]\s|\Z)").match(lower, match.end())
    ):
        return None  # the word stands in a sentence
    rest = before.rstrip("abcdefghijklmnopqrstuvwxyz0123456789_-")
    name = text[start - len(before) + len(rest) : match.end("end")]
    if rest.endswith(("api ", "secret ", "access ", "private ", "unexpected ")):
        name = f"{rest.split()[-1]}_{name}"
    names.add(name)
    kind = kind_of_name(name)
    if not (kind and _introduces_value(match, name, kind, rest)):
        return None
    if quote := match["quote"]:
        body = _re(_up_to(quote))
    elif match["tag"]:
        body = _re(r"[^<\n]*")
    elif kind is Name.HEADER and not match["said"]:
        return _header("cookie" in name.lower())
    else:
        body = _re(_BARE_PASSWORD if kind is Name.PASSWORD else f"{_BARE}*+")
    end = match.end()
    peeked = body.match(text, end, end + _PEEK)
    value = peeked[0] if peeked else ""
    if not value or text.startswith(REDACTED, end) or _re(_NOT_A_VALUE).match(value.lower()):
        return None
    return body if _is_secret(text, match, name, kind, value, strict) else None


def _introduces_value(match: re.Match[str], name: str, kind: Name, before: str) -> bool:
    if (
        match["pair"] and not match["field"]
    ):  # ("x-api-key", "…") is a header; ["password", "email"] is a list
        if name.startswith("--"):  # a command's arguments
            return not match.string.startswith("-", match.end())
        return (kind is Name.HEADER or "-" in name) and before.rstrip("\\\"'b \n").endswith(("(", "["))
    return before.endswith(("<", ":")) if match["tag"] else True


@cache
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


@cache
def _header(is_cookie: bool) -> re.Pattern[str]:
    line = r"""(?:[^\r\n"'\\]|(?<==)\\{0,7}"[^"\r\n]{0,2000}+")*+"""
    if is_cookie:
        return _re(rf"(?=[\w.%-]{{1,80}}=|[\w.%-]{{16}}){line}")
    return _re(
        rf"(?i:digest|oauth|aws4-hmac-sha256|signature|hawk) (?=\w{{1,40}}=){line}"
        rf"|(?i:{_SCHEMES}) {{1,4}}(?![\[${{]){_BARE}++"
        rf"|(?:[A-Za-z-]{{2,20}} )?(?=[\w+/.:-]{{0,40}}?[A-Za-z]\d|[\w+/.:-]{{16}}){_BARE}{{6,}}+"
    )
