"""Reads a labelled table as one task."""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from tapp_dspy.data.inputs import read_inputs, select_input_columns
from tapp_dspy.data.superni import infer_labels
from tapp_dspy.data.tables.cells import format_cell
from tapp_dspy.data.tables.table import Table, format_names
from tapp_dspy.data.task import Instance, Task
from tapp_dspy.errors import TappError
from tapp_dspy.utils.text import normalize_label, normalize_labels

CLASSIFICATION, GENERATION = "Classification", "Generation"


@dataclass(frozen=True)
class LabelledTableSpec:
    """The instruction for a table's rows, and the columns of their inputs and labels.

    Several `input_columns` are rendered as `tapp run` renders them.
    """

    instruction: str
    input_columns: str | Sequence[str]
    label_column: str
    choices: Sequence[str] = ()


def read_labelled_task(table: Table, spec: LabelledTableSpec) -> Task:
    """Read `table` as a task: classification if `spec` has choices or labels mostly repeat."""
    instances = tuple(_read_instances(table, spec))
    if not instances:
        raise TappError(f"{table.name} has no rows.")
    spellings = {
        normalize_label(label): label for row in reversed(instances) for label in row.references
    }
    inferred = infer_labels(spellings.values()) if 3 * len(spellings) <= 2 * len(instances) else ()
    labels = tuple(spec.choices) or inferred
    category = CLASSIFICATION if labels else GENERATION
    return Task(PurePath(table.name).stem, spec.instruction, category, instances, (), labels)


def _read_instances(table: Table, spec: LabelledTableSpec) -> Iterator[Instance]:
    names = [spec.input_columns] if isinstance(spec.input_columns, str) else spec.input_columns
    columns, label_index = select_input_columns(table, names), table.find_column(spec.label_column)
    if label_index in columns.values():
        raise TappError(f"The column {spec.label_column!r} cannot be both input and label.")
    choices = normalize_labels(spec.choices)
    for row in read_inputs(table, columns):
        location = f"Row {row.number} of {table.name}"
        if row.error:
            raise TappError(f"{location} cannot be read. {row.error}")
        references = _get_references(row.cells[label_index])
        if not (row.text and references):
            empty = format_names([spec.label_column] if row.text else columns)
            raise TappError(f"{location} has nothing in {empty}: fill it in, or delete the row.")
        unknown = [label for label in references if normalize_label(label) not in choices]
        if choices and unknown:
            raise TappError(
                f"{location} has the label {unknown[0]!r}, which is none of the choices."
            )
        yield Instance(f"row-{row.number}", row.text, references)


def _get_references(cell: Any) -> tuple[str, ...]:
    """Return the reference answers in `cell`, which may be a list."""
    items = cell if isinstance(cell, list | tuple) else [cell]
    texts = (format_cell(item).replace("\r\n", "\n").strip() for item in items)
    return tuple(unicodedata.normalize("NFC", text) for text in texts if text)
