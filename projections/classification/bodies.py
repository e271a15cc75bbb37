"""Reads the code, message and wait out of the error bodies that services send."""

import ast
import json
import re
import warnings
from typing import Any, NamedTuple

_LONGEST = 64 * 1024
# Most specific first: Google's ErrorInfo.reason, Anthropic's details, OpenRouter's metadata, then the usual.
_CODE_KEYS = (
    "reason",
    "error_code",
    "limit_source",
    "error_type",
    "code",
    "Code",
    "__type",
    "status",
    "type",
    "error",
)
_MESSAGE_KEYS = ("message", "Message", "error_description", "errorMessage", "detail", "msg", "error", "title")
_PARTS = ("error", "Error", "errors", "details", "detail", "metadata", "innererror", "violations")
_WEB_PAGE = re.compile(
    r"[\s\ufeff]{0,200}<(?:!doctype html|!--|\?xml|html|head|body|title|meta|h1)", re.IGNORECASE
)


class Body(NamedTuple):
    codes: list[str]
    message: str | None
    fields: list[str]
    retry_after_s: float | None
    quotas: str  # Google names the limit that was hit only here


def is_a_web_page(body: Any) -> bool:
    return isinstance(body, str) and _WEB_PAGE.match(body) is not None


def quotes_a_web_page(message: str | None) -> bool:
    return re.search(r"<!doctype html|<html[\s>]", (message or "")[:_LONGEST], re.IGNORECASE) is not None


def parsed(body: Any) -> Any:
    """JSON, or Python's print of it, as a value. Anything else is None."""
    if not isinstance(body, str):
        return body
    if len(body) > _LONGEST or not body.lstrip().startswith(("{", "[")):
        return None
    try:
        return json.JSONDecoder().raw_decode(body.lstrip())[0]
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(body[: max(body.rfind("}"), body.rfind("]")) + 1].strip())
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None


def read(body: Any) -> Body:
    parts = _parts(parsed(body), 0)

    def texts(*keys: str) -> list[str]:
        return [part[key] for key in keys for part in parts if isinstance(part.get(key), str) and part[key]]

    codes = [code for code in texts(*_CODE_KEYS) if re.fullmatch(r"[\w.#-]{2,120}|[A-Z ]{2,40}", code)]
    places = [".".join(map(str, part["loc"])) for part in parts if isinstance(part.get("loc"), list)]
    delay = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)s", next(iter(texts("retryDelay")), ""))
    return Body(
        codes=[code for code in codes if code != "error"],
        message=next(iter(texts(*_MESSAGE_KEYS)), None),
        fields=places + texts("param", "field"),
        retry_after_s=float(delay[1]) if delay else None,
        quotas=" ".join(texts("quotaId")),
    )


def _parts(value: Any, depth: int) -> list[dict[Any, Any]]:
    """The objects that describe the error, outermost first."""
    if depth > 6:
        return []
    if isinstance(value, list):
        return [part for item in value[:20] for part in _parts(item, depth + 1)]
    if not isinstance(value, dict):
        return []
    return [value, *(part for key in _PARTS if key in value for part in _parts(value[key], depth + 1))]
