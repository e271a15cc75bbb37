"""The OpenAPI document: FastAPI's, with the token and the problem documents that it cannot see."""

from typing import Any

from fastapi import FastAPI

from firstcause.api.http.gate import HEALTH_PATH
from firstcause.api.http.problems import MEDIA_TYPE, Problem
from firstcause.eventstore.catalog import WRITER_EVENTS

_PROBLEMS = {
    "401": "The token is missing, unknown, expired or revoked.",
    "403": "The token's role may not do this.",
    "404": "The token's tenant has no such run or call.",
    "409": "The run's state does not allow this. `code` says why.",
    "413": "The body, the batch or an event is past its limit.",
    "415": "The body's encoding is not supported.",
    "422": "The request is not valid. `detail` names the field.",
    "503": "The database is unavailable. Send the same request again after `Retry-After`.",
}
_OF_BODIES = ("413", "415")
_FEED_EVENT = {
    "contentMediaType": "application/json",
    "contentSchema": {"$ref": "#/components/schemas/FeedEvent"},
}
_MESSAGE = {
    "type": "object",
    "properties": {"id": {"type": "string"}, "data": {"type": "string", **_FEED_EVENT}},
}
_STREAM = {"text/event-stream": {"schema": _MESSAGE}}


def describe(app: FastAPI) -> dict[str, Any]:
    document = app.openapi()
    components = document["components"]
    for unused in ("HTTPValidationError", "ValidationError"):
        components["schemas"].pop(unused, None)
    # In Python an event's class gives its type.
    for model in WRITER_EVENTS.values():
        schema = components["schemas"][model.__name__]
        schema["required"] = sorted({"type", *schema.get("required", ())})
    document["paths"]["/v1/tail"]["get"]["responses"]["200"]["content"] = _STREAM
    components["schemas"]["Problem"] = Problem.model_json_schema()
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"token": []}]
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    components["responses"] = {
        f"Problem{status}": {"description": meaning, "content": content}
        for status, meaning in _PROBLEMS.items()
    }
    for path, operations in document["paths"].items():
        for operation in operations.values():
            statuses = [
                status for status in _PROBLEMS if "requestBody" in operation or status not in _OF_BODIES
            ]
            if path == HEALTH_PATH:
                operation["security"], statuses = [], ["503"]
            for status in statuses:
                operation["responses"][status] = {"$ref": f"#/components/responses/Problem{status}"}
    return document
