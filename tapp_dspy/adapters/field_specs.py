"""A DSPy signature, restated as one `Definition / Input / Output` task per output field."""

import json
import re
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal, cast

import dspy
from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import to_json

from tapp_dspy.adapters.choice_inference import infer_choices, is_classification
from tapp_dspy.adapters.decisions import build_decision_parser
from tapp_dspy.adapters.field_parsers import (
    ChoiceParser,
    FieldParser,
    JsonParser,
    OptionalParser,
    ReasoningParser,
    TextParser,
    ToolCallParser,
)
from tapp_dspy.adapters.field_types import find_media_types, get_field_parser
from tapp_dspy.adapters.replies import remove_delimiters
from tapp_dspy.adapters.schemas import build_schema
from tapp_dspy.adapters.values import format_as_text, is_present
from tapp_dspy.data.inputs import format_input_fields
from tapp_dspy.errors import TappError
from tapp_dspy.utils.dspy_compat import DecisionState
from tapp_dspy.utils.json_schema import Schema

_STOCK_INSTRUCTIONS = re.compile(r"Given the fields `.*`, produce the fields `.*`\.")
_REASONING_NAMES = ("reasoning", "rationale")


@dataclass(frozen=True)
class OutputFieldSpec:
    """The task that fills the output field `name`.

    Attributes:
        input_parsers: For each field in the task's input: the inputs, and the earlier outputs.
        schema: The JSON schema of the value, or None for free text and choices.
        form: The key of its demonstrations in `Prefix.form_demos`, or "".
        allows_empty: The empty string is an answer.
        inferred_choices: Those that the instruction seems to offer for a lone `str` output.
        is_categorical: It has choices, or the instruction asks for a label.
    """

    name: str
    definition: str
    parser: FieldParser
    input_parsers: Mapping[str, FieldParser]
    validator: TypeAdapter[Any]
    schema: Schema | None
    form: str
    allows_empty: bool
    inferred_choices: tuple[str, ...]
    is_categorical: bool

    @property
    def choices(self) -> tuple[str, ...]:
        return tuple(self.parser.values) if isinstance(self.parser, ChoiceParser) else ()

    def format_input(self, values: Mapping[str, Any]) -> str:
        return format_input_fields(
            {
                name: parser.format_value(values[name]) if is_present(values.get(name)) else None
                for name, parser in self.input_parsers.items()
            }
        )

    def format_shots(self, demos: Sequence[Mapping[str, Any]]) -> tuple[tuple[str, str], ...]:
        """Return the (input, answer) texts of those `demos` that have a value for this field."""
        return tuple(
            (self.format_input(demo), self._format_answer(demo[self.name]))
            for demo in demos
            if self.name in demo
            and (demo[self.name] is not None or self._accepts_none)
            and any(name in demo for name in self.input_parsers)
        )

    def parse(self, text: str, input_text: str = "", is_constrained: bool = False) -> Any:
        """Return the value that `text` states. `is_constrained`: a JSON schema was requested."""
        if is_constrained and text.startswith('"'):
            with suppress(ValueError):  # a server may have ignored the schema
                return self.validator.validate_json(text)
        if isinstance(self.parser, TextParser | OptionalParser):
            text = remove_delimiters(text, input_text)
        return self.validate(self.parser.parse_value(text))

    def validate(self, value: Any) -> Any:
        """Return `value` as the field's type, or raise a ValueError that names what is wrong."""
        try:
            if isinstance(self.parser, JsonParser):  # a strict model takes its values only so
                return self.validator.validate_json(to_json(value), by_name=True)
            return self.validator.validate_python(value)
        except ValidationError as error:
            first = error.errors()[0]
            location = ".".join(map(str, first["loc"]))
            raise ValueError(f"{location}: {first['msg']}" if location else first["msg"]) from None

    def _format_answer(self, value: Any) -> str:
        if isinstance(self.parser, JsonParser):
            with suppress(ValueError):  # a saved demo holds a model's fields without their aliases
                value = self.validator.validate_python(value, by_name=True)
        return self.parser.format_answer(value)

    @property
    def _accepts_none(self) -> bool:
        if isinstance(self.parser, ChoiceParser):
            return None in self.parser.values.values()
        return isinstance(self.parser, OptionalParser)


def build_text_signature(instruction: str, choices: Sequence[str] = ()) -> type[dspy.Signature]:
    """Return the signature `input -> answer` for `instruction`, categorical if it has `choices`."""
    if not instruction.strip():
        raise TappError("The instruction is empty.")
    answer: Any = Literal[tuple(choices)] if choices else str
    fields = {"input": (str, dspy.InputField()), "answer": (answer, dspy.OutputField())}
    # DSPy dedents instructions as a docstring; a first empty line keeps their indents.
    signature: type[dspy.Signature] = dspy.Signature(fields, "\n" + instruction)
    return signature


def get_field_specs(
    signature: type[dspy.Signature], decision_config: Mapping[str, Any] | None = None
) -> tuple[OutputFieldSpec, ...]:
    """Return a spec for each output of `signature`. `decision_config` is `Predict.fields`."""
    # Optimizers edit instructions and descriptions in place, so they are part of the cache key.
    wording = (signature.instructions, *map(_get_description, signature.fields.values()))
    config_json = json.dumps(decision_config) if decision_config else "{}"
    return _build_specs(cast(Hashable, signature), wording, config_json)


