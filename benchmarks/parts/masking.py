"""The CPU time of masking one MiB of odd text, against that of prose.

In JSON, runs of values that hold no credential's name are passed over, and the rest is read value by value.
Each list here ends with a secret. A text that would take too long is hidden whole, and none of it is shown.
"""

import functools
import time

from benchmarks.figures import Figures, Setting, Table, interleaved
from firstcause.projections.secrets.redaction import REDACTED, mask

_COLUMN = "Times the cost of prose"
_PROSE = "The order was shipped on time. "
_TEXTS = (
    "A_KEY=",
    "key ",
    "token%253Dx%20",
    "pass: a1b2c3d4 ",
    "SERVICE_API_KEY=§abcd1234efgh\n",
    "SERVICE_§_API_KEY=abcd1234efgh5678\n",
    "key['§'] ",
    "key[] ",
)
_JSON_ITEMS = (
    '{"id":"§","author":"Ann §","url":"https://shop.example/§"}',
    '{"a":1}',
    r'"{\"key\":\"§\"}"',
    "1",
    "[]",
    '{"§":[[[[[1]]]]]}',
    r'"§\n"',
    r'"\/§"',
    "{'a':1}",
    '{"token":"§"}',
    r'"{\"password\":\"§\"}"',
)


def _repeated(unit: str, size: int) -> str:
    """Each § becomes another number."""
    count = size // len(unit.replace("§", "0000"))
    return "".join(unit.replace("§", f"{number % 2**16:04x}") for number in range(count))


def _cpu_per_character(text: str) -> float:
    start = time.process_time()
    mask(text)
    return (time.process_time() - start) / len(text)


def measure(setting: Setting) -> Figures:
    size = setting.scaled(2**20, 2**16)
    texts = {f"`{unit.strip()}`": _repeated(unit, size) for unit in _TEXTS}
    for item in _JSON_ITEMS:
        texts[f"A JSON list of `{item}`"] = f'[{_repeated(item + ",", size)}{{"secrets":{{"db":"x"}}}}]'
    texts[_PROSE] = _repeated(_PROSE, size)
    trials = {name: functools.partial(_cpu_per_character, text) for name, text in texts.items()}
    costs = interleaved(trials, setting.scaled(5, 1))
    prose = costs.pop(_PROSE)
    figures = Figures(table=Table(subject="Repeated, with another number for each §"))
    for name, cost in costs.items():
        figures.table.put(name, _COLUMN, cost / prose)
        shown = mask(texts[name])
        figures.table.put(
            name, "Share of the text that is still shown", len(shown.replace(REDACTED, "")) / len(texts[name])
        )
    figures.aim(
        "Masking the oddest text, against prose", "either", max(costs.values()) / prose, "at most", 10
    )
    return figures
