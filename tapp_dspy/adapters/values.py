"""Formats the values of input fields as prompt text."""

import dataclasses
import json
import math
from collections.abc import Mapping
from enum import Enum
from typing import Any, get_args

import dspy
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from tapp_dspy.adapters.tools import format_tool, format_tool_calls
from tapp_dspy.data.inputs import format_input_fields
from tapp_dspy.errors import TappError


def fill_defaults(signature: type[dspy.Signature], inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the value of each input field of `signature`, from `inputs` or its default."""
    values = {}
    for name, field in signature.input_fields.items():
        if name in inputs:
            values[name] = inputs[name]
        elif not field.is_required():
            values[name] = field.get_default(call_default_factory=True)
        elif type(None) not in get_args(field.annotation):
            raise TappError(f"The input `{name}` is missing.")
    return values


def format_as_text(value: Any) -> str:
    """Return `value` as prompt text: a list as one item per line, and a record as JSON."""
    match value:
        case Enum():
            return format_as_text(value.value)
        case str():
            return value
        case list() | tuple() if any(isinstance(item, list | tuple) for item in value):
            return "\n".join(map(format_as_json, value))
        case list() | tuple():
            return "\n".join(map(format_as_text, value))
        case set() | frozenset():
            return "\n".join(sorted(map(format_as_text, value)))
        case dspy.History():
            return "\n".join(map(_format_turn, value.messages))
        case dspy.Tool():
            return format_tool(value)
        case dspy.ToolCalls():
            return format_tool_calls(value)
        case dspy.Type() if isinstance(text := value.format(), str):
            return text
        case dict() | BaseModel():
            return format_as_json(value)
    return format_as_json(value) if dataclasses.is_dataclass(value) else str(value)


def format_as_json(value: Any) -> str:
    return json.dumps(to_jsonable_python(_expand_types(value), fallback=str), ensure_ascii=False)


def is_present(value: Any) -> bool:
    """Return False for None, an empty history, and NaN, which is pandas' empty cell."""
    if isinstance(value, dspy.History):
        return bool(value.messages)
    return value is not None and not (isinstance(value, float) and math.isnan(value))


def _expand_types(value: Any) -> Any:
    """A `dspy.Type` serializes as its own `format()`, which its JSON schema does not describe."""
    if isinstance(value, list | tuple):
        return [*map(_expand_types, value)]
    return dict(value) if isinstance(value, dspy.Type) else value


def _format_turn(turn: Mapping[str, Any]) -> str:
    texts = {name: format_as_text(value) for name, value in turn.items() if is_present(value)}
    return format_input_fields(texts)
