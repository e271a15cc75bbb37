"""Reads content in any provider's form as text and attachments, so that another provider can take it."""

import base64
import mimetypes
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from firstcause.eventstore import codec

EMPTY_MESSAGE = "(empty message)"
# Anthropic, Bedrock and Gemini take no history that opens with the model.
OPENING_MESSAGE = "(start of the conversation)"
# Some models take no message of the user's straight after a result.
AFTER_RESULTS = "(results received)"
IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
PDF = "application/pdf"
BEDROCK_FORMATS = {
    **{media_type.removeprefix("image/"): media_type for media_type in IMAGE_TYPES},
    "pdf": PDF,
    "csv": "text/csv",
    "html": "text/html",
    "md": "text/markdown",
    "txt": "text/plain",
    "doc": "application/msword",
    "docx": "application/vnd.openxmlformats-officedocument.wordprocessingml.document",
    "xls": "application/vnd.ms-excel",
    "xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
}

_UNKNOWN_TYPE = "application/octet-stream"
_MCP_RESULT_KEYS = {"content", "_meta", "meta"} | {
    *("structuredContent", "isError", "resultType"),
    *("structured_content", "is_error", "result_type"),
}
_TEXT_TYPES = ("text", "input_text", "output_text")
_TEXT_KEYS = {"type", "text", "cache_control", "citations", "annotations", "logprobs", "_meta", "meta"}
_REASONING_TYPES = ("thinking", "redacted_thinking", "reasoning")


@dataclass(slots=True)
class Text:
    text: str
    cache_control: Any = None


@dataclass(slots=True)
class Attachment:
    """With neither `data` (base64) nor `url`, it lives at the provider of `format` and cannot move."""

    format: str
    original: dict[str, Any]
    media_type: str
    data: str | None = None
    url: str | None = None
    name: str | None = None

    @property
    def is_image(self) -> bool:
        return self.media_type in (*IMAGE_TYPES, "image/*")

    @property
    def address(self) -> str | None:
        return f"data:{self.media_type};base64,{self.data}" if self.data else self.url

    @property
    def note(self) -> str:
        """What stands in for it where it cannot go: its own text, if it is text."""
        if self.data is not None and self.media_type.startswith("text/"):
            with suppress(ValueError):
                return base64.b64decode(self.data).decode()
        label = ", ".join(filter(None, (self.media_type, self.name, self.url)))
        return f"[An attachment is left out here: {label}]"


Part = Text | Attachment


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else codec.dumps(value).decode()


def base64_of(value: Any) -> str | None:
    """Bytes as JSON carries them, whether they were recorded as bytes or as base64."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, dict):
        value = (
            value.get("data") if value.get("__bytes_encoded__") else value.get("$bytes")
        )  # Strands', or ours
    return value if isinstance(value, str) else None


def parts_of(content: Any) -> list[Part]:
    """A message's parts. Whatever is no known part is data, and is shown as JSON."""
    if content is None:
        return []
    if isinstance(content, str):
        return [Text(content)]
    items = content if isinstance(content, list) else [content]
    items = [item for item in items if not _is_reasoning(item)]
    parts = [Text(item) if isinstance(item, str) else _part(item) for item in items]
    if items and not any(parts):
        return [Text(as_text(items if isinstance(content, list) else content))]
    return [part or Text(as_text(item)) for part, item in zip(parts, items, strict=True)]


def parts_of_result(result: Any) -> list[Part] | None:
    """The parts of a result that is nothing but parts, as MCP tools return. None for any other."""
    if not isinstance(result, list) or not result:
        return None
    parts = []
    for item in result:
        part = _part(item)
        if part is None or (isinstance(part, Text) and "type" not in item):
            return None
        parts.append(part)
    return parts


def with_attachments_shown(result: Any) -> Any:
    """An MCP result that has attachments becomes a list of parts, or they would go to the model as text."""
    is_whole = isinstance(result, dict) and result.keys() <= _MCP_RESULT_KEYS
    items = result.get("content") if is_whole else result
    if not (isinstance(items, list) and any(_is_from_mcp(_part(item)) for item in items)):
        return result
    if is_whole and (data := result.get("structuredContent") or result.get("structured_content")):
        items = [*items, as_text(data)]
    return [item if parts_of_result([item]) else {"type": "text", "text": as_text(item)} for item in items]


def _is_from_mcp(part: Part | None) -> bool:
    return isinstance(part, Attachment) and part.format == "mcp"


def split_result(result: Any) -> tuple[str, list[Attachment]]:
    """For a provider whose results hold only text: that text, and what must follow in a user message."""
    parts = parts_of_result(result)
    if parts is None:
        return as_text(result), []
    attachments = [part for part in parts if isinstance(part, Attachment)]
    text = "\n".join(part.text for part in parts if isinstance(part, Text))
    return text or ("(see the attachments that follow)" if attachments else ""), attachments


def text_of(content: Any, separator: str = "\n") -> str:
    if isinstance(content, str):
        return content
    return separator.join(part.text if isinstance(part, Text) else part.note for part in parts_of(content))


def _is_reasoning(item: Any) -> bool:
    return isinstance(item, dict) and (item.get("type") in _REASONING_TYPES or item.get("thought") is True)


