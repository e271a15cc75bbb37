"""The labels under which a run's usage is counted: its own, and those of the runs above it.

They are worked out from the index's own rows, under its lock. So an erasure, which takes the same lock,
also takes a run's labels from the runs below it.
"""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from sqlalchemy import Connection, Select, bindparam, select

from firstcause.eventstore import codec
from firstcause.eventstore.log import RunKey
from firstcause.projections.run_index import label_digest
from firstcause.projections.secrets.redaction import mask
from firstcause.projections.tables import usage_labels

_LONGEST_TEXT = 256
_IDS_A_STATEMENT = 500
_BY_RUN, _BY_PARENT = (
    select(usage_labels).where(
        usage_labels.c.tenant == bindparam("tenant"), column.in_(bindparam("ids", expanding=True))
    )
    for column in usage_labels.c["run_id", "parent_id"]
)


class Label(NamedTuple):
    key: str
    digest: str
    """Both are digests, in hex."""
    text: str | None
    """The value as it is shown. None for a surplus, which `_with_surpluses` explains."""


Labels = frozenset[Label]
NO_LABELS: Labels = frozenset()


class Labelled(NamedTuple):
    """A run that has had labels or has a parent. The other runs have no row."""

    run: RunKey
    parent_id: str | None
    own: Labels
    counted: Labels


def key_digest(tenant: str, key: str | None) -> bytes:
    """None stands for the sums of all runs."""
    return hashlib.sha256(codec.dumps(codec.json_safe([tenant, key]))).digest()[:8]


def labels_of(tenant: str, given: Mapping[str, Any]) -> Labels:
    return frozenset(
        Label(key_digest(tenant, key).hex(), label_digest(tenant, key, value).hex(), _shown(key, value))
        for key, value in given.items()
    )


def all_runs(tenant: str) -> Labels:
    """The label that every run has."""
    digest = key_digest(tenant, None).hex()
    return frozenset([Label(digest, digest, "")])


def _with_surpluses(labels: Labels) -> Labels:
    """A run with several values of a key counts under each, and under a surplus for each but the first.

    The usage of the runs without the key is then that of all runs, less the values', plus the surpluses'.
    """
    values = Counter(label.key for label in labels)
    return labels | {Label(key, f"{n:08x}", None) for key, count in values.items() for n in range(1, count)}


def _shown(key: str, value: Any) -> str:
    [text] = mask({key: value if isinstance(value, str) else codec.dumps(value).decode()}).values()
    return str(text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "…")


def to_row(tenant: str, labelled: Labelled) -> dict[str, Any]:
    encoded = {name: codec.dumps(list(map(list, getattr(labelled, name)))) for name in ("own", "counted")}
    return {"tenant": tenant, **labelled.run._asdict(), "parent_id": labelled.parent_id, **encoded}


class Family:
    """The rows of some runs, and of as many runs above and below them as are asked for."""

    def __init__(self, connection: Connection, tenant: str, run_ids: Collection[str]) -> None:
        self._connection = connection
        self._tenant = tenant
        self._looked_for = set(run_ids)
        self.runs = {each.run.run_id: each for each in self._rows(_BY_RUN, run_ids)}

    def counted(self, run_id: str) -> Labels:
        return self.runs[run_id].counted if run_id in self.runs else NO_LABELS

    def with_runs_below(self, run_ids: Collection[str]) -> set[str]:
        found, parents = set(run_ids), set(run_ids)
        while parents:
            children = {each.run.run_id: each for each in self._rows(_BY_PARENT, parents)}
            self.runs = children | self.runs
            parents = children.keys() - found
            found |= parents
        return found

    def load_runs_above(self) -> None:
        while wanted := self._missing_parents():
            self._looked_for |= wanted
            self.runs |= {each.run.run_id: each for each in self._rows(_BY_RUN, wanted)}

    def due(self, run_id: str) -> Labels:
        """Needs the runs above."""
        labels = NO_LABELS
        seen = set()
        above: str | None = run_id
        while above is not None and above in self.runs and above not in seen:
            seen.add(above)
            labels, above = self.runs[above].own | labels, self.runs[above].parent_id
        return _with_surpluses(labels)

    def _missing_parents(self) -> set[str]:
        parents = {each.parent_id for each in self.runs.values() if each.parent_id}
        return parents - self.runs.keys() - self._looked_for

    def _rows(self, statement: Select[Any], run_ids: Iterable[str]) -> Iterator[Labelled]:
        ids = sorted(run_ids)
        for start in range(0, len(ids), _IDS_A_STATEMENT):
            wanted = {"tenant": self._tenant, "ids": ids[start : start + _IDS_A_STATEMENT]}
            for row in self._connection.execute(statement, wanted).all():
                yield Labelled(
                    RunKey(row.run_no, row.run_id), row.parent_id, *map(_read, (row.own, row.counted))
                )


def _read(stored: Any) -> Labels:
    """A damaged row must not stop an erasure. It then disagrees with the log, which `verify` reports."""
    try:
        return frozenset(map(Label._make, codec.loads(stored)))
    except (ValueError, TypeError):
        return NO_LABELS
