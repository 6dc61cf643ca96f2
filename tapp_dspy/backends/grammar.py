"""Converts the JSON schema of an answer to an llguidance grammar, for the in-process engine."""

import json
import re
from functools import lru_cache

from tapp_dspy.utils.json_schema import Schema, map_schema

_DATE = (
    r"([12][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)"
    r"|(0[13578]|1[02])-31)|([12][0-9](0[48]|[2468][048]|[13579][26])|1[26]00|2[048]00)-02-29)"
)
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9])?(Z|[+-](0[0-9]|1[0-4]):[0-5][0-9])?"
# llguidance's own formats allow values that pydantic refuses, such as 29 February in any year,
# and would make the model invent a time zone.
_FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": r"P([0-9]{1,4}[YMWD]|([0-9]{1,4}D)?T([0-9]{1,4}H([0-9]{1,2}M)?|[0-9]{1,4}[MS]))",
    "uri": r"https?://([a-z][a-z0-9]{0,29}[.-]){1,4}[a-z]{2,12}(/[A-Za-z0-9._~/?=&#+-]{0,200})?",
}
_LOOKAROUND = re.compile(r"\(\?<?[=!]")
_OPTIONS = {
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
    "coerce_one_of": True,
    "lenient": True,  # pydantic still checks the keywords that llguidance does not have
}


def build_grammar(schema: Schema) -> str:
    """Return a grammar for one value of `schema`, after "Output:" or at the start of a turn."""
    return _build_grammar(json.dumps(schema))


@lru_cache(maxsize=256)
def _build_grammar(schema_json: str) -> str:
    schema = map_schema(json.loads(schema_json), _adapt_node) | {"x-guidance": _OPTIONS}
    # A base model ends a number with a line break, and seldom with its end token.
    end = "" if schema.get("type") in ("object", "array", "string") else r" /\n\n?/?"
    return f'start: " "? value{end}\nvalue: %json {json.dumps(schema)}'


def _adapt_node(node: Schema) -> Schema:
    if pattern := _FORMAT_PATTERNS.get(node.get("format", "")):
        return {"type": "string", "pattern": f"^{pattern}$"}
    if _LOOKAROUND.search(node.get("pattern", "")):  # which llguidance's regexes do not have
        del node["pattern"]
    return node
