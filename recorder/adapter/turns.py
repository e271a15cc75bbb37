"""Binds a framework's own options to the method by which its agent takes a `Worker`'s turns."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from firstcause.recorder.worker.job import TakesTurns, Turn

EachTurn = Callable[[Turn], Mapping[str, Any]]


@dataclass
class _Bound:
    take_turn: Callable[..., Any]


def taking_turns(
    take: Callable[..., Any], options: Mapping[str, Any], each_turn: EachTurn | None
) -> TakesTurns:
    """Calls `take(turn, **options, **each_turn(turn))`, which may be async."""
    if options.get("context") is not None:
        advice = 'give each its own with each_turn=lambda turn: {"context": ...}'
        raise TypeError(f"every run would share this context: {advice}")

    def take_turn(turn: Turn) -> Any:
        return take(turn, **{**options, **(each_turn(turn) if each_turn else {})})

    async def take_turn_async(turn: Turn) -> Any:
        return await take_turn(turn)

    return _Bound(take_turn_async if inspect.iscoroutinefunction(take) else take_turn)
