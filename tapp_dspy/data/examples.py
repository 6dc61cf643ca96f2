"""Reads the labelled rows of a table as few-shot examples for a signature."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import dspy
from pydantic import TypeAdapter, ValidationError

from tapp_dspy.data.inputs import read_inputs, select_input_columns
from tapp_dspy.data.signature_file import OutputConfig, SignatureConfig
from tapp_dspy.data.tables.cells import format_cell
from tapp_dspy.data.tables.table import Table
from tapp_dspy.errors import TappError
from tapp_dspy.utils.text import normalize_label

MAX_EXAMPLES = 100


def read_examples(
    table: Table,
    config: SignatureConfig,
    input_columns: Sequence[str],
    label_columns: Sequence[str],
    max_rows: int | None = MAX_EXAMPLES,
) -> list[dspy.Example]:
    """Return one example per row, or raise if there are more than `max_rows`.

    `label_columns` has one name per output of `config`.
    """
    columns = select_input_columns(table, input_columns)
    signature = config.build_signature()
    validators = [TypeAdapter[Any](field.annotation) for field in signature.output_fields.values()]
    indices = list(map(table.find_column, label_columns))
    if set(indices) & set(columns.values()):
        raise TappError(f"A column of {table.name} cannot be both input and label.")
    outputs = list(
        zip(config.output_fields, config.outputs.values(), indices, validators, strict=True)
    )
    examples = []
    for row in read_inputs(table, columns):
        location = f"Row {row.number} of {table.name}"
        if max_rows is not None and row.number > max_rows:
            raise TappError(f"{table.name} has more than {max_rows} examples, the limit.")
        if not row.text:
            raise TappError(f"{location} is not an example. {row.error or 'It has no input.'}")
        values: dict[str, Any] = row.to_fields(config.input_fields)
        for name, output, index, validator in outputs:
            text = format_cell(row.cells[index]).strip()
            try:
                values[name] = validator.validate_python(_parse_label(text, output))
            except ValidationError as error:
                cause = error.errors()[0]["msg"].replace("Input", "it", 1)
                column = table.columns[index]
                raise TappError(f"{location} has {text!r} in {column!r}: {cause}.") from error
        examples.append(dspy.Example(**values).with_inputs(*config.input_fields))
    if not examples:
        raise TappError(f"{table.name} has no rows.")
    return examples


def _parse_label(text: str, output: OutputConfig) -> Any:
    """Return `text` in the form that pydantic converts to the type of `output`."""
    if not text:
        return [] if output.multiple and not output.optional else None
    if output.fields or (output.multiple and text.startswith("[")):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
        return text
    labels = {normalize_label(label): label for label in output.choices}
    items = [item.strip() for item in text.split(",")] if output.multiple else [text]
    items = [i if i in output.choices else labels.get(normalize_label(i), i) for i in items]
    return items if output.multiple else items[0]
