"""Tools and tool calls, as `dspy.ReAct` uses them."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import dspy

from tapp_dspy.adapters.schemas import describe_schema
from tapp_dspy.utils.json_schema import Schema


def format_tool(tool: dspy.Tool) -> str:
    arguments = describe_schema(tool.as_function_tool().parameters)
    return f"{tool.name} {arguments} {' '.join((tool.desc or '').split())}".rstrip()


def format_tool_calls(calls: dspy.ToolCalls) -> str:
    """Return each of `calls` as a line of JSON, followed by its result if it has run."""
    lines = [
        json.dumps(call.format(), ensure_ascii=False, default=str) for call in calls.tool_calls
    ]
    results = getattr(calls.tool_call_results, "tool_call_results", ())
    return "\n".join([*lines, *(f"Result: {result.value}" for result in results)])


def build_call_schema(inputs: Iterable[Any], config: Mapping[str, Any]) -> Schema | None:
    """Return the schema of one call to a tool in `inputs`, or to `config`'s `tool_choice`."""
    values = (one for value in inputs for one in (value if isinstance(value, list) else [value]))
    tools = [value for value in values if isinstance(value, dspy.Tool)]
    if isinstance(choice := config.get("tool_choice"), dict):
        tools = [tool for tool in tools if tool.name == choice.get("function", choice).get("name")]
    return {"anyOf": [_build_variant(*pair) for pair in enumerate(tools)]} if tools else None


def _build_variant(index: int, tool: dspy.Tool) -> Schema:
    parameters = json.dumps({"additionalProperties": False, **tool.as_function_tool().parameters})
    rebased = parameters.replace('"$ref": "#', f'"$ref": "#/anyOf/{index}/properties/args')
    return {
        "type": "object",
        "properties": {
            "name": {"type": "string", "enum": [tool.name]},
            "args": json.loads(rebased),
        },
        "required": ["name", "args"],
        "additionalProperties": False,
    }
