"""Leaves of an error's text what a caller or a model may see."""

import re
from typing import Any

from firstcause.projections.classification import bodies
from firstcause.projections.secrets.redaction import redact, redact_text

_LONGEST = 400
_READ = 64 * 1024
_TRACEBACK = "Traceback (most recent call last)"
# Frames as Python, JavaScript, Java, .NET, Go, Ruby, PHP and Rust print them.
_FRAME = (
    r"""File ["'].{1,500}["'], line \d"""
    r"""|at (?=\S{1,300}\.|.{1,800}(?::\d+|>)\)$)"""
    r"""(?:async |new )?[\w$.<>/`\[\] -]{1,300}\(.{0,500}\)(?: in .*| ~?\[.*| \{)?$"""
    r"|at (?:async )?\S{1,500}:\d+(?::\d+)?$|\.\.\. \d+ (?:more|common)"
    r"|(?:from )?\S{1,500}\.rb:\d+:in |#\d+ (?:/|\{main)"
    r"|(?i:stack ?(?:back)?trace):?$|\S{1,500}\.go:\d+(?: \+0x\w+)?$|goroutine \d+ \["
    r"|[\w./*()]{1,300}\.\w+\((?:0x.*|\.\.\.)?\)$"
    r"|\d+: +(?:0x\w+ - )?[\w<]+::|During handling of the above|The above exception was|[-+]{5,}"
)
_INLINE_FRAMES = (
    rf"""(?:{re.escape(_TRACEBACK)}|File "[^"]{{1,500}}", line \d"""
    rf"""|\bat [\w$.<>]{{1,200}} ?\([^()]{{1,500}}:\d+\)).*"""
)
# How validators and databases quote the value that they rejected.
_VALUES = (
    (r"(?s) ?\[type=\w+, input_value=.*?(?:, input_type=[\w.]+\]|\Z)", ""),
    (r"input_value=.*", ""),
    (r"For further information visit \S+", ""),
    (r"(?s)\n\s?Failed validating .*", ""),
    (
        r"(?m)(^|: )(?:['\"\[{].{0,400}?['\"\]}]|-?[\d.]{1,40}) (is not (?:of type|one of|valid"
        r"|a ')|is too |does not match '|is (?:less|greater) than)",
        r"\1the value \2",
    ),
    (r"Input tag '.{0,200}?' found", "Input tag found"),
    (r", value: .*", ""),
    (r"(Key \([^()]{1,200}\))=\(.*", r"\1"),
    (r"(?m)(?:Failing row contains|^LINE \d+:|^\s?\[(?:SQL|parameters): ).*", ""),
    (
        r"(invalid input (?:syntax|value) for [\w ]{1,60}"
        r"|invalid literal for int\(\) with base \d+|could not convert string to float): .*",
        r"\1",
    ),
)
_BODY = r"""(?i)\[?\s{0,20}\{\s{0,20}\\?["']|<!doctype|<html|<\?xml"""
_FIELDS = (
    r"(?m)^([\w.\[\]-]{1,200})\n {2}\S.{0,300}\[type=",
    r"(?:^|[;\n] ?)([\w.\[\]-]{1,200}): (?:Field required|Input should|Extra inputs|String should"
    r"|Value error)",
    r"'([\w.-]{1,200})' is a required property",
    r"(?:required (?:positional |keyword-only )?arguments?:|unexpected keyword argument) '(\w{1,200})'",
    r"(?:Missing required|Unknown) parameter in [\w.]{1,200}: \"(\w{1,200})\"",
)


def safe_text(message: str) -> str:
    """One short line with no credential, stack trace, body or rejected value."""
    # Credentials go first, while they are whole: a cut could leave half of one that no longer looks like one.
    text = _without_details(_ends(redact_text(message)))
    text = re.sub(
        r"\x1b\[[\d;]{0,20}[A-Za-z]|[\u200b-\u200f\u202a-\u202e\u2066-\u2069\ud800-\udfff]", "", text
    )
    text = redact_text(" ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text).split()))
    return text if len(text) <= _LONGEST else text[: _LONGEST - 1] + "…"


def _ends(text: str) -> str:
    """A long traceback names its error last."""
    if len(text) <= _READ:
        return text
    return text[:_READ] + ("\n" + text[-2000:].partition("\n")[2] if _TRACEBACK in text[:_READ] else "")


def _without_details(text: str) -> str:
    text = _without_values(_without_stack(text))
    if not (start := re.search(_BODY, text)):
        return text
    before, body = text[: start.start()], text[start.start() :]
    title = re.search(r"<(?:title|Message)>([^<]{1,200})<", body)
    inner = title[1] if title else bodies.read(body).message or ""
    inner = re.split(_BODY, _without_values(_without_stack(inner)), maxsplit=1)[0]
    before = before.rstrip(" -:=.\n")
    return f"{before}: {inner or '…'}" if before else inner


def _without_values(text: str) -> str:
    for pattern, replacement in _VALUES:
        text = re.sub(pattern, replacement, text)
    return text


def _without_stack(text: str) -> str:
    if not re.search(_BODY, text):
        text = re.sub(r"\\n(?= +(?:File |at ))|\\n\\t", "\n ", text)
    kept, in_traceback = [], False
    for line in filter(None, text.split("\n")):
        line = re.sub(r"^ {2,40}[|+] ", "", line)  # the margin of an exception group
        if line.rstrip().endswith(f"{_TRACEBACK}:"):
            kept.append(line.partition(_TRACEBACK)[0].removesuffix("Exception Group "))
            in_traceback = True
        elif re.match(_FRAME, line.strip()):
            in_traceback = in_traceback or line.lstrip().startswith("File ")
        elif not (in_traceback and line[:1] in (" ", "\t", "\r")):
            in_traceback = False
            kept.append(line if re.match(_BODY, line) else re.sub(_INLINE_FRAMES, "", line))
    return "\n".join(kept)


def fields_in(message: str) -> list[str]:
    """The fields that a validator's text names."""
    return [field for pattern in _FIELDS for field in re.findall(pattern, message[:_READ])]


def split(error: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A message with a stack trace, a body or rejected values is cut down, and restricted as a whole."""
    restricted: dict[str, Any] = {}
    moved: dict[str, Any] = {}

    def public(signal: dict[str, Any], path: str) -> dict[str, Any]:
        shown: dict[str, Any] = {}
        for name, value in signal.items():
            if name in ("stack", "body"):
                if value is not None:
                    (moved if path else restricted)[path + name] = value
            elif name in ("causes", "members", "context") and isinstance(value, list):
                shown[name] = [public(item, f"{path}{name}.{i}.") for i, item in enumerate(value)]
            elif name == "message" and isinstance(value, str) and _has_details(value):
                moved[path + name] = value
                shown[name] = safe_text(value)
            else:
                shown[name] = value
        return shown

    shown = public(redact(error), "")
    if moved:
        own = {"stack": restricted["stack"]} if "stack" in restricted else {}
        restricted["stack"] = own | moved
    return shown, restricted


def _has_details(message: str) -> bool:
    return len(message) > _READ or _without_details(message) != message
