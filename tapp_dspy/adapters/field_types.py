"""Selects the parser for an output field's type."""

import json
from collections import abc
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any, Literal, TypeAliasType, Union, get_args, get_origin

import dspy
from dspy.experimental import Choice
from pydantic import BaseModel, TypeAdapter

from tapp_dspy.adapters.field_parsers import (
    NONE_LABEL,
    ChoiceParser,
    FieldParser,
    JsonParser,
    ListParser,
    MultiLabelParser,
    NumberParser,
    OptionalParser,
    ReasoningParser,
    ScalarParser,
    TextParser,
    ToolCallParser,
)
from tapp_dspy.adapters.schemas import build_schema
from tapp_dspy.adapters.values import format_as_text
from tapp_dspy.errors import TappError
from tapp_dspy.utils.text import contains_phrase

MAX_CHOICES = 1000

_MEDIA_TYPES = (dspy.Image, dspy.Audio, dspy.File)
_COLLECTIONS = (list, set, frozenset, abc.Sequence, abc.Set)


def get_field_parser(annotation: Any, instruction: str = "") -> FieldParser:
    """Return the parser for `annotation`. `instruction` decides how a bool is worded."""
    if annotation is dspy.Reasoning:
        return ReasoningParser()
    if isinstance(annotation, type) and issubclass(annotation, dspy.Code):
        return TextParser()
    if annotation is dspy.ToolCalls:
        return ToolCallParser({})
    parser = _get_simple_parser(annotation, instruction)
    return parser or JsonParser(build_schema(TypeAdapter(annotation)))


def find_media_types(annotation: Any, visited: tuple[Any, ...] = ()) -> Iterator[type]:
    """Yield each image, audio or file type in `annotation`, at any depth."""
    children = get_args(annotation)
    if isinstance(annotation, type) and issubclass(annotation, _MEDIA_TYPES):
        yield annotation
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        children = tuple(field.annotation for field in annotation.model_fields.values())
    for child in children if annotation not in visited else ():
        yield from find_media_types(child, (*visited, annotation))


def build_choice_parser(pairs: Iterable[tuple[str, Any]]) -> ChoiceParser:
    """Return the parser for these (label, value) `pairs`."""
    values: dict[str, Any] = {}
    for label, value in pairs:
        if not label.strip() or "\n" in label:
            raise TappError(f"The choice {label!r} is blank or has several lines.")
        if label in values:
            raise TappError(f"Two choices are both written {label!r}.")
        values[label] = value
    if not 0 < len(values) <= MAX_CHOICES:
        raise TappError(f"An output takes 1 to {MAX_CHOICES} choices, got {len(values)}.")
    return ChoiceParser(values)


def add_descriptions(parser: ChoiceParser, criteria: Mapping[str, Any]) -> ChoiceParser:
    """Return `parser` with the descriptions in `criteria`, whose keys are its values as text."""
    by_label = {
        label: criteria.get(str(value)) or criteria.get(json.dumps(value, default=str))
        for label, value in parser.values.items()
    }
    descriptions = {label: format_as_text(text) for label, text in by_label.items() if text}
    return replace(parser, descriptions=descriptions)


def _get_simple_parser(annotation: Any, instruction: str) -> FieldParser | None:
    """Return None for a type that is written as JSON."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    is_class = isinstance(annotation, type)
    if isinstance(annotation, TypeAliasType):
        is_recursive = "$ref" in str(TypeAdapter(annotation).json_schema())
        return None if is_recursive else _get_simple_parser(annotation.__value__, instruction)
    if origin is Annotated:
        parser = _get_simple_parser(arguments[0], instruction)
        for metadata in arguments[1:]:
            is_choice = isinstance(metadata, type) and issubclass(metadata, Choice)
            if is_choice and isinstance(parser, ChoiceParser):
                parser = add_descriptions(parser, metadata.criteria() or {})
        return parser
    if annotation is str:
        return TextParser()
    if annotation in (int, float, Decimal):
        return NumberParser(annotation)
    if annotation is bool:
        yes_no, true_false = {"yes": True, "no": False}, {"true": True, "false": False}
        if all(contains_phrase(instruction, label) for label in true_false):
            return ChoiceParser(true_false, yes_no)
        return ChoiceParser(yes_no, true_false)
    if origin is Literal:
        return build_choice_parser((format_as_text(value), value) for value in arguments)
    if is_class and issubclass(annotation, Enum):
        # Numbers from auto() mean nothing to a model; the members' names do.
        pairs = ((m.value if isinstance(m.value, str) else m.name, m) for m in annotation)
        return build_choice_parser(pairs)
    if origin is Union:
        return _get_union_parser(arguments, instruction)
    if (origin or annotation) in _COLLECTIONS or (origin is tuple and arguments[1:] == (...,)):
        return _get_list_parser(arguments[0] if arguments else str, instruction)
    schema = TypeAdapter(annotation).json_schema()
    is_scalar = schema.get("type") == "string" and "format" in schema
    return ScalarParser(schema["format"]) if is_scalar else None


def _get_union_parser(members: tuple[Any, ...], instruction: str) -> FieldParser | None:
    types = [member for member in members if member is not type(None)]
    parsers = [_get_simple_parser(member, instruction) for member in types]
    choices = [parser for parser in parsers if isinstance(parser, ChoiceParser)]
    if len(choices) == len(parsers):
        pairs = [pair for parser in choices for pair in parser.values.items()]
        if len(types) < len(members):
            pairs.append(("null" if NONE_LABEL in dict(pairs) else NONE_LABEL, None))
        synonyms: dict[str, Any] = {"null": None} if len(types) < len(members) else {}
        descriptions = dict(item for parser in choices for item in parser.descriptions.items())
        synonyms = {**choices[0].synonyms, **synonyms}
        return replace(build_choice_parser(pairs), synonyms=synonyms, descriptions=descriptions)
    parser = NumberParser(float) if types in ([int, float], [float, int]) else parsers[0]
    if parser is None or (len(types) > 1 and parser is parsers[0]):
        return None
    if isinstance(parser, ListParser):  # an empty list already says that there is nothing
        return parser
    return OptionalParser(parser) if len(types) < len(members) else parser


def _get_list_parser(item_type: Any, instruction: str) -> FieldParser | None:
    item = _get_simple_parser(item_type, instruction)
    if isinstance(item, ChoiceParser):
        # A list of bools is a sequence, and "none" as a label would collide with the empty set.
        is_subset = item_type is not bool and NONE_LABEL not in map(str.lower, item.values)
        return MultiLabelParser(item) if is_subset else ListParser(item)
    return ListParser(item) if isinstance(item, TextParser | NumberParser) else None
