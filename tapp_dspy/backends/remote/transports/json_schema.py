"""Adapts an answer's JSON schema to a provider's `response_format`, and extracts the value."""

import json
import re
from typing import Any

from tapp_dspy.utils.json_schema import Schema, map_schema

_WRAPPER = re.compile(r'\{\s*"answer"\s*:\s*(.*?)\s*\}', re.DOTALL)


def build_response_format(schema: Schema, *, object_root: bool) -> dict[str, Any]:
    """Return the request field for `schema`. `object_root` applies OpenAI's restrictions."""
    fields: dict[str, Any] = {"name": "answer", "schema": schema}

    def close_object(node: Schema) -> Schema:
        if node.get("type") != "object":
            return node
        node = {"additionalProperties": "properties" not in node, **node}
        # Strict mode allows neither optional nor unlisted properties.
        has_optional = set(node.get("required", ())) != set(node.get("properties", ()))
        fields["strict"] &= node["additionalProperties"] is False and not has_optional
        return node

    if object_root:
        fields["strict"] = True
        fields["schema"] = map_schema(_wrap_root(dict(schema)), close_object)
    return {"response_format": {"type": "json_schema", "json_schema": fields}}


def extract_json(text: str, schema: Schema, *, object_root: bool) -> str | None:
    """Return the JSON of the value in `text` on one line, or None if `text` is not whole JSON."""
    try:
        value = json.loads(text)
    except ValueError, RecursionError:
        return None
    # The text is sliced, not serialized again, so that numbers keep their digits.
    text = re.sub(r"[ \t\r]*\n[ \t\r\n]*", " ", text.strip())
    is_wrapped = object_root and schema.get("type") != "object"
    wrapper = _WRAPPER.fullmatch(text) if is_wrapped else None
    return wrapper[1] if wrapper and len(value) == 1 else text


def _wrap_root(schema: Schema) -> Schema:
    if schema.get("type") == "object":
        return schema
    definitions = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
    return {
        "type": "object",
        "properties": {"answer": schema},
        "required": ["answer"],
    } | definitions
