"""JSON schemas of output fields: their wording in a prompt, and bounded versions of them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import regex
from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from tapp_dspy.utils.json_schema import Schema, map_schema, resolve_reference

FORMATS = {
    "date": "YYYY-MM-DD",
    "time": "HH:MM",
    "date-time": "YYYY-MM-DDTHH:MM",
    "duration": "an ISO 8601 duration",
    "uri": "a URL",
}
_MAX_MAGNITUDE = 10**12
_ANY_SCALAR: Schema = {"type": ["string", "integer", "boolean", "null"]}


class _SchemaGenerator(GenerateJsonSchema):
    """States what pydantic checks but leaves out of its schemas, in terms that grammars have."""

    def decimal_schema(self, schema: Any) -> Schema:
        return dict(super().decimal_schema(schema)["anyOf"][0])  # the number, and not the string

    def dict_schema(self, schema: Any) -> Schema:
        node = super().dict_schema(schema)
        keys = schema.get("keys_schema", {})
        key_schema = self.resolve_ref_schema(self.generate_inner(keys)) if keys else {}
        if labels := key_schema.get("enum"):
            pattern = "|".join(regex.escape(str(label), literal_spaces=True) for label in labels)
        elif key_schema.get("type") in ("integer", "number"):
            pattern = "0|-?[1-9][0-9]{0,11}"
        else:
            return node
        node.pop("propertyNames", None)
        patterns = {f"^({pattern})$": node["additionalProperties"]}
        return {**node, "patternProperties": patterns, "additionalProperties": False}


def build_schema(validator: TypeAdapter[Any]) -> Schema:
    """Return the schema of `validator`, in which an object has every property and no others.

    A model that may skip a property with a default usually does, whatever the input says.
    """

    def close_object(node: Schema) -> Schema:
        node = {key: value for key, value in node.items() if key not in ("title", "default")}
        if "properties" in node:
            return {**node, "required": [*node["properties"]], "additionalProperties": False}
        return node

    return map_schema(validator.json_schema(schema_generator=_SchemaGenerator), close_object)


def describe_schema(node: Any, root: Schema | None = None, parents: tuple[str, ...] = ()) -> str:
    """Return the shape of the values of `node`, such as `{"name": string, "ages": [integer]}`."""
    root = root or node

    def describe(child: Any) -> str:
        return describe_schema(child, root, parents)

    match node:
        case {"$ref": reference} if reference in parents:
            return "{...}"
        case {"$ref": reference}:
            return describe_schema(resolve_reference(root, reference), root, (*parents, reference))
        case {"enum": values}:
            return " or ".join(json.dumps(value, ensure_ascii=False) for value in values)
        case {"const": value}:
            return json.dumps(value, ensure_ascii=False)
        case {"anyOf": options} | {"oneOf": options}:
            return " or ".join(dict.fromkeys(map(describe, options)))
        case {"properties": properties}:
            pairs = (f'"{name}": {describe(child)}' for name, child in properties.items())
            return f"{{{', '.join(pairs)}}}"
        case {"prefixItems": items}:
            return f"[{', '.join(map(describe, items))}]"
        case {"type": "array"}:
            return f"[{describe(node.get('items'))}, ...]"
        case {"patternProperties": patterns}:
            ((pattern, values),) = patterns.items()
            keys = "integer" if "[0-9]" in pattern else pattern.strip("^($)").replace("\\", "")
            return f'{{"{keys}": {describe(values)}, ...}}'
        case {"type": "object"}:
            return f'{{"key": {describe(node.get("additionalProperties"))}, ...}}'
        case {"format": name} if name in FORMATS:
            return f'"{FORMATS[name]}"'
        case {"type": str(name)}:
            return name
    return "value"


def list_descriptions(schema: Schema) -> Iterator[tuple[str, str]]:
    """Yield the name and description of each described property of `schema`, at any depth."""
    for node in (schema, *schema.get("$defs", {}).values()):
        for name, child in node.get("properties", {}).items():
            if description := child.get("description"):
                yield name, description


@dataclass(frozen=True)
class Bounds:
    """Limits that make every value of a schema finite, for a model that would never stop."""

    max_items: int
    max_length: int
    max_depth: int

    def apply(self, schema: Schema) -> Schema:
        return dict(self._bound(schema, schema, 0))

    def _bound(self, node: Any, root: Schema, depth: int) -> Any:
        while isinstance(node, dict) and "$ref" in node:
            node = resolve_reference(root, node["$ref"])
        if not isinstance(node, dict) or not node.keys() & {"type", "anyOf", "oneOf", "enum"}:
            node = node if isinstance(node, dict) and "const" in node else _ANY_SCALAR
        node = {key: value for key, value in node.items() if key not in ("$defs", "discriminator")}
        is_deep = depth >= self.max_depth
        if options := node.pop("anyOf", None) or node.pop("oneOf", None):
            # Past the depth limit, only the options that end a recursion remain.
            options = [one for one in options if not (is_deep and "$ref" in one)] or options[:1]
            return {**node, "anyOf": [self._bound(one, root, depth) for one in options]}
        types = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
        max_items = 0 if is_deep else self.max_items
        if "string" in types and not node.keys() & {"format", "enum", "const"}:
            # A pattern may need more than `max_length` characters to match at all.
            _limit(node, "Length", self.max_length * (8 if "pattern" in node else 1))
        if ("integer" in types or "number" in types) and not node.keys() & {"enum", "const"}:
            node = {"minimum": -_MAX_MAGNITUDE, "maximum": _MAX_MAGNITUDE, **node}
            node.setdefault("multipleOf", 0.001 if "number" in types else 1)
        if "properties" in node:
            children = node["properties"].items()
            node["properties"] = {name: self._bound(one, root, depth + 1) for name, one in children}
        elif "object" in types:
            any_key = {f"^.{{1,{self.max_length}}}$": node.get("additionalProperties")}
            ((keys, values),) = node.pop("patternProperties", any_key).items()
            node["additionalProperties"] = False
            if _limit(node, "Properties", max_items):
                node["patternProperties"] = {keys: self._bound(values, root, depth + 1)}
        if "prefixItems" in node:
            node["prefixItems"] = [self._bound(one, root, depth + 1) for one in node["prefixItems"]]
        elif "array" in types:
            has_items = _limit(node, "Items", max_items)
            node["items"] = self._bound(node.get("items"), root, depth + 1) if has_items else False
        return node


def _limit(node: Schema, suffix: str, limit: int) -> int:
    """Lower `max<suffix>` of `node` to `limit`, but not below `min<suffix>`, and return it."""
    maximum: int = max(min(node.get(f"max{suffix}", limit), limit), node.get(f"min{suffix}", 0))
    node[f"max{suffix}"] = maximum
    return maximum
