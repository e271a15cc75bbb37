"""Finds a run's relatives by their rows: the runs below it, and the forks that were made after it."""

from collections.abc import Iterator
from typing import Any

from sqlalchemy import Connection, Row, bindparam, select

from firstcause.eventstore.tables import runs

_PARENTS_AT_ONCE = 500
_OF_THE_TENANT = select(runs).where(runs.c.tenant == bindparam("tenant"))
_NAMED = _OF_THE_TENANT.where(runs.c.run_id == bindparam("run_id"))
_FORKS_AFTER = _OF_THE_TENANT.where(
    runs.c.family_id == bindparam("family_id"), runs.c.generation > bindparam("generation")
).order_by(runs.c.generation, runs.c.run_no)


def row_of(connection: Connection, tenant: str, run_id: str) -> Row[Any] | None:
    return connection.execute(_NAMED, {"tenant": tenant, "run_id": run_id}).first()


def rows_below(connection: Connection, tenant: str, run_id: str) -> list[Row[Any]]:
    """Level by level, and the oldest first within each. So any two readings agree on the order."""
    found: dict[str, Row[Any]] = {}
    parents = [run_id]
    while parents:
        level: list[Row[Any]] = []
        for start in range(0, len(parents), _PARENTS_AT_ONCE):
            children = _OF_THE_TENANT.where(runs.c.parent_id.in_(parents[start : start + _PARENTS_AT_ONCE]))
            level += connection.execute(children, {"tenant": tenant})
        # A writer may name any parent, so the links can form a circle.
        level = sorted((row for row in level if row.run_id != run_id), key=lambda row: row.run_no)
        found |= {row.run_id: row for row in level}
        parents = [row.run_id for row in level]
    return list(found.values())


def family_of(top: Row[Any]) -> str:
    """A family has the id of its first run."""
    family_id: str = top.family_id or top.run_id
    return family_id


def next_fork(connection: Connection, row: Row[Any]) -> Row[Any] | None:
    """The first of the forks after this run that the store has.

    A closed run names it. But a restored run may be older than its fork, and the fork that it names missing.
    """
    if row.forked_to and (named := row_of(connection, row.tenant, row.forked_to)):
        return named
    top = _top_of(connection, row)
    after = {"tenant": row.tenant, "family_id": family_of(top), "generation": top.generation or 0}
    return connection.execute(_FORKS_AFTER.limit(1), after).first()


def fork_in_place(connection: Connection, tenant: str, family_id: str, generation: int) -> Row[Any] | None:
    before = {"tenant": tenant, "family_id": family_id, "generation": generation - 1}
    found = connection.execute(_FORKS_AFTER.limit(1), before).first()
    return found if found and found.generation == generation else None


def left_open(connection: Connection, row: Row[Any]) -> Iterator[Row[Any]]:
    """Those of a run's relatives, and itself, that a fork has replaced although their logs do not say so."""
    for member in [row] if row.parent_id else _members(connection, row.tenant, family_of(row)):
        if next_fork(connection, member):
            tree = (member, *rows_below(connection, row.tenant, member.run_id))
            yield from (each for each in tree if each.mode == "guarded" and not each.forked_to)


def _members(connection: Connection, tenant: str, family_id: str) -> list[Row[Any]]:
    """Empty for a run that has no forks."""
    forks = list(
        connection.execute(_FORKS_AFTER, {"tenant": tenant, "family_id": family_id, "generation": 0})
    )
    first = row_of(connection, tenant, family_id) if forks else None
    return [first, *forks] if first else forks


def _top_of(connection: Connection, row: Row[Any]) -> Row[Any]:
    seen = {row.run_id}
    while row.parent_id and row.parent_id not in seen:
        if (parent := row_of(connection, row.tenant, row.parent_id)) is None:
            break
        seen.add(parent.run_id)
        row = parent
    return row
