"""Search in a large store against one of a hundredth of its size, and what its index costs.

It uses the stores of `large`. Each rare text is in one event. The first 50,000 events are indexed as usual.
Their copies get the same terms in SQL, and one new term each, so that the vocabulary grows with the store.
The speed of indexing and the sizes are those of the small store.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import firstcause
from benchmarks.figures import Figures, Setting, Table, interleaved, seconds, settle_heap
from benchmarks.large_stores import RUN_EVENTS, RUNS, build, large_store
from firstcause.api.local.store import LocalStore
from firstcause.projections.indexes import checkpoints, consumer, search
from firstcause.projections.search import SearchQuery

COPIES = 100
_PAGE = 50
_RARE = {
    "A rare word": "zyzzyva",
    "A rare identifier of common parts": "A-1-2",
    "A rare word and a common one": "the zyzzyva",
}
_OTHERS = {"A common word, the first 50 hits": "reservation"}
_SIZES = {
    "sqlite": "SELECT sum(pgsize) FILTER (WHERE name LIKE 'search%'), sum(pgsize) FROM dbstat",
    "postgresql": """
        SELECT sum(pg_total_relation_size(oid)) FILTER (WHERE relname ~ '^search'),
            sum(pg_total_relation_size(oid))
        FROM pg_class WHERE relnamespace = 'firstcause'::regnamespace AND relkind = 'r'""",
}


def measure(setting: Setting) -> Figures:
    sizes = (1, setting.scaled(COPIES, 2))
    build(setting.databases, sizes)
    few, many = (f"{copies * RUNS * RUN_EVENTS:,}" for copies in sizes)
    figures = Figures(table=Table(subject="Search, by the events in the store"))
    for database in setting.databases:
        with _opened(database, sizes[0]) as small, _opened(database, sizes[1]) as large:
            stores, growth = {few: small, many: large}, []
            settle_heap()
            for name, typed in (_RARE | _OTHERS).items():
                trials = {size: _trial(store, typed) for size, store in stores.items()}
                times = interleaved(trials, setting.scaled(21, 5))
                for size, time in times.items():
                    figures.table.put(f"{name}, ms", f"{database}, {size}", time * 1000)
                growth += [times[many] / times[few]] if name in _RARE else []
            figures.aim(
                f"A rare text at {many} events against {few}, the worst", database, max(growth), "at most", 2
            )
            column = f"{database}, {few}"
            figures.table.put("Events indexed a second", column, RUNS * RUN_EVENTS / _index_afresh(small))
            with small.database.reading() as connection:
                index, whole = map(int, connection.exec_driver_sql(_SIZES[connection.dialect.name]).one())
            figures.table.put("The index, bytes an event", column, index / (RUNS * RUN_EVENTS))
            figures.table.put(
                "The rest of the store, bytes an event", column, (whole - index) / (RUNS * RUN_EVENTS)
            )
    return figures


def _trial(store: LocalStore, typed: str) -> Callable[[], float]:
    def ask() -> None:
        if not store.search_page(SearchQuery(text=typed), None, _PAGE).items:
            raise RuntimeError(f"{typed} was not found")

    ask()
    return functools.partial(seconds, ask)


def _index_afresh(store: LocalStore) -> float:
    with store.database.writing() as connection:
        if connection.dialect.name == "postgresql":  # deleted rows would count in the index's size
            connection.exec_driver_sql("TRUNCATE firstcause.search_terms, firstcause.search_aliases")
        search.INDEX.clear(connection, store.tenant)
        checkpoints.move(connection, store.tenant, search.INDEX.name, 0)
    if store.database.engine.dialect.name == "sqlite":
        search.INDEX.scrub(store.database)
    return seconds(lambda: consumer.catch_up(store.database, store.tenant, search.INDEX))


@contextmanager
def _opened(database: str, copies: int) -> Iterator[LocalStore]:
    with large_store(database, copies) as target, firstcause.open(target) as store:
        yield store
