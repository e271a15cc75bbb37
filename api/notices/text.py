"""A notice in words, for chat and mail."""

import re
from datetime import UTC

from firstcause.api import narration
from firstcause.api.notices.notice import Notice, NoticeType

_TITLES: dict[NoticeType, str] = {
    "call.waiting": "A call waits for a decision",
    "write.unknown": "Check whether a write took effect",
    "write.repeated": "A write took effect twice",
    "run.halted": "A run is halted until a person reopens it",
    "run.parked": "A run waits for a person",
    "run.failed": "A run failed",
}
# Together with our own words and a link, these fit the 2,000 characters of a message on Discord.
_NAME_CHARS = 100
_TEXT_CHARS = 400

# No escape works in every service, and most make links and mentions even of plain text. So each character
# that could begin one, or markup, gives way to one that looks like it and means nothing.
_LOOKALIKES = str.maketrans("<>*~`|#_&:./$(", "‹›∗∼ˋ¦♯ˍ＆꞉․∕＄（") | dict.fromkeys(map(ord, "@＠"), "(at)")
_LOOKALIKES |= {ord("＃"): "♯", ord("。"): "․", ord("．"): "․"}
_LIVE = re.compile(
    r"""[<>*~`|#＃@＠]
    | (?<![^\W_])_ | _(?![^\W_])                # emphasis, which no service begins inside a word
    | &(?=\#?\w+;)                              # an entity
    | (?<!\d):(?=[^\s"\[{]) | :(?=[^\s\d"\[{])  # a scheme or an emoji, but not a time or JSON
    | [.．](?=[^\W\d]) | \.(?=\d+\.\d) | 。(?=[a-zA-Z])  # a host's name or address, but not a number
    | (?<!\w)/(?=[\w/])                         # a bot's command, or a link with no scheme
    | \$(?=\$)                                  # a formula
    | (?<=\])\(                                 # a link in Markdown
    """,
    re.VERBOSE,
)


def inert(text: str) -> str:
    """The text on one line, with nothing that a chat or mail program would act on."""
    printable = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    return _LIVE.sub(lambda found: found[0].translate(_LOOKALIKES), printable)


def title_of(notice: Notice) -> str:
    """Holds nothing from the run, since services treat titles in ways of their own."""
    return _TITLES[notice.type]


def body_of(notice: Notice) -> str:
    """Every line begins with our own words, so a run's text can begin no heading, list or quotation."""
    details, cause = notice.data, notice.data.first_cause
    lines = [("Run", details.run_id, _NAME_CHARS), ("Agent", details.agent, _NAME_CHARS)]
    if cause:
        below = f" in the run {cause.run_id}" if cause.run_id != details.run_id else ""
        lines += [
            ("First cause", f"{cause.title}{below} ({cause.category}): {cause.message}", _TEXT_CHARS),
            ("To do", cause.advice, _NAME_CHARS),
        ]
    if details.tool_call_id:
        label = "Call, shortened" if details.arguments_cut else "Call"
        lines.append((label, narration.call_words(details.tool, details.arguments, None), _TEXT_CHARS))
    lines += [("Operation id", details.operation_id, _NAME_CHARS), ("Reason", details.reason, _TEXT_CHARS)]
    if details.expires_at:
        lines.append(("Expires", f"{details.expires_at.astimezone(UTC):%Y-%m-%d %H:%M} UTC", _NAME_CHARS))
    shown = [f"{label}: {narration.brief(inert(text), limit)}" for label, text, limit in lines if text]
    return "\n".join([*shown, f"Open: {details.link}"] if details.link else shown)
