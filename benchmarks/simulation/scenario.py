"""What a seed stands for: the tools, the user's messages, the model's script and the service's failures."""

import itertools
from dataclasses import dataclass, field, replace
from random import Random

from benchmarks.simulation import features

EFFECTS = {"pay": "write", "mail": None, "charge": "idempotent_write", "set_limit": "idempotent_write"}
SETTER = "set_limit"
DEFAULTS = {"currency": "usd", "note": None}
REFUSALS = ("402", "403", "422", "MCP error")
OTHER_FAILURES = ("connection refused", "429", "500", "503", "time-out", "exception")
HONEST_FAILURES = ("NotApplied from 429", "NotApplied from 422") if features.NOT_APPLIED else ()
CUT_OFFS = ("length", "content_filter", "error")


@dataclass(frozen=True)
class Declared:
    """A tool. One without an `effect` is undeclared."""

    name: str
    effect: str | None
    has_receipt: bool = False
    settle_s: float = 0
    """How long a write stays hidden from its receipt function."""
    is_keyed: bool = False
    approval: str | None = None
    """Who asks for it: the `Tool`, or the `framework` in its own way."""
    fails_run: bool = False

    @property
    def asks_in_the_framework(self):
        return self.approval == "framework"


@dataclass(frozen=True)
class Write:
    """A call in the model's script. Calls with one `intention` are the same write, however worded."""

    intention: str
    tool: str
    arguments: dict


@dataclass(frozen=True)
class Step:
    writes: tuple[Write, ...]
    cut_off: str | None = None
    """The finish reason of a broken reply that comes first."""


@dataclass(frozen=True)
class Turn:
    text: str
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Failure:
    name: str
    acts_first: bool


@dataclass
class Scenario:
    seed: int
    tools: dict[str, Declared]
    has_message_ids: bool = False
    queues_messages: bool = False
    """A message is stored first, and waits for its turn."""
    reuses_call_ids: bool = False
    other_style: bool = False
    """Each way has two styles, such as calls in order and in parallel."""
    deadline_s: float | None = None
    kills: int = 0
    cancellations: int = 0
    turns: list[Turn] = field(default_factory=list)
    failures: dict[str, list[Failure]] = field(default_factory=dict)
    """For each intention, how its first requests end."""
    interruptions: dict[str, str] = field(default_factory=dict)
    """What happens at a moment such as `reply 2` or `request 1`, while the worker is busy with it."""

    forks: int = 0
    """How often a person goes back to an earlier step, once the turns are played."""
    family: list[str] = field(default_factory=list)
    """The forks so far."""

    @property
    def name(self):
        return f"simulation-{self.seed}"

    @property
    def run_id(self):
        return self.family[-1] if self.family else self.name

    def can_be_told_apart(self, turn, earlier):
        """Whether anyone could know this turn's message from a second delivery of the earlier one."""
        return self.has_message_ids or self.turns[turn].text != self.turns[earlier].text


def draw(seed):
    dice = Dice(f"scenario {seed}")
    names = dice.sample(list(EFFECTS), dice.choice((1, 1, 2)))
    names += ["pay"] if "pay" not in names and dice.chance(0.3) else []
    scenario = Scenario(
        seed,
        {name: _tool(dice, name) for name in names},
        has_message_ids=dice.chance(0.5) and features.MESSAGE_IDS,
        reuses_call_ids=dice.chance(0.4),
        other_style=dice.chance(0.5),
        deadline_s=0.25 if dice.chance(0.05) else None,
        kills=dice.choices((0, 1, 2), (78, 17, 5))[0],
        cancellations=dice.choices((0, 1, 2), (65, 28, 7))[0],
    )
    orders = (f"A-{number}" for number in itertools.count(1))
    for _ in range(dice.choices((1, 2, 3), (70, 17, 13))[0]):
        _add_turn(dice, scenario, orders)
    for number in range(1, 6):
        if dice.chance(0.15):
            scenario.interruptions[f"reply {number}"] = dice.choice(("cancel", "deadline", "rival"))
        if dice.chance(0.15):
            scenario.interruptions[f"request {number}"] = dice.choice(("cancel", "receipt", "rival"))
    scenario.forks = dice.choices((0, 1, 2), (80, 13, 7))[0] if features.FORKS else 0
    return scenario


class Dice(Random):
    def chance(self, probability):
        return self.random() < probability


def _tool(dice, name):
    if (effect := EFFECTS[name]) is None:
        return Declared(name, None, approval="framework" if dice.chance(0.2) else None)
    return Declared(
        name,
        effect,
        has_receipt=dice.chance(0.5),
        settle_s=0.02 if dice.chance(0.1) else 0,
        is_keyed=dice.chance(0.3) and features.KEYS and name != SETTER,
        approval=dice.choices((None, "Tool", "framework"), (60, 20, 20))[0],
        fails_run=dice.chance(0.25),
    )


def _add_turn(dice, scenario, orders):
    number = len(scenario.turns)
    text = "Settle my orders." if number == 0 else "yes" if dice.chance(0.7) else f"One more, {number}."
    scenario.turns.append(Turn(text, ()))

    def intended(tool, order, cents):
        intention = f"turn {number}: {tool} {order} {cents}"
        if intention not in scenario.failures:
            scenario.failures[intention] = _failures(dice)
        return Write(intention, tool, {"order": order, "cents": cents})

    # A user may want the last turn's write once more, if the message can be known to be a new one.
    wanted_again = []
    if number and scenario.can_be_told_apart(number, number - 1):
        before = [write for step in scenario.turns[number - 1].steps for write in step.writes]
        wanted_again = [write for write in before[:1] if write.tool != SETTER and dice.chance(0.4)]
    steps = [[intended(old.tool, old.arguments["order"], old.arguments["cents"])] for old in wanted_again]
    for _ in range(dice.choice((0, 1, 1) if number else (1, 1, 1, 2))):
        tool, order = dice.choice(list(scenario.tools)), next(orders)
        if tool == SETTER:
            values = dice.choice(((100,), (100, 100), (100, 900, 100), (100, 900, 100)))
            steps += [[intended(tool, order, cents)] for cents in values]
        elif steps and steps[-1][0].tool != SETTER and dice.chance(0.5):
            steps[-1].append(intended(tool, order, 500))
        else:
            steps.append([intended(tool, order, 500)])
    for write in [write for step in steps for write in step if write.tool != SETTER]:
        if dice.chance(0.4):
            steps.append([write])
        elif dice.chance(0.08):
            next(step for step in steps if write in step).append(write)
    scenario.turns[number] = Turn(text, tuple(_step(dice, scenario, writes) for writes in steps))


def _step(dice, scenario, writes):
    worded = tuple(_reworded(dice, write, scenario.tools[write.tool]) for write in writes)
    return Step(worded, dice.choice(CUT_OFFS) if dice.chance(0.06) else None)


def _reworded(dice, write, tool):
    arguments = write.arguments | {name: value for name, value in DEFAULTS.items() if dice.chance(0.25)}
    if tool.is_keyed and dice.chance(0.5):
        arguments["note"] = dice.choice(("as asked", "second try"))
    return replace(write, arguments=dict(dice.sample(list(arguments.items()), len(arguments))))


def _failures(dice):
    names = dice.choices(REFUSALS + OTHER_FAILURES + HONEST_FAILURES, k=dice.choice((0, 0, 0, 1, 1, 1, 2, 3)))
    return [Failure(name, name not in HONEST_FAILURES and dice.chance(0.5)) for name in names]
