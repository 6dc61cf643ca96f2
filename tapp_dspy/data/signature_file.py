"""The signature file: the declarative form of a DSPy signature, in TOML."""

import re
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import dspy
from dspy.experimental import Choice
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)

from tapp_dspy.errors import TappError
from tapp_dspy.utils.formatting import join_names, suggest_name
from tapp_dspy.utils.validation import read_toml, validate_model

INPUT_FIELD, ANSWER_FIELD = "input", "answer"

_TYPES: dict[str, type] = {"str": str, "int": int, "float": float, "bool": bool, "date": date}
# `dspy.Predict` takes these as options of a call, and `dspy.Signature` has these attributes.
_RESERVED_NAMES = {"config", "demos", "lm", "prediction", "self", "signature"} | {
    *dir(dspy.Signature),
    *dir(type(dspy.Signature)),
}


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError('it must be a table of keys, such as { type = "str" }')
        if problem := cls.describe_unknown_key(data):
            raise ValueError(problem)
        return data

    @classmethod
    def describe_unknown_key(cls, data: dict[str, Any]) -> str | None:
        if (key := next((key for key in data if key not in cls.model_fields), None)) is None:
            return None
        keys = join_names((f"`{name}`" for name in cls.model_fields), "or")
        return f"`{key}` is not a key.{suggest_name(key, cls.model_fields)} Use {keys}"


class OutputConfig(_Section):
    """One output field. It has a `type`, `choices` or the `fields` of a record.

    Attributes:
        choices: Maps each label to its description, which may be "".
        multiple: The value is a list.
        optional: The value may be None.
    """

    description: str = ""
    type: Literal["str", "int", "float", "bool", "date"] = "str"
    choices: dict[str, str] = {}
    fields: dict[str, OutputConfig] = {}
    multiple: bool = False
    optional: bool = False

    @field_validator("choices", mode="before")
    @classmethod
    def _read_choices(cls, choices: Any) -> Any:
        if not isinstance(choices, list | dict) or not all(isinstance(c, str) for c in choices):
            raise ValueError('it must be a list of strings, or a table of label = "description"')
        labels = [label.strip() for label in choices]
        if len(labels) < 2 or len(set(filter(None, labels))) < len(labels):
            raise ValueError("it needs two or more labels, with none blank or repeated")
        descriptions = choices.values() if isinstance(choices, dict) else [""] * len(labels)
        return dict(zip(labels, descriptions, strict=True))

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        if (self.type != "str") + bool(self.choices) + bool(self.fields) > 1:
            raise ValueError("it can have only one of `type`, `choices` and `fields`")
        _check_names(list(self.fields), set(dir(BaseModel)))
        return self

    def build_annotation(self) -> Any:
        annotation: Any = _TYPES[self.type]
        if self.fields:
            fields: dict[str, Any] = {
                to_field_name(name): (
                    field.build_annotation(),
                    Field(description=field.description),
                )
                for name, field in self.fields.items()
            }
            annotation = create_model("Record", **fields)
        if self.choices:
            annotation = Literal[tuple(self.choices)]
        if any(self.choices.values()):
            annotation = Annotated[annotation, Choice[tuple(self.choices.items())]]
        if self.multiple:
            annotation = list[annotation]
        return annotation | None if self.optional else annotation


class SignatureConfig(_Section):
    """The contents of a signature file. Without `inputs`, there is one input named `input`."""

    instruction: str
    inputs: list[str] = []
    outputs: dict[str, OutputConfig] = Field(min_length=1)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        path = Path(path).expanduser()
        data = read_toml(path)
        if problem := cls.describe_unknown_key(data):
            raise TappError(f"{path}: {problem}.")
        return validate_model(cls, data, str(path))

    @classmethod
    def from_instruction(cls, instruction: str, choices: Sequence[str] = ()) -> Self:
        """Return the short form `input -> answer`."""
        if not instruction.strip():
            raise TappError("The instruction is empty.")
        output = {"choices": list(choices)} if choices else {}
        return cls.model_validate({"instruction": instruction, "outputs": {ANSWER_FIELD: output}})

    @field_validator("instruction")
    @classmethod
    def _check_instruction(cls, instruction: str) -> str:
        if not instruction.strip():
            raise ValueError("it is empty")
        return instruction

    @field_validator("inputs", "outputs")
    @classmethod
    def _check_field_names(cls, names: Any, info: ValidationInfo) -> Any:
        inputs = (info.data.get("inputs") or [INPUT_FIELD]) if info.field_name == "outputs" else []
        _check_names([*inputs, *names], _RESERVED_NAMES)
        return names

    @property
    def input_fields(self) -> list[str]:
        return list(map(to_field_name, self.inputs)) or [INPUT_FIELD]

    @property
    def output_fields(self) -> list[str]:
        return list(map(to_field_name, self.outputs))

    def build_signature(self) -> type[dspy.Signature]:
        # With several inputs, a row may leave some of them blank.
        input_type = str if len(self.input_fields) == 1 else str | None
        fields: dict[str, Any] = {n: (input_type, dspy.InputField()) for n in self.input_fields}
        for name, output in zip(self.output_fields, self.outputs.values(), strict=True):
            description = {"desc": output.description} if output.description else {}
            fields[name] = (output.build_annotation(), dspy.OutputField(**description))
        # DSPy dedents instructions like a docstring. A leading newline preserves indentation.
        signature: type[dspy.Signature] = dspy.Signature(fields, "\n" + self.instruction)
        return signature


def load_signature(path: str | Path) -> type[dspy.Signature]:
    """Return the `dspy.Signature` that the TOML file at `path` describes."""
    return SignatureConfig.load(path).build_signature()


def to_field_name(name: str) -> str:
    """Return the identifier for `name`: "Order no." becomes "Order_no"."""
    return re.sub(r"[\s!-/:-@\[-^`{-~]+", "_", name).strip("_")


def _check_names(names: Sequence[str], reserved: set[str]) -> None:
    seen = set()
    for name in names:
        field_name = to_field_name(name)
        if not field_name or field_name in reserved:
            raise ValueError(f"`{name}` is a reserved or empty name, so choose another")
        if field_name.casefold() in seen:
            raise ValueError(f"two fields are named `{name}`")
        seen.add(field_name.casefold())
