"""How an operation of the store is declared. Its route and the remote store's method are made from that."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from string import Formatter
from typing import Any, TypeVar

from pydantic import BaseModel

from firstcause.api.roles import Permission

Method = TypeVar("Method", bound=Callable[..., Any])
Timeout = float | None | Callable[[Mapping[str, Any]], float]

TIMEOUT_S = 60.0
_NEVER_SENT = ("self", "on_progress")


@dataclass(frozen=True)
class Operation:
    """A method of `Store` that has a route. Its parameters are the request, and it returns the result.

    A parameter travels in the path if the path names it. The others go into the query of a GET or the body
    of a POST, where a parameter that is a model stands for its fields.
    """

    method: Callable[..., Any]
    verb: str
    path: str
    permission: Permission
    subject: str
    route_name: str
    request: type[BaseModel] | str | None
    resend_is_safe: bool
    timeout_s: Timeout

    @property
    def name(self) -> str:
        return self.method.__name__

    @cached_property
    def signature(self) -> inspect.Signature:
        """Worked out on first use, so that a program with a local store never pays for it."""
        return inspect.signature(self.method, eval_str=True)

    @cached_property
    def in_path(self) -> list[str]:
        return [name for _, name, _, _ in Formatter().parse(self.path) if name]

    @cached_property
    def in_request(self) -> list[inspect.Parameter]:
        left_out = (*_NEVER_SENT, *self.in_path)
        return [each for each in self.signature.parameters.values() if each.name not in left_out]

    @cached_property
    def models(self) -> dict[str, type[BaseModel]]:
        """The parameters that stand for their fields."""
        kinds = {each.name: each.annotation for each in self.in_request}
        return {name: kind for name, kind in kinds.items() if type(kind) is type(BaseModel)}


def operation(
    route: str,
    permission: Permission,
    subject: str,
    *,
    route_name: str | None = None,
    request: type[BaseModel] | str | None = None,
    resend_is_safe: bool = False,
    timeout_s: Timeout = TIMEOUT_S,
) -> Callable[[Method], Method]:
    """Declares an operation, and leaves its method as it is.

    route: the verb and the path, as in "GET /v1/runs/{run_id}".
    permission: what a token's role must allow. A check that depends on the content goes into `Caller`.
    subject, route_name: its tag and its id in the OpenAPI document. The id is by default the method's name.
    request: the model of the body, or else a name for the model that is made from the signature.
    resend_is_safe: whether it does no harm if it arrives twice. A GET never does.
    timeout_s: how long the client waits for an answer, or a function of the arguments that says so.
    """
    verb, path = route.split()

    def declare(method: Method) -> Method:
        vars(method)["operation"] = Operation(
            method=method,
            verb=verb,
            path=path,
            permission=permission,
            subject=subject,
            route_name=route_name or method.__name__,
            request=request,
            resend_is_safe=resend_is_safe or verb == "GET",
            timeout_s=timeout_s,
        )
        return method

    return declare


def operation_of(method: Callable[..., Any]) -> Operation:
    declared: Operation = vars(method)["operation"]
    return declared


def operations_of(store: type) -> list[Operation]:
    """Those that the class declares, in its order."""
    return [operation_of(member) for member in vars(store).values() if hasattr(member, "operation")]
