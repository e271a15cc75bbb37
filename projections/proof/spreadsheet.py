"""Events as CSV for a spreadsheet, in which no cell can become a formula."""

import csv
import io
import re
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from firstcause.eventstore import codec
from firstcause.eventstore.stored import Event
from firstcause.projections.secrets.redaction import mask

COLUMNS = (
    *("run_id", "seq", "id", "type", "step", "tool_call_id", "request_id", "caused_by", "at", "recorded_at"),
    *("recorded_by", "tool", "provider", "model", "category", "actor", "late", "erased", "hash", "data"),
)
MAX_CELL = 32_767
"""Excel's limit, in UTF-16 units. What is past it would spill into cells of its own."""
_CUT = "…[cut]"

# Where the list separator is a semicolon, a spreadsheet starts a cell after each one, even within quotes.
# Line breaks and tabs would start one too, and are escaped first.
_FORMULA = re.compile(r"(?:^|(?<=[;,]))(?=[\s\"\u200b\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_FORMULA_IN_JSON = re.compile(r";(?=[\s\"\u200b\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20])")
# Most cells are such names, which need no escape.
_NAME = re.compile("[A-Za-z0-9][A-Za-z0-9_.-]*")
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def header() -> str:
    # Without the byte order mark, Excel reads the file in the machine's code page.
    return "\ufeff" + ",".join(COLUMNS) + "\r\n"


def to_row(event: Event) -> str:
    cells = [_cell(getattr(event, name)) for name in COLUMNS[:-1]]
    return _joined([*cells, _data_cell(mask(event.data))])


def _joined(cells: Iterable[str]) -> str:
    row = io.StringIO()
    csv.writer(row).writerow(cells)
    return row.getvalue()


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value if _NAME.fullmatch(value) else _FORMULA.sub("'", _CONTROL.sub(_escaped, value))
    if isinstance(value, datetime):
        return value.isoformat(timespec="microseconds").replace("+00:00", "Z")
    return "" if value is None else str(value).lower()


def _data_cell(data: Any) -> str:
    """JSON that stays JSON: a semicolon can stand only in a string, where it has an escape."""
    text = codec.dumps(data).decode()[: MAX_CELL + 1]
    text = _FORMULA_IN_JSON.sub(_escaped, _CONTROL.sub(_escaped, text))
    if not text.startswith(("{", "[")):
        text = f"'{text}"
    units = text.encode("utf-16-le")
    if len(units) <= 2 * MAX_CELL:
        return text
    return units[: 2 * (MAX_CELL - len(_CUT))].decode("utf-16-le", "ignore") + _CUT


def _escaped(found: re.Match[str]) -> str:
    return f"\\u{ord(found[0]):04x}"
