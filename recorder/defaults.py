"""Takes out of a call's arguments what its function would have got anyway, so that two calls compare."""

from collections.abc import Mapping
from typing import Any

from firstcause.eventstore import codec

_DEEPEST = 32


def without_defaults(arguments: dict[str, Any], schema: Mapping[str, Any]) -> dict[str, Any]:
    """Drops each value that equals its default in the JSON Schema. Without a default, that is null."""

    def forms(node: Any, depth: int) -> list[Mapping[str, Any]]:
        """The schema, and those that it refers to or lets a value choose from."""
        if not isinstance(node, Mapping) or depth > _DEEPEST:
            return []
        inner = [each for name in ("anyOf", "oneOf", "allOf") for each in node.get(name) or ()]
        inner.append(_referred(schema, node.get("$ref")))
        return [node, *(form for each in inner for form in forms(each, depth + 8))]

    def reduced(value: Any, nodes: list[Any]) -> Any:
        described = [form for node in nodes for form in forms(node, 0)]
        if isinstance(value, list):
            return [reduced(item, [form.get("items") for form in described]) for item in value]
        properties = [form["properties"] for form in described if isinstance(form.get("properties"), Mapping)]
        # Inside a free-form object a null is data: it may clear a field.
        if not isinstance(value, dict) or not (properties or value is arguments):
            return value
        kept = {}
        for name, item in value.items():
            fields = [each[name] for each in properties if isinstance(each.get(name), Mapping)]
            default = next((field["default"] for field in fields if "default" in field), None)
            if codec.canonical(item) != codec.canonical(default):
                kept[name] = reduced(item, fields)
        return kept

    compared: dict[str, Any] = reduced(arguments, [schema])
    return compared


def _referred(schema: Mapping[str, Any], reference: Any) -> Any:
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    node: Any = schema
    for name in reference.split("/")[1:]:
        node = node.get(name) if isinstance(node, Mapping) else None
    return node
