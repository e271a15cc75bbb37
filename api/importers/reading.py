"""Reads the records that stand alone into runs. In a large import, helper processes read and judge a share.

Helpers never reach the store, and are only a short cut: what they do not finish is read here as usual.
"""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from firstcause.api.importers.format import Format, Importable, Standalone, Unreadable, effects_under
from firstcause.api.importers.helpers import Helper, spare_cores
from firstcause.api.importers.outcomes import TOO_DEEP, Broken, Outcome, refusal
from firstcause.api.importers.saving import Counts, Judged, Unsaved, counts_of
from firstcause.eventstore import clock
from firstcause.eventstore.errors import Refused

if TYPE_CHECKING:
    from firstcause.api.local.head import Author
    from firstcause.api.local.new_runs import NewRun

# Less is imported by the time that a helper has started.
_BYTES_WORTH_A_HELPER = 4 * 2**20
_BATCH_BYTES, _BATCH_RECORDS = 2**19, 100
_BATCHES_AHEAD, _BYTES_AHEAD = 12, 2**23

_JudgedRecord = list[tuple["NewRun", Counts]] | None
"""None unless each of the record's runs could be judged."""


class Unread(NamedTuple):
    format: Format
    record: Any
    file: str
    position: str
    bytes_read: int | None
    found_at: int
    """Both as in `Unsaved`."""
    bytes_left: int

    def read(self) -> Iterator[Unsaved | Outcome]:
        try:
            for run in self.format.read(self.record):
                yield self.unsaved(run)
        except (Unreadable, Refused) as error:
            yield refusal(self.file, self.position, error)
        except RecursionError:
            yield Broken(file=self.file, position=self.position, cause=TOO_DEEP)

    def unsaved(self, run: Importable | Judged) -> Unsaved:
        return Unsaved(run, self.file, self.position, self.bytes_read, self.found_at)

    def bytes_since(self, earlier: "Unread") -> int:
        return (self.bytes_read or 0) - (earlier.bytes_read or 0)

    def run_at(self, place: int) -> Importable:
        return list(self.format.read(self.record))[place]


def read_all(
    store: Any, found: Iterable[Unread | Unsaved | Outcome]
) -> Generator[Unsaved | Outcome, None, None]:
    """In the order given."""
    with closing(_Team(store)) as team:
        for each in found:
            if isinstance(each, Unread) and team.takes(each):
                yield from team.add(each)
            else:
                yield from team.finish()
                yield from each.read() if isinstance(each, Unread) else [each]
        yield from team.finish()


class _Team:
    """The helpers and this process, which takes a batch itself when they all have enough."""

    def __init__(self, store: Any) -> None:
        self._store = store
        self._helpers: list[Helper] = []
        self._may_start = hasattr(store, "new_runs")
        self._saved_alone_at = 0
        self._new_file: str | None = None
        self._batch: list[Unread] = []
        self._ahead: deque[tuple[list[Unread], Future[list[_JudgedRecord] | None]]] = deque()

    def takes(self, unread: Unread) -> bool:
        if self._may_start and unread.bytes_left >= _BYTES_WORTH_A_HELPER:
            self._may_start = False
            with suppress(OSError):
                for _ in range(spare_cores()):
                    self._helpers.append(Helper(partial(_judge_all, self._store.author, [])))
        return any(helper.is_running for helper in self._helpers)

    def add(self, unread: Unread) -> Iterator[Unsaved | Outcome]:
        self._batch.append(unread)
        if unread.bytes_since(self._batch[0]) >= _BATCH_BYTES or len(self._batch) >= _BATCH_RECORDS:
            self._hand_out()
            while self._ahead and self._oldest_is_due(unread):
                yield from self._oldest()

    def _oldest_is_due(self, newest: Unread) -> bool:
        """A batch of long histories is far larger than planned, so the bytes are limited too."""
        batch, judged = self._ahead[0]
        is_too_far_ahead = len(self._ahead) > _BATCHES_AHEAD or newest.bytes_since(batch[0]) > _BYTES_AHEAD
        return is_too_far_ahead or judged.done()

    def finish(self) -> Iterator[Unsaved | Outcome]:
        if self._batch:
            self._hand_out(to_a_helper=False)
        while self._ahead:
            yield from self._oldest()

    def close(self) -> None:
        for helper in self._helpers:
            helper.close()

    def _hand_out(self, *, to_a_helper: bool = True) -> None:
        batch, self._batch = self._batch, []
        records = [(type(each.format), each.record, each.found_at) for each in batch]
        job = partial(_judge_all, self._store.author, records)
        helper = next((each for each in self._helpers if to_a_helper and each.has_room), None)
        judged: Future[list[_JudgedRecord] | None] = Future()
        if self._looks_stored(batch[0]):  # then most likely so are the others, and judging is in vain
            judged.set_result(None)
        elif helper:
            judged = helper.submit(job)
        else:
            judged.set_result(job())
        self._ahead.append((batch, judged))

    def _looks_stored(self, unread: Unread) -> bool:
        """Files grow at their end, so what follows a new record is taken to be new."""
        if unread.file == self._new_file:
            return False
        run_ids = [each.run.run_id for each in unread.read() if isinstance(each, Unsaved)]
        is_stored = any(map(self._store.new_runs(run_ids).is_stored, run_ids))
        if run_ids and not is_stored:
            self._new_file = unread.file
        return is_stored

    def _oldest(self) -> Iterator[Unsaved | Outcome]:
        batch, judged = self._ahead.popleft()
        for unread, runs in zip(batch, judged.result() or [None] * len(batch), strict=True):
            if unread.found_at < self._saved_alone_at:  # or it would be listed before that earlier run
                yield from self._read_here(unread._replace(found_at=self._saved_alone_at))
            elif runs is None:
                yield from self._read_here(unread)
            else:
                for place, (run, counts) in enumerate(runs):
                    yield unread.unsaved(Judged(run, counts, partial(unread.run_at, place)))

    def _read_here(self, unread: Unread) -> Iterator[Unsaved | Outcome]:
        for each in unread.read():
            yield each
            if isinstance(each, Unsaved) and not isinstance(each.run, Standalone):
                self._saved_alone_at = clock.now()


def _judge_all(author: "Author", records: list[tuple[type[Format], Any, int]]) -> list[_JudgedRecord]:
    from firstcause.api.local.new_runs import judge

    def judge_runs(runs: Iterable[Importable], now: int) -> _JudgedRecord:
        all_judged = []
        for run in runs:
            judged = isinstance(run, Standalone) and judge(author, run.run_id, run.as_new(), now=now)
            if not judged:
                return None
            all_judged.append((judged[0], counts_of(judged[1])))
        return all_judged

    results: list[_JudgedRecord] = []
    for format, record, found_at in records:
        try:
            results.append(judge_runs(format(effects_under(author.policy)).read(record), found_at))
        except (Unreadable, Refused, RecursionError):  # reading it as usual meets that again
            results.append(None)
    return results
