"""The spans of one trace that came together: how they nest, and in which order they happened."""

from collections.abc import Iterator
from dataclasses import replace

from firstcause.api.importers.otlp.conventions import role_of
from firstcause.api.importers.otlp.messages import answer_of
from firstcause.api.importers.otlp.spans import Span

# Spans may name each other as parents, so each walk upwards has a limit.
_MAX_ANCESTORS = 32


class Batch:
    def __init__(self, spans: list[Span], *, is_whole: bool) -> None:
        self.is_whole = is_whole
        """No more of the trace is to come."""
        self.by_id = {span.id: span for span in spans}
        self.roles = {span.id: role_of(span) for span in spans}
        self.wrappers: set[str] = set()
        for span in spans:
            if self.roles[span.id] == "model":
                self._unwrap(span)
        self.in_order = sorted(self.by_id.values(), key=self._turn_of)

    def ancestors(self, span: Span) -> Iterator[Span]:
        seen = {span.id}
        while (parent := self.by_id.get(span.parent_id or "")) and parent.id not in seen:
            yield parent
            seen.add(parent.id)
            if len(seen) > _MAX_ANCESTORS:
                return
            span = parent

    def is_around_all_work(self, span: Span) -> bool:
        """One request or call alone shows no end."""
        if self.roles[span.id] in ("model", "tool"):
            return False
        work = (each for each in self.by_id.values() if self.roles[each.id] in ("model", "tool"))
        return all(span.start <= each.start <= span.end for each in work)

    def _unwrap(self, span: Span) -> None:
        """A framework and the client beneath it may each report one request. The innermost span counts."""
        for outer in self.ancestors(span):
            if self.roles[outer.id] in ("tool", "agent"):
                return
            if self.roles[outer.id] == "model":
                self.wrappers.add(outer.id)
                if not span.error_status and answer_of(span) is None:
                    span = self.by_id[span.id] = replace(span, attributes=outer.attributes | span.attributes)

    def _turn_of(self, span: Span) -> tuple[int, int]:
        # A model's span may stay open while its calls run. Any other span comes after those that it holds.
        is_turn = self.roles[span.id] == "model" and span.id not in self.wrappers
        depth = sum(1 for _ in self.ancestors(span))
        return span.start if is_turn else span.end, -depth
