"""Arguments and options that several commands take."""

import getpass
import re
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import typer

_AGE = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?([smhdw])")
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def moment(text: str) -> datetime:
    """An ISO date or time, in UTC unless it names a zone, or an age such as 2h."""
    try:
        if age := _AGE.fullmatch(text.strip().lower()):
            return datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: float(age[1])})
        given = datetime.fromisoformat(text.strip().upper())
    except (ValueError, OverflowError):
        raise typer.BadParameter(
            "give a date (2026-12-31), a time (2026-12-31T10:00Z) or an age (30m, 2h, 7d)"
        ) from None
    return given if given.tzinfo else given.replace(tzinfo=UTC)


def labels_of(pairs: list[str] | None, given_as: str = "--label") -> dict[str, str]:
    labels: dict[str, str] = {}
    for name, equals, value in (pair.partition("=") for pair in pairs or ()):
        if not (name and equals) or labels.setdefault(name, value) != value:
            raise typer.BadParameter("write it as KEY=VALUE, with one value for a key", param_hint=given_as)
    return labels


def login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        raise typer.BadParameter("this user has no login name", param_hint="--actor") from None


def text_option(name: str, help: str, metavar: str = "NAME") -> Any:
    return typer.Option(name, help=help, metavar=metavar)


def time_option(name: str, help: str) -> Any:
    return typer.Option(
        name, help=f"{help}: an ISO date or time, or an age like 2h.", parser=moment, metavar="TIME"
    )


RunId = Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")]
Since = Annotated[datetime | None, time_option("--since", "At or after this")]
Until = Annotated[datetime | None, time_option("--until", "Before this")]
Labels = Annotated[list[str] | None, text_option("--label", "With this label. Repeatable.", "KEY=VALUE")]
Actor = Annotated[str | None, text_option("--actor", "Who does this. Your login name by default.")]
Reason = Annotated[str | None, text_option("--reason", "Why, for the log.", "TEXT")]
Step = Annotated[int | None, typer.Option("--step", min=0, metavar="N", help="Of this step, counted from 0.")]
Limit = Annotated[
    int | None, typer.Option("--limit", "-n", min=1, max=10**9, metavar="N", help="At most so many.")
]
Exact = Annotated[
    bool, typer.Option("--exact", help="Content whole and as stored, with credentials not masked.")
]