@lru_cache(maxsize=1024)
def _build_specs(
    signature: Any, wording: Hashable, config_json: str
) -> tuple[OutputFieldSpec, ...]:
    if not signature.output_fields:
        raise TappError("TAPP needs a signature with at least one output field.")
    for name, field in signature.fields.items():
        if media := next(find_media_types(field.annotation), None):
            raise TappError(
                f"TAPP does not support `{name}: {media.__name__}`: it takes text only."
            )
    decision_config = json.loads(config_json)
    parsers: dict[str, FieldParser] = dict.fromkeys(signature.input_fields, TextParser())
    specs = []
    for name, field in signature.output_fields.items():
        try:
            specs.append(_build_spec(signature, name, decision_config, dict(parsers)))
        except PydanticUserError as error:
            message = f"TAPP does not support `{name}: {field.annotation}`: it has no JSON form."
            raise TappError(message) from error
        parsers[name] = specs[-1].parser
    return tuple(specs)


def _build_spec(
    signature: Any, name: str, decision_config: Any, input_parsers: Mapping[str, FieldParser]
) -> OutputFieldSpec:
    field = signature.output_fields[name]
    decisions = DecisionState(signature, decision_config)
    description = decisions.fields.get(name, {}).get("instructions") or _get_description(field)
    definition = _build_definition(signature, name, format_as_text(description))
    parser: FieldParser
    if name in decisions.types:
        is_configured = name in decision_config
        parser = build_decision_parser(decisions, name, definition, is_configured=is_configured)
    elif _is_reasoning(signature, name):
        parser = ReasoningParser()
    else:
        parser = get_field_parser(field.annotation, definition)
    annotation = Any if name in decisions.types else field.rebuild_annotation()
    validator: TypeAdapter[Any] = TypeAdapter(annotation)
    schema = _build_field_schema(parser, validator)
    if schema and isinstance(parser, OptionalParser):
        options = [one for one in schema["anyOf"] if one.get("type") != "null"]
        value_schema = {"anyOf": options} if len(options) > 1 else options[0]
        parser = replace(parser, key=name, value_schema=value_schema)
        schema = parser.build_schema(nullable=True)
    for sentence in (parser.format_hint(definition), _get_extra(field, "constraints")):
        definition = _append(definition, sentence) if sentence else definition
    # With several outputs, nothing says which of them the instruction's choices are for.
    is_lone_text = field.annotation is str and len(signature.output_fields) == 1
    return OutputFieldSpec(
        name=name,
        definition=definition,
        parser=parser,
        input_parsers=input_parsers,
        validator=validator,
        schema=schema,
        form=_get_form(signature, parser, input_parsers),
        allows_empty=field.default == "" or (schema or {}).get("minLength") == 0,
        inferred_choices=infer_choices(definition) if is_lone_text and not schema else (),
        is_categorical=isinstance(parser, ChoiceParser)
        or (is_lone_text and is_classification(definition)),
    )


def _build_field_schema(parser: FieldParser, validator: TypeAdapter[Any]) -> Schema | None:
    if isinstance(parser, ChoiceParser | ReasoningParser | ToolCallParser):
        return None
    schema = build_schema(validator)
    is_free_text = isinstance(parser, TextParser) and not (
        schema.keys() & {"minLength", "maxLength", "pattern"}
    )
    return None if is_free_text else schema


def _get_form(signature: Any, parser: FieldParser, input_parsers: Mapping[str, FieldParser]) -> str:
    annotations = (field.annotation for field in signature.output_fields.values())
    if isinstance(parser, ReasoningParser) and dspy.ToolCalls in annotations:
        return "tool_thought"
    is_plain = parser.form in ("", "value") and not isinstance(
        parser, ChoiceParser | OptionalParser
    )
    if is_plain and any(isinstance(one, ReasoningParser) for one in input_parsers.values()):
        return "conclusion"
    return parser.form


def _is_reasoning(signature: Any, name: str) -> bool:
    annotation, is_last = signature.fields[name].annotation, name == [*signature.output_fields][-1]
    has_reasoning_name = annotation is str and name in _REASONING_NAMES
    return not is_last and (annotation is dspy.Reasoning or has_reasoning_name)


def _build_definition(signature: Any, name: str, description: str) -> str:
    text: str = signature.instructions
    is_reasoning = _is_reasoning(signature, name)
    outputs = [one for one in signature.output_fields if not _is_reasoning(signature, one)]
    if _STOCK_INSTRUCTIONS.fullmatch(text):
        inputs = " and the ".join(map(_to_words, signature.input_fields)) or "task"
        targets = " and the ".join(map(_to_words, outputs if is_reasoning else [name]))
        text = f"Given the {inputs}, give the {targets}."
    elif len(signature.output_fields) > 1 and not is_reasoning:
        text = _append(text, f"Give only the {_to_words(name)}.")
    descriptions = {one: _get_description(field) for one, field in signature.input_fields.items()}
    for one, sentence in (descriptions | {name: description}).items():
        if sentence and sentence != "A short plan for solving the task.":  # ChainOfThought's own
            text = _append(text, f"{_to_words(one).capitalize()}: {sentence}")
    return _append(text, "Think step by step.") if is_reasoning else text


def _append(text: str, sentence: str) -> str:
    return " ".join(part if part[-1] in ".!?:" else part + "." for part in (text, sentence) if part)


def _get_description(field: FieldInfo) -> str:
    description = _get_extra(field, "desc")
    return "" if description.startswith("${") else description


def _get_extra(field: FieldInfo, key: str) -> str:
    extras = field.json_schema_extra
    return format_as_text(extras.get(key) or "").strip() if isinstance(extras, dict) else ""


def _to_words(name: str) -> str:
    return name.replace("_", " ")
