"""Each feature, as each interface spells it. They run in this order, since some change the store."""

import base64
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import firstcause
from benchmarks.features import agent
from benchmarks.features.inputs import Subject
from firstcause.api.notices import Notifier

WEBHOOK_SECRET = base64.b64encode(bytes(32)).decode()


@dataclass(frozen=True)
class Feature:
    """`command` and `page` are filled in from a `Subject`. An interface that lacks the feature has None."""

    name: str
    call: Callable[[Any, Subject], Any] | None
    """Takes a local, a remote or an async store."""
    command: str
    page: str | None = None
    form: dict[str, str] = field(default_factory=dict)
    """What is posted to the page."""
    once: bool = False
    """A second trial would find the work done."""
    is_built_on: bool = False
    """A later feature needs it done to each trial's run."""
    is_async: bool = True


def _replay(store: Any, on: Subject) -> Any:
    def matched(replay: firstcause.Replay) -> firstcause.Replay:
        if not replay.matches:
            raise RuntimeError(f"the replay diverged: {replay.divergence}")
        return replay

    async def awaited() -> firstcause.Replay:
        return matched(await firstcause.replay_async(store, on.run, agent.handle, tools=agent.TOOLS))

    if isinstance(store, firstcause.AsyncStore):
        return awaited()
    return matched(firstcause.replay(store, on.run, agent.handle, tools=agent.TOOLS))


def _restore(store: Any, on: Subject) -> Any:
    return store.restore(on.export.read_bytes().splitlines())


def _notify(store: Any, on: Subject) -> int:
    [report] = Notifier(store, on.webhook, secret=WEBHOOK_SECRET, checkpoints=on.folder).run(once=True)
    return report.delivered


OF_ONE_RUN = (
    Feature("state", lambda store, on: store.state(on.run), "state {run}"),
    Feature("transcript", lambda store, on: store.transcript(on.run), "transcript {run}"),
    Feature("events", lambda store, on: store.events(on.run), "events --run {run}"),
    Feature("show", None, "show {run}", "run?id={run}"),
    Feature("why", lambda store, on: store.causes(on.run), "why {run}"),
    Feature("a run's usage", lambda store, on: store.run_usage(on.run), "usage {run}"),
    Feature(
        "diff",
        lambda store, on: store.diff(on.run, on.other),
        "diff {run} {other}",
        "diff?run={run}&other={other}",
    ),
    Feature("replay", _replay, f"replay {{run}} {agent.__name__}:worker"),
    Feature("restore", _restore, "import {export}"),
    Feature(
        "approve",
        lambda store, on: store.decide(on.run, "last", "approve"),
        "decide {run} last approve",
        "call?run={run}&call=last&step={step}&seen_seq={seq}",
        {"answer": "approve"},
    ),
    Feature("send", lambda store, on: store.send(on.run, "Thanks."), "send {run} Thanks."),
    Feature(
        "fork",
        lambda store, on: store.fork(on.run, on.step, f"{on.run}-fork"),
        "fork {run} --before-step {step} --new-id {run}-fork",
        "fork?run={run}&step={step}",
        {"new_id": "{run}-fork"},
        is_built_on=True,
    ),
    Feature(
        "cancel",
        lambda store, on: store.cancel(f"{on.run}-fork"),
        "cancel {run}-fork",
        "control?run={run}-fork&seen_seq=1000000",
        {"answer": "cancel"},
        is_built_on=True,
    ),
    Feature("erase", lambda store, on: store.erase(on.run, reason="asked"), "erase {run} --reason asked -y"),
)

_WORD = "reservation"
ACROSS_RUNS = (
    Feature("runs", lambda store, _: store.runs(), "runs", ""),
    Feature("inbox", lambda store, _: store.runs(needs_person=True), "runs --needs-person", "inbox"),
    Feature("feed", lambda store, _: store.tail(follow=False), "tail --no-follow"),
    Feature("the first search", lambda store, _: store.search(_WORD), f"search {_WORD}", once=True),
    Feature("search", lambda store, _: store.search(_WORD), f"search {_WORD}", f"search?q={_WORD}"),
    Feature("the first why", lambda store, _: store.first_causes(), "why", once=True),
    Feature("why across runs", lambda store, _: store.first_causes(), "why", "causes"),
    Feature("the first usage", lambda store, _: store.usage(by="agent"), "usage --by agent", once=True),
    Feature("usage", lambda store, _: store.usage(by="agent"), "usage --by agent", "usage?by=agent"),
    Feature("notices", _notify, "notify {webhook} --once --checkpoints {folder}", is_async=False),
    Feature("export", lambda store, _: store.export(), "export"),
    Feature("export as CSV", lambda store, _: store.export(format="csv"), "export --format csv"),
    Feature("seal", lambda store, _: store.seal(), "seal"),
    Feature("verify", lambda store, _: store.verify(), "verify"),
    Feature("rebuild", lambda store, _: store.rebuild(), "rebuild"),
    Feature(
        "retention",
        lambda store, _: store.erase(before=datetime.now(UTC), reason="old"),
        "erase --older-than 0s --reason old -y",
        once=True,
    ),
)
