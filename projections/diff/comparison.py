"""Pairs the calls of two runs, and finds the first pair and the first write that differ."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass

from firstcause.projections.diff.alignment import matches, stretches
from firstcause.projections.diff.calls import MadeCall
from firstcause.projections.diff.essence import Turns, differing_fields, essences, ids_of
from firstcause.projections.diff.views import ALIKE, CallPair, ComparedCall, Diff, Relation
from firstcause.projections.run.digests import digest
from firstcause.projections.secrets.redaction import mask


@dataclass(slots=True)
class _Row:
    call: MadeCall | None
    other: MadeCall | None
    is_moved: bool = False


def diff_of(run_id: str, turns: Turns, other_id: str, other_turns: Turns) -> Diff:
    comparison = _Comparison(turns, other_turns)
    rows, lone_writes = list(comparison.rows()), comparison.lone_writes()
    pairs = list(comparison.pairs(rows))
    writes = (pair for pair, row in zip(pairs, rows, strict=True) if {row.call, row.other} & lone_writes)
    return Diff(
        run_id=run_id,
        other_id=other_id,
        divergence=next((pair for pair in pairs if pair.relation not in ALIKE), None),
        first_write=next(writes, None),
        pairs=pairs,
    )


class _Comparison:
    def __init__(self, turns: Turns, other_turns: Turns) -> None:
        own, others = essences(turns, ids_of(other_turns)), essences(other_turns, ids_of(turns))
        self._essences = own | others
        self._keys = {call: digest(b"", [call.tool, each], 16) for call, each in self._essences.items()}
        # The calls of one step were asked for together, so their order is no difference.
        ranks = {key: rank for rank, key in enumerate(dict.fromkeys(self._keys.values()))}
        self._calls, self._others = (
            sorted(side, key=lambda call: (call.step, ranks[self._keys[call]])) for side in (own, others)
        )

    def rows(self) -> Iterator[_Row]:
        """Equal calls are matched first: in order, and then out of it. The rest are matched by their tool."""
        calls, others = self._calls, self._others
        equal = matches([self._keys[call] for call in calls], [self._keys[call] for call in others])
        moved = self._moved(equal)
        taken = set(moved.values())
        for own, theirs, match in stretches(equal, (len(calls), len(others))):
            left_over = [others[place] for place in theirs if others[place] not in taken]
            yield from _by_tool([calls[place] for place in own], left_over, moved)
            if match:
                yield _Row(calls[match[0]], others[match[1]])

    def _moved(self, equal: list[tuple[int, int]]) -> dict[MadeCall, MadeCall]:
        gaps = list(stretches(equal, (len(self._calls), len(self._others))))
        free: dict[str, deque[MadeCall]] = defaultdict(deque)
        for other in (self._others[place] for _, theirs, _ in gaps for place in theirs):
            free[self._keys[other]].append(other)
        unmatched = (self._calls[place] for own, _, _ in gaps for place in own)
        return {call: free[self._keys[call]].popleft() for call in unmatched if free[self._keys[call]]}

    def lone_writes(self) -> set[MadeCall]:
        """Those that changed the world in one run alone, whenever they were made and however often tried."""
        lone = set()
        for side, opposite in ((self._calls, self._others), (self._others, self._calls)):
            # Its reads too: an import takes a tool for a write that the other run declared a read.
            spare = Counter(self._keys[call] for call in opposite if call.may_have_run)
            for call in side:
                if call.may_have_run and call.effect != "read":
                    spare[self._keys[call]] -= 1
                    if spare[self._keys[call]] < 0:
                        lone.add(call)
        return lone

    def pairs(self, rows: list[_Row]) -> Iterator[CallPair]:
        steps = self._steps(rows)
        for row, step in zip(rows, steps, strict=True):
            relation, fields = self._relation(row), []
            if relation == "arguments" and row.call and row.other:
                fields = mask(differing_fields(self._essences[row.call], self._essences[row.other]))
            yield CallPair(
                relation=relation, step=step, call=_shown(row.call), other=_shown(row.other), fields=fields
            )

    def _steps(self, rows: list[_Row]) -> list[int]:
        """A call that the first run lacks is put at the step of that run's next call."""
        steps, following = [], self._calls[-1].step + 1 if self._calls else 0
        for row in reversed(rows):
            following = row.call.step if row.call else following
            steps.append(following)
        return steps[::-1]

    def _relation(self, row: _Row) -> Relation:
        call, other = row.call, row.other
        if call is None or other is None:
            return "only_run" if call else "only_other"
        if self._keys[call] != self._keys[other]:
            return "arguments"
        if call.outcome != other.outcome:
            return "outcome"
        if row.is_moved:
            return "moved"
        return "same" if call.arguments == other.arguments else "equivalent"


def _by_tool(
    calls: list[MadeCall], others: list[MadeCall], moved: dict[MadeCall, MadeCall]
) -> Iterator[_Row]:
    alike = matches([None if call in moved else call.tool for call in calls], [call.tool for call in others])
    for own, theirs, match in stretches(alike, (len(calls), len(others))):
        for call in (calls[place] for place in own):
            yield _Row(call, moved.get(call), is_moved=call in moved)
        yield from (_Row(None, others[place]) for place in theirs)
        if match:
            yield _Row(calls[match[0]], others[match[1]])


def _shown(call: MadeCall | None) -> ComparedCall | None:
    if call is None:
        return None
    return ComparedCall(
        step=call.step,
        seq=call.seq,
        tool_call_id=call.id,
        tool=call.tool,
        effect=call.effect,
        arguments=mask(call.arguments),
        outcome=call.outcome,
    )
