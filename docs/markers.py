"""The generated parts of a page. Each stands between `<!--generated:NAME-->` and `<!--/generated-->`."""

import re
from collections.abc import Callable, Iterable, Sequence

_PART = re.compile(r"(<!--generated:(\w+)-->\n).*?(<!--/generated-->)", re.DOTALL)


def names_in(page: str) -> list[str]:
    return [part[2] for part in _PART.finditer(page)]


def filled(page: str, text_of: Callable[[str], str]) -> str:
    return _PART.sub(lambda part: f"{part[1]}\n{text_of(part[2])}\n\n{part[3]}", page)


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def table(heading: Sequence[str], rows: Iterable[Sequence[str]], align: str = "---") -> str:
    """`align` is for every column but the first."""
    rule = ["---", *[align] * (len(heading) - 1)]
    return "\n".join(
        f"|{'|'.join(cell.replace('|', '&#124;') for cell in row)}|" for row in (heading, rule, *rows)
    )
