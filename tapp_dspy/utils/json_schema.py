"""Traversal of JSON schemas."""

from collections.abc import Callable
from typing import Any

type Schema = dict[str, Any]

_SCHEMA_KEYS = ("items", "additionalProperties", "propertyNames")
_LIST_KEYS = ("anyOf", "oneOf", "allOf", "prefixItems")
_MAPPING_KEYS = ("properties", "patternProperties", "$defs")


def map_schema(schema: Schema, transform: Callable[[Schema], Schema]) -> Schema:
    """Return a copy of `schema` with `transform` applied to each subschema, innermost first."""

    def visit(node: Any) -> Any:
        return map_schema(node, transform) if isinstance(node, dict) else node

    copy = dict(schema)
    for key, value in schema.items():
        if key in _SCHEMA_KEYS:
            copy[key] = visit(value)
        elif key in _LIST_KEYS:
            copy[key] = [*map(visit, value)]
        elif key in _MAPPING_KEYS:
            copy[key] = {name: visit(child) for name, child in value.items()}
    return transform(copy)


def resolve_reference(root: Schema, reference: str) -> Any:
    """Return the subschema of `root` at the JSON pointer `reference`, such as "#/$defs/Item"."""
    node: Any = root
    for key in reference.split("/")[1:]:
        node = node[int(key) if isinstance(node, list) else key]
    return node