def _part(item: Any) -> Part | None:
    if not isinstance(item, dict):
        return None
    kind, text = item.get("type"), item.get("text")
    if isinstance(text, str) and item.keys() <= _TEXT_KEYS and (kind in _TEXT_TYPES or len(item) == 1):
        return Text(text, item.get("cache_control"))
    match item:
        case {"type": "image_url", "image_url": {"url": str(url)}}:
            return _at("openai", item, url, "image/*")
        case {"type": "image_url", "image_url": str(url)}:
            return _at("langchain", item, url, "image/*")
        case {"type": "input_audio", "input_audio": {"data": str(data), "format": str(encoding)}}:
            return Attachment("openai", item, f"audio/{encoding}", data)
        case {"type": "file", "file": dict(file)} if "file_data" in file or "file_id" in file:
            return _file("openai", item, file)
        case {"type": "input_image"}:
            return _at("openai-responses", item, item.get("image_url"), "image/*")
        case {"type": "input_file"}:
            return _file("openai-responses", item, item)
        case {"type": "image" | "document", "source": {"type": str()} as source}:
            return _anthropic(item, source)
        case {"type": "search_result", "source": str(), "title": str(), "content": list()}:
            return Attachment("anthropic", item, "text/plain", _encoded(as_text(item)))
        case {"type": "tool_reference" | "container_upload"}:
            return Attachment("anthropic", item, item["type"])
        case {"type": "image" | "audio", "data": str(data)} if media_type := _media_type_in(item):
            return Attachment("mcp", item, media_type, data)
        case {"type": "resource", "resource": {"blob": str(data)} as blob}:
            return Attachment("mcp", item, _media_type_in(blob) or _UNKNOWN_TYPE, data)
        case {"inlineData": dict(blob)} | {"inline_data": dict(blob)}:
            return _gemini(item, blob)
        case {"fileData": dict(blob)} | {"file_data": dict(blob)}:
            return _gemini(item, blob)
    return _bedrock(item) if len(item) == 1 else None


def _bedrock(item: dict[str, Any]) -> Attachment | None:
    [(kind, body)] = item.items()
    match kind, body:
        case "image" | "document" | "video" | "audio", {"source": {"bytes": _} | {"s3Location": _} as source}:
            media_type = BEDROCK_FORMATS.get(str(body.get("format")), f"{kind}/{body.get('format')}")
            return Attachment(
                "bedrock", item, media_type, base64_of(source.get("bytes")), name=_name_in(body)
            )
        case "document", {"source": {"text": content} | {"content": content}}:
            return Attachment("bedrock", item, "text/plain", _encoded(text_of(content)), name=_name_in(body))
        case "guardContent", {"text": {"text": str(text)}}:
            return Attachment("bedrock", item, "text/plain", _encoded(text))
        case "searchResult", {"source": str(), "title": str(), "content": list()}:
            return Attachment("bedrock", item, "text/plain", _encoded(as_text(body)))
        case "cachePoint", {"type": str()}:
            return Attachment("bedrock", item, "text/plain", "")
    return None


def _name_in(body: dict[str, Any]) -> str | None:
    """Bedrock takes no dot in a name, and others tell a file's type by its ending."""
    return f"{body['name']}.{body.get('format', 'txt')}" if body.get("name") else None


def _media_type_in(blob: dict[str, Any]) -> str:
    return str(blob.get("mimeType") or blob.get("mime_type") or "")


def _encoded(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def _at(format: str, item: dict[str, Any], url: Any, media_type: str, name: Any = None) -> Attachment:
    name = name if isinstance(name, str) else None
    if not isinstance(url, str):
        return Attachment(format, item, media_type, name=name)
    head, marker, data = url.partition(";base64,")
    if marker and head.startswith("data:"):
        return Attachment(format, item, head.removeprefix("data:").partition(";")[0], data, name=name)
    return Attachment(format, item, _guess(url.partition("?")[0], media_type), url=url, name=name)


def _guess(name: str, otherwise: str) -> str:
    return mimetypes.types_map.get("." + name.rpartition(".")[2].lower(), otherwise)


def _file(format: str, item: dict[str, Any], file: dict[str, Any]) -> Attachment:
    name, data = file.get("filename"), file.get("file_data")
    media_type = _guess(name, PDF) if isinstance(name, str) else PDF
    if isinstance(data, str) and not data.startswith("data:"):
        data = f"data:{media_type};base64,{data}"
    return _at(format, item, data or file.get("file_url"), media_type, name)


def _anthropic(item: dict[str, Any], source: dict[str, Any]) -> Attachment:
    usual = "image/*" if item["type"] == "image" else PDF
    match source:
        case {"type": "base64", "media_type": str(media_type), "data": data}:
            return Attachment("anthropic", item, media_type, base64_of(data))
        case {"type": "text", "data": str(text)}:
            return Attachment("anthropic", item, "text/plain", _encoded(text))
        case {"type": "content", "content": content}:
            return Attachment("anthropic", item, "text/plain", _encoded(text_of(content)))
    return _at("anthropic", item, source.get("url"), usual)


def _gemini(item: dict[str, Any], blob: dict[str, Any]) -> Attachment:
    media_type = _media_type_in(blob) or _UNKNOWN_TYPE
    data = base64_of(blob.get("data"))
    uri = str(blob.get("fileUri") or blob.get("file_uri") or "")
    public = uri.startswith("https://") and not uri.startswith("https://generativelanguage.googleapis.com/")
    # Google's SDK writes the URL-safe alphabet, which the others refuse.
    standard = data and data.replace("-", "+").replace("_", "/")
    return Attachment("gemini", item, media_type, standard, uri if public else None)
