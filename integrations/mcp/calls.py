"""A tool call as the proxy judges it: its effect, whether it needs approval, and which calls equal it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from firstcause.adapter import Condition, ProxyTool, mask, tool_names
from firstcause.integrations.mcp.json_values import MISSING, Json, is_among, object_in, value_at


@dataclass(frozen=True)
class GuardedTool:
    name: str
    listed: Json
    """The server's own declaration. Empty if it lists no such tool."""
    rules: ProxyTool
    effect: str
    always_needs_approval: bool
    declared_writes: str | None
    """The policy's `writes`: whether they add up, or each overwrites the one before."""
    undone_by: Sequence[str] | None

    @property
    def writes(self) -> bool:
        return self.effect != "read"

    @property
    def is_compared(self) -> bool:
        """Whether an earlier call that equals one of its calls bears on it."""
        return self.writes and not self.rules.repeatable

    @property
    def writes_once(self) -> bool:
        return self.is_compared and self.effect == "write"

    @property
    def declared_undoers(self) -> list[str]:
        """The tools whose writes undo its own, by the policy's word."""
        itself = [self.name] if self.declared_writes == "overwrite" else []
        return [*itself, *(self.undone_by or ())]

    @property
    def schema(self) -> Json:
        return object_in(self.listed, "inputSchema")

    @property
    def output_schema(self) -> Json:
        """If it has one, a client refuses a result that is only text, unless that is an error."""
        return object_in(self.listed, "outputSchema")

    @cached_property
    def defaults(self) -> Json:
        declared = object_in(self.schema, "properties")
        return {
            name: each["default"] for name, each in declared.items() if "default" in object_in(declared, name)
        }


@dataclass(frozen=True)
class Call:
    tool: GuardedTool
    arguments: Json
    labels: Mapping[str, str] = field(default_factory=dict)
    answers_question: bool = False
    """It brings the input for which an `input_required` result asked."""
    request_state: Any = None
    list_writes: Callable[[], list[str]] = list
    """Gives the names of all the server's tools that write. Only a repeat needs them."""

    @cached_property
    def stated(self) -> Json:
        """Its arguments, without those that only spell out a default or a null."""
        defaults = self.tool.defaults
        return {
            name: value for name, value in self.arguments.items() if not is_among(value, [defaults.get(name)])
        }

    @cached_property
    def compared(self) -> Any:
        """The same for two calls that are the same write. A retry may bring a renewed credential."""
        key = self.tool.rules.key
        return mask({name: value for name, value in self.stated.items() if key is None or name in key})

    def differences_from(self, arguments: Json) -> list[str]:
        """The names of the arguments in which it is not quite that call."""
        ours, theirs = self.stated, Call(self.tool, arguments).stated
        return [name for name in ours | theirs if ours.get(name, MISSING) != theirs.get(name, MISSING)]

    def guessed_undoers(self) -> tuple[list[str], list[str]]:
        """Where the policy is silent: the tools of which any write counts, and those whose arguments tell.

        A proxy serves many clients, so its own tool has often written between a call and the retry.
        """
        tool = self.tool
        guesses = {} if tool.declared_writes else {tool.name: tool_names.undoes_its_own(tool.name)}
        if tool.undone_by is None:
            others = (name for name in self.list_writes() if name != tool.name)
            guesses |= {name: tool_names.undoes(name, tool.name) for name in others}
        return (
            [name for name, undoes in guesses.items() if undoes == "maybe"],
            [name for name, undoes in guesses.items() if undoes == "if_linked"],
        )

    @cached_property
    def approval_reason(self) -> str | None:
        if self.tool.always_needs_approval:
            return "the policy asks for approval of this tool"
        received = self.tool.defaults | self.arguments
        reasons = (
            _why(each, value_at(received, each.argument)) for each in self.tool.rules.needs_approval_if
        )
        return next(filter(None, reasons), None)


def _why(condition: Condition, value: Any) -> str | None:
    """A value that cannot be tested needs approval, since the server may yet make something of it."""
    name = condition.argument
    if value is MISSING:
        return f"{name} is missing, so the policy's condition cannot be tested"
    is_number = type(value) in (int, float) and value == value
    if not is_number and (condition.above is not None or condition.below is not None):
        return f"{name} is no number, so the policy's condition cannot be tested"
    if condition.above is not None and value > condition.above:
        return f"{name} is above {condition.above:.15g}"
    if condition.below is not None and value < condition.below:
        return f"{name} is below {condition.below:.15g}"
    if condition.one_of and _kind(value) not in map(_kind, condition.one_of):
        return f"{name} is of another type than the values in the policy's condition"
    if condition.one_of and is_among(value, condition.one_of):
        return f"{name} is one of the values that need approval"
    if condition.not_one_of and not is_among(value, condition.not_one_of):
        return f"{name} is none of the values that need no approval"
    return None


def _kind(value: Any) -> type:
    return float if type(value) is int else type(value)
