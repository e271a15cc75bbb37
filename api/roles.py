"""What each role may do."""

from typing import Literal, get_args

from firstcause.eventstore.catalog import WRITER_EVENTS

Role = Literal["writer", "approver", "auditor", "admin"]
Permission = Literal[
    "read",
    "read_exact",
    "read_restricted",
    "write",
    "decide",
    "intervene",
    "export",
    "verify",
    "administer",
]

ROLES: tuple[Role, ...] = get_args(Role)
GRANTS: dict[Role, frozenset[Permission]] = {
    "writer": frozenset({"read", "read_exact", "write", "intervene"}),
    "approver": frozenset({"read", "decide", "intervene"}),
    "auditor": frozenset({"read", "export", "verify"}),
    "admin": frozenset(get_args(Permission)),
}
IN_WORDS: dict[Permission, str] = {
    "read": "read runs",
    "read_exact": "read content unmasked",
    "read_restricted": "read restricted fields",
    "write": "record or resume runs",
    "decide": "record decisions",
    "intervene": "cancel, reopen or fork runs, record receipts or correct classifications",
    "export": "export runs",
    "verify": "verify or seal the log",
    "administer": "erase, hold, adopt or rebuild runs",
}


def permission_to_append(event_type: object) -> Permission:
    """A type that no writer may send needs `write`, and is then refused as invalid."""
    model = WRITER_EVENTS.get(event_type) if isinstance(event_type, str) else None
    return model.permission if model and model.permission else "write"


def roles_that_may(permission: Permission) -> list[Role]:
    return [role for role in ROLES if permission in GRANTS[role]]
