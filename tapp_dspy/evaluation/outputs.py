"""Turns typed answers into tasks: each output of a signature file, or a column of numbers."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import dspy
from pydantic_core import to_jsonable_python

from tapp_dspy.data.labelled import CLASSIFICATION, GENERATION
from tapp_dspy.data.signature_file import OutputConfig, SignatureConfig
from tapp_dspy.data.task import Instance, Task
from tapp_dspy.evaluation.metrics import parse_decimal
from tapp_dspy.evaluation.module_query import encode_inputs

NO_VALUE = "(none)"


def format_output(value: Any) -> str:
    """Return text that is equal for equal values. The order of a list is ignored."""
    match value := to_jsonable_python(value):
        case None:
            return NO_VALUE
        case str():
            return value
        case list():
            return f"[{', '.join(sorted(map(format_output, value)))}]"
        case dict():
            return f"{{{', '.join(f'{key}: {format_output(value[key])}' for key in value)}}}"
    return json.dumps(value)


def build_output_tasks(config: SignatureConfig, examples: Sequence[dspy.Example]) -> list[Task]:
    """Return a task per output of `config`. Text is scored by ROUGE-L, other types by equality."""
    inputs = [encode_inputs({name: row[name] for name in config.input_fields}) for row in examples]
    tasks = []
    for name, output in zip(config.output_fields, config.outputs.values(), strict=True):
        instances = tuple(
            Instance(f"row-{number}", text, (format_output(example[name]),))
            for number, (text, example) in enumerate(zip(inputs, examples, strict=True), 1)
        )
        is_text = output.type == "str" and not (output.choices or output.fields or output.multiple)
        category = GENERATION if is_text else CLASSIFICATION
        tasks.append(Task(name, config.instruction, category, instances, (), _get_labels(output)))
    return tasks


def mark_numeric_task(task: Task) -> Task:
    """If every reference of the table `task` is a number, have it scored by value, not ROUGE-L."""
    references = (text for instance in task.instances for text in instance.references)
    is_numeric = all(parse_decimal(text) is not None for text in references)
    return replace(task, category=CLASSIFICATION) if is_numeric else task


def _get_labels(output: OutputConfig) -> tuple[str, ...]:
    labels = ("true", "false") if output.type == "bool" else (*output.choices,)
    if output.multiple or not labels:
        return ()
    return (*labels, NO_VALUE) if output.optional else labels
