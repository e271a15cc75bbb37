"""What a user adds to the built-in rules: their own codes, retry budgets, tools' effects and prices."""

import hashlib
import os
from datetime import date
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, PrivateAttr, ValidationError, model_validator

from firstcause.eventstore.errors import Refused
from firstcause.eventstore.events import Name, Undoing, Writes
from firstcause.eventstore.signals import Category, Classification, Effect, Frozen, Location, Signal
from firstcause.projections.proxy_policy import ProxyPolicy

# Raised with every change to the built-in rules. A test holds it to a digest of their tables.
RULES_VERSION = 3

# "retry" becomes retry_read or retry_write, or gives way to query_receipt, once the call's effect is known.
Remedy = Literal[
    "retry",
    "fix_argument",
    "request_access",
    "query_receipt",
    "try_other_source",
    "regenerate_with_schema",
    "reduce_context",
    "human",
    "stop",
]
Attempts = Annotated[int, Field(ge=1, le=1_000_000, strict=True)]
Seconds = Annotated[float, Field(ge=0, le=365 * 86400, strict=True)]
Dollars = Annotated[float, Field(ge=0, le=10_000, strict=True)]
Text = Annotated[str, Field(min_length=1)]
Entry = TypeVar("Entry")


class Rule(Frozen):
    """Gives a category to the errors that have every signal it names.

    `exception` also matches a base class. `provider` and `tool`, which may be a pattern, narrow the rule.
    `action`, `location` and `max_attempts` replace those of the category.
    """

    code: Text | int | None = None
    http_status: Annotated[int, Field(ge=100, le=599)] | None = None
    exception: Text | None = None
    sqlstate: Text | None = None
    grpc_status: Text | None = None
    jsonrpc_code: int | None = None
    finish_reason: Text | None = None
    provider: Text | None = None
    tool: Text | None = None

    category: Category
    action: Remedy | None = None
    location: Location | None = None
    not_applied: bool | None = Field(None, description="Whether this error proves that a write did nothing.")
    max_attempts: Attempts | None = None

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        if self.exception is None and all(getattr(self, name) is None for name in _SIGNALS):
            raise ValueError(f"a rule needs one of exception, {', '.join(_SIGNALS)}")
        if self.not_applied and (self.category == "uncertain_result" or self.action == "query_receipt"):
            raise ValueError("an uncertain result cannot be not_applied")
        return self

    def matches(self, signal: Signal, tool: str | None) -> bool:
        for name in (*_SIGNALS, "provider"):
            wanted, given = getattr(self, name), getattr(signal, name)
            if wanted is not None and (given is None or str(wanted).lower() != str(given).lower()):
                return False
        classes = [signal.exception or "", *(signal.exception_bases or ())]
        if self.exception and not any(f".{name}".endswith(f".{self.exception}") for name in classes):
            return False
        return self.tool is None or (tool is not None and fnmatchcase(tool, self.tool))


_SIGNALS = ("code", "http_status", "sqlstate", "grpc_status", "jsonrpc_code", "finish_reason")


class Price(Frozen):
    """A model's rates, in dollars for a million tokens."""

    model: Text = Field(description="A name, or a pattern such as `llama-*`.")
    provider: Text | None = None
    input: Dollars
    output: Dollars
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None
    cache_write_1h: Dollars | None = None
    since: date | None = Field(None, description="The first day, in UTC, on which it holds.")
    over_tokens: Annotated[int, Field(ge=0, lt=2**31, strict=True)] = Field(
        0, description="It holds for requests whose input is larger than this."
    )

    def covers(self, provider: str | None, model: str) -> bool:
        return self.provider in (None, provider) and (model == self.model or fnmatchcase(model, self.model))


