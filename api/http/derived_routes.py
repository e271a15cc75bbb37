"""The routes that follow from their operations' declarations alone."""

from collections.abc import Iterable
from functools import partial
from inspect import Parameter, Signature, getdoc
from typing import Annotated, Any

from anyio import to_thread
from fastapi import APIRouter, Query

from firstcause.api.access.caller import Caller
from firstcause.api.http.requests import arguments_in, request_model
from firstcause.api.http.routing import PathName, Permitted, new_router, serves
from firstcause.api.operations import Operation


def router_for(operations: Iterable[Operation]) -> APIRouter:
    router = new_router()
    for operation in operations:
        serves(router, operation.method, description=_description(operation))(endpoint_for(operation))
    return router


def endpoint_for(operation: Operation) -> Any:
    spread = [each.name for each in operation.in_request if each.kind is each.VAR_POSITIONAL]

    def perform(caller: Caller, request_: Any = None, **arguments: Any) -> Any:
        if request_ is not None:
            arguments |= arguments_in(request_, operation)
        positional = [value for name in spread for value in arguments.pop(name)]
        return caller.perform(operation, *positional, **arguments)

    # FastAPI would run `perform` on a thread itself, but then take a second trip to one with the result.
    async def endpoint(**given: Any) -> Any:
        return await to_thread.run_sync(partial(perform, **given))

    # FastAPI reads what a route takes and answers from its endpoint's signature.
    parameters = [
        _parameter("caller", Permitted),
        *(_parameter(name, PathName) for name in operation.in_path),
        *_request_parameters(operation),
    ]
    vars(endpoint)["__signature__"] = Signature(
        parameters, return_annotation=operation.signature.return_annotation
    )
    return endpoint


def _request_parameters(operation: Operation) -> list[Parameter]:
    if operation.verb != "GET":
        return [_parameter("request_", request_model(operation))] if operation.in_request else []
    if operation.models or operation.request:
        return [_parameter("request_", Annotated[request_model(operation), Query()])]
    return [
        _parameter(each.name, Annotated[each.annotation, Query()], each.default)
        for each in operation.in_request
    ]


def _parameter(name: str, annotation: Any, default: Any = Parameter.empty) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def _description(operation: Operation) -> str:
    """What the operation does, and what the caller's role changes about that."""
    methods = (operation.method, vars(Caller).get(operation.name))
    return "\n\n".join(text for method in methods if method and (text := getdoc(method)))
