"""Where the bytes of a long run go.

It takes the run of `long_run` apart. Each body is compressed alone, so that it can be read or erased alone.
On PostgreSQL each row and index entry has a larger header, and every key holds the run's id, by which a
cluster shards.
"""

from collections import Counter
from contextlib import closing

import firstcause
from benchmarks import work
from benchmarks.contenders.ours import Firstcause
from benchmarks.figures import Figures, Setting, Table
from benchmarks.parts.long_run import STEPS
from benchmarks.places import POSTGRESQL, SQLITE

# For each table and index: its table, whether it is an index, and its bytes.
_SIZES = {
    SQLITE: """
        SELECT tbl_name, type = 'index', sum(pgsize) FROM dbstat JOIN sqlite_master USING (name)
        GROUP BY name""",
    POSTGRESQL: """
        SELECT relname, is_index, CASE WHEN is_index THEN pg_indexes_size(relid) ELSE pg_table_size(relid) END
        FROM pg_stat_user_tables, unnest(ARRAY[false, true]) AS is_index""",
}
_KINDS = {
    ("bodies", False): "Bodies, compressed",
    ("events", False): "Envelopes",
    ("bodies", True): "Indexes of both",
    ("events", True): "Indexes of both",
}
_OTHERS = "The run's row, its snapshot and its closed calls"


def measure(setting: Setting) -> Figures:
    steps = work.some_steps(setting.scaled(STEPS))
    content = sum(step.content_bytes for step in steps) / len(steps)
    figures = Figures(table=Table(subject=f"Bytes for a step of {content:,.0f}"))
    for database in setting.databases:
        with setting.places.empty(database) as target, closing(Firstcause(target)) as ours:
            ours.write(work.new_run_id(), steps[:1])
            before = _sizes(ours.store, database)
            ours.write(work.new_run_id(), steps)
            for kind, size in _sizes(ours.store, database).items():
                figures.table.put(kind, database, (size - before[kind]) / len(steps))
    return figures


def _sizes(store: firstcause.Store, database: str) -> Counter[str]:
    sizes = Counter(dict.fromkeys([*_KINDS.values(), _OTHERS], 0))
    with store.database.reading() as connection:
        for table, is_index, size in connection.exec_driver_sql(_SIZES[database]):
            sizes[_KINDS.get((table, bool(is_index)), _OTHERS)] += size
    return sizes