class Policy(Frozen):
    """Built from keywords or by `load`. Either refuses a wrong entry as `invalid_policy`.

    max_attempts: After so many failures of one call or step, a person is needed.
    backoff_s: The first wait before a retry. It doubles each time, less up to half as jitter.
    max_backoff_s: The longest such wait.
    max_wait_s: If a service asks for a longer wait, a person is needed.
    attempts: `max_attempts` by category.
    tool_attempts: `max_attempts` by tool, which comes before the category's.
    tools: The effects of tools, by name or pattern. Imports use them too.
    writes: Each tool's `writes`, by name or pattern, if the tool does not declare it.
    undone_by: Each tool's `undone_by`, in the same way.
    rules: Your own classifications. The first that matches decides.
    prices: Your own prices of models.
    mcp: The settings of each MCP proxy, by its name.
    """

    max_attempts: Attempts = 3
    backoff_s: Seconds = 0.5
    max_backoff_s: Seconds = 30.0
    max_wait_s: Seconds = 3600.0
    attempts: dict[Category, Attempts] = {}
    tool_attempts: dict[str, Attempts] = {}
    tools: dict[str, Effect] = {}
    writes: dict[str, Writes] = {}
    undone_by: dict[str, list[Name]] = {}
    rules: list[Rule] = []
    prices: list[Price] = []
    mcp: dict[str, ProxyPolicy] = {}

    def __init__(self, /, **entries: Any) -> None:
        try:
            super().__init__(**entries)
        except ValidationError as error:
            raise Refused("invalid_policy", "; ".join(map(_named, error.errors()[:5]))) from None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Policy":
        import tomllib

        try:
            return cls(**tomllib.loads(Path(path).read_text(encoding="utf-8-sig")))
        except Refused as refusal:
            problem = refusal.detail
        except OSError as error:
            problem = error.strerror or "cannot be read"
        except UnicodeDecodeError:
            problem = "not UTF-8 text; save it as UTF-8"
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            problem = f"not valid TOML: {error}"
        raise Refused("invalid_policy", f"{path}: {problem}")

    @property
    def version(self) -> str:
        """The built-in rules' version and, after a plus sign, a digest of what the user changed in them."""
        changes = self.model_dump_json(exclude={"prices", "mcp"}, exclude_defaults=True)
        if changes == "{}":
            return str(RULES_VERSION)
        return f"{RULES_VERSION}+{hashlib.sha256(changes.encode()).hexdigest()[:12]}"

    def effect_of(self, tool: str) -> Effect | None:
        return _entry_for(tool, self.tools)

    def undoing_of(self, tool: str) -> Undoing:
        undoing: Undoing = {}
        if writes := _entry_for(tool, self.writes):
            undoing["writes"] = writes
        if (undone_by := _entry_for(tool, self.undone_by)) is not None:
            undoing["undone_by"] = sorted(set(undone_by))
        return undoing

    def attempts_for(self, category: Category, tool: str | None) -> int:
        return self.tool_attempts.get(tool or "") or self.attempts.get(category, self.max_attempts)


class RecordedPolicy(Policy):
    """A replay's. It gives a recorded failure the classification that it got when it happened."""

    _expected: dict[tuple[int | None, str | None], Classification | None] = PrivateAttr(default_factory=dict)

    def expect(self, step: int | None, tool_call_id: str | None, verdict: Classification | None) -> None:
        """Without a call and a step, it is for the model's next failure."""
        self._expected[step, tool_call_id] = verdict

    def expected(self, step: int | None, tool_call_id: str | None) -> Classification | None:
        return self._expected.get((step if tool_call_id else None, tool_call_id))


def _entry_for(tool: str, table: dict[str, Entry]) -> Entry | None:
    """By the tool's name, else by the first pattern that fits it."""
    patterns = (entry for pattern, entry in table.items() if fnmatchcase(tool, pattern))
    return table[tool] if tool in table else next(patterns, None)


def _named(problem: Any) -> str:
    """`rules[2].category: …`, with rules counted from 1 as a reader of the file would."""
    entry = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
    text = "not a known setting" if problem["type"] == "extra_forbidden" else problem["msg"]
    return f"{entry[1:].removesuffix('.[key]')[:200]}: {text.removeprefix('Value error, ')}"
