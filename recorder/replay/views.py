"""What a replay answers. All content in it is masked."""

import json
import os
from typing import Any, Literal

from pydantic import Field

from firstcause.eventstore.stored import View

Kind = Literal["system", "tools", "model", "parameters", "history", "call", "approval", "ending"]

_BEFORE, _SHOWN = 100, 400


class Divergence(View):
    """The first place where the code does something else than the record has."""

    kind: Kind
    step: int
    detail: str
    recorded: Any = None
    replayed: Any = None

    def excerpts(self) -> tuple[str, str]:
        """Both sides as one line of JSON. Long ones are cut to the place where they part."""
        texts = [json.dumps(side, ensure_ascii=False) for side in (self.recorded, self.replayed)]
        is_long = max(map(len, texts)) > _SHOWN
        start = max(len(os.path.commonprefix(texts)) - _BEFORE, 0) if is_long else 0
        recorded, replayed = (
            "…" * bool(start) + text[start : start + _SHOWN] + "…" * (len(text) > start + _SHOWN)
            for text in texts
        )
        return recorded, replayed

    def __str__(self) -> str:
        recorded, replayed = self.excerpts()
        return f"step {self.step}: {self.detail}\n  recorded: {recorded}\n  replayed: {replayed}"


class Replay(View):
    run_id: str
    matches: bool
    divergence: Divergence | None
    requests: int = Field(description="How many model requests the code made.")
    attempts: int = Field(description="How many attempts of tool calls were answered from the record.")
    output: Any = Field(description="The newest answer of the replay.")
    recorded_output: Any

    def __bool__(self) -> bool:
        """Or `assert replay(...)` could never fail."""
        return self.matches

    def __str__(self) -> str:
        if self.divergence is None:
            return f"run {self.run_id} matches its record"
        return f"run {self.run_id} diverges at {self.divergence}"
