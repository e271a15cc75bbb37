"""Opens a store on the backend that its target names, and imports no other."""

import os
from functools import partial

from firstcause.api.asynchronous import AsyncStore
from firstcause.api.store import Store
from firstcause.eventstore.errors import Refused
from firstcause.projections.policy import Policy
from firstcause.recorder.awaiting import to_the_end
from firstcause.recorder.run import Opening

DEFAULT_TARGET = "firstcause.db"
DEFAULT_TENANT = "default"

Path = str | os.PathLike[str]


def open(
    target: Path | None = None,
    *,
    token: str | None = None,
    tenant: str | None = None,
    policy: Policy | Path | None = None,
    create: bool = True,
) -> Store:
    """Opens a SQLite path, a postgresql:// URL or an http(s):// server.

    What is not given comes from FIRSTCAUSE_DB, FIRSTCAUSE_TOKEN, FIRSTCAUSE_TENANT and FIRSTCAUSE_POLICY.
    """
    name = os.fspath(target if target is not None else os.environ.get("FIRSTCAUSE_DB") or DEFAULT_TARGET)
    policy = policy or os.environ.get("FIRSTCAUSE_POLICY") or Policy()
    if not isinstance(policy, Policy):
        policy = Policy.load(policy)
    if name.lower().startswith(("http://", "https://")):
        if tenant is not None:
            raise Refused("invalid_request", "on a server, the token decides the tenant")
        from firstcause.api.remote.store import RemoteStore

        token = token or os.environ.get("FIRSTCAUSE_TOKEN")
        return RemoteStore(name, token, policy)  # type: ignore[abstract]  # mypy sees no derived method
    from firstcause.api.local.store import LocalStore

    return LocalStore.open(
        name, tenant or os.environ.get("FIRSTCAUSE_TENANT") or DEFAULT_TENANT, policy, create=create
    )


def open_async(
    target: Path | None = None,
    *,
    token: str | None = None,
    tenant: str | None = None,
    policy: Policy | Path | None = None,
    create: bool = True,
) -> Opening[AsyncStore]:
    """`open` for asyncio. Await it, or enter it with `async with`."""
    opening = partial(open, target, token=token, tenant=tenant, policy=policy, create=create)

    async def opened() -> AsyncStore:
        return AsyncStore(await to_the_end(opening, undo=lambda store: store.close()))

    return Opening(opened())
