"""Every error as an RFC 9457 problem document, or on the OTLP route as that protocol's status."""

import logging
from http import HTTPStatus
from pathlib import PurePath
from traceback import extract_tb
from typing import Any, Literal

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from firstcause.api.importers.otlp import error_reply
from firstcause.eventstore import codec
from firstcause.eventstore.errors import RefusalCode, Refused, Unavailable
from firstcause.eventstore.stored import View
from firstcause.projections.secrets.redaction import redact_text

MEDIA_TYPE = "application/problem+json"
OTLP_PATH = "/v1/traces"
EXPECTED = (Refused, Unavailable, RequestValidationError, HTTPException, ClientDisconnect)

_CONFLICT = 409
_STATUS: dict[RefusalCode, int] = {
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "too_large": 413,
    "invalid_event": 422,
    "invalid_request": 422,
    "invalid_policy": 422,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}

logger = logging.getLogger("firstcause.http")


class Problem(View):
    """Why a request was not carried out."""

    type: str = "about:blank"
    title: str
    status: int
    code: Literal[RefusalCode, "unavailable", "internal"]
    detail: str = Field(description="One sentence for a person.")
    data: dict[str, Any] = Field(description="The same facts for a program.")


async def answer(request: Request, error: Exception) -> Response:
    status, code, detail = _explained(error)
    # It may repeat an id or a field's name, and a token can be sent in either's place.
    detail = redact_text(detail)
    headers = {
        **_HEADERS.get(status, {}),
        **(error.headers or {} if isinstance(error, HTTPException) else {}),
    }
    if request.scope["path"].endswith(OTLP_PATH):
        status = 400 if status == 422 else status
        reply = error_reply(status, detail, request.headers.get("content-type", ""))
        if reply.content_type != "application/json":
            return Response(reply.body, status, headers, reply.content_type)
        # A JSON exporter reads `message`, and passes over the fields that it does not know.
        extra = {"message": detail}
    else:
        extra = {}
    problem = {
        "type": "about:blank",
        "title": HTTPStatus(status).phrase,
        "status": status,
        "code": code,
        "detail": detail,
        "data": error.data if isinstance(error, Refused) else {},
    }
    return Response(codec.dumps(codec.json_safe(problem | extra)), status, headers, MEDIA_TYPE)


def _explained(error: Exception) -> tuple[int, str, str]:
    match error:
        case Refused():
            return _STATUS.get(error.code, _CONFLICT), error.code, error.detail
        case Unavailable():
            # Where the database is and what it said are for the operator alone.
            logger.warning("%s", redact_text(str(error)))
            return 503, "unavailable", "the store is unavailable: send the same request again"
        case RequestValidationError():
            return 422, _code_of(error), "; ".join(map(_named, error.errors()[:5]))
        case HTTPException(status_code=404):
            return 404, "not_found", "there is no such route: percent-encode ids, and see /openapi.json"
        case HTTPException():
            return error.status_code, "invalid_request", error.detail
        case ClientDisconnect():
            return 400, "invalid_request", "the body was cut short"
    return 500, "internal", "the server failed, and its log says where"


def _code_of(error: RequestValidationError) -> RefusalCode:
    return "invalid_event" if error.errors()[0]["loc"][:2] == ("body", "events") else "invalid_request"


def _named(problem: dict[str, Any]) -> str:
    """The field without its value, which may be a secret."""
    place = ".".join(map(str, problem["loc"][1:] or problem["loc"]))
    return f"{place[:200]}: {problem['msg']}"


def log_failure(error: Exception) -> None:
    """One line, without the message or the stack: either may quote a run's content."""
    frames = extract_tb(error.__traceback__)
    frame = next((each for each in reversed(frames) if "site-packages" not in each.filename), frames[-1])
    logger.error(
        "a request failed: %s at %s:%s", type(error).__name__, PurePath(frame.filename).name, frame.lineno
    )
