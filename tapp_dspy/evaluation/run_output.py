"""Reads an output of `tapp run` that has a column of true labels, as an evaluation run."""

import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tapp_dspy.data.inputs import read_inputs, select_input_columns
from tapp_dspy.data.labelled import LabelledTableSpec, read_labelled_task
from tapp_dspy.data.signature_file import ANSWER_FIELD
from tapp_dspy.data.tables.cells import format_cell
from tapp_dspy.data.tables.table import Table, TableRow, normalize_name
from tapp_dspy.errors import TappError
from tapp_dspy.evaluation.baselines import predict_baseline, select_baseline
from tapp_dspy.evaluation.conditions import BUILT_IN_CONDITIONS, RUN, Condition
from tapp_dspy.evaluation.outputs import mark_numeric_task
from tapp_dspy.evaluation.record import EvalLog, EvalSample, EvalSpec, Run
from tapp_dspy.utils.formatting import format_count
from tapp_dspy.utils.text import normalize_label

_LABEL_COLUMN = "label"


def load_run_output(
    table: Table, label_column: str, answer_column: str, input_columns: Sequence[str] = ()
) -> Run:
    """Return the rows of `table` that have a label as a run, with its baseline.

    `input_columns` are only displayed. The default is every other column before the answers.
    """
    label_index, answer_index = map(table.find_column, (label_column, answer_column))
    if label_index == answer_index:
        raise TappError(f"The column {label_column!r} cannot be both label and answer.")
    confidence_index = _find_confidence_column(table, answer_index)
    columns = {table.columns[index]: index for index in range(answer_index) if index != label_index}
    columns = select_input_columns(table, input_columns) if input_columns else columns
    labelled_rows, answers, unlabelled_count = [], [], 0
    for row in read_inputs(table, columns):
        location = f"Row {row.number} of {table.name}"
        if row.error:
            raise TappError(f"{location} cannot be read. {row.error}")
        if not format_cell(label := row.cells[label_index]).strip():
            unlabelled_count += 1
            continue
        labelled_rows.append(TableRow([row.text or "(blank)", label]))
        answer = EvalSample(condition=RUN, task="", id=f"row-{row.number}")
        answer.prediction = _read_answer(row.cells[answer_index], location)
        if confidence_index is not None:
            answer.confidence = _read_confidence(row.cells[confidence_index], location)
        answers.append(answer)
    if not answers:
        raise TappError(f"{table.name} has no row with a label in {label_column!r}.")
    labels = Table(table.name, ["input", _LABEL_COLUMN], lambda: iter(labelled_rows))
    blank_count = sum(not answer.prediction for answer in answers)
    warnings = [
        f"{description}: {format_count(count, 'row')}."
        for count, description in (
            (unlabelled_count, f"Not scored, as {label_column!r} is blank"),
            (blank_count, f"Scored as wrong, as {answer_column!r} is blank"),
        )
        if count
    ]
    if confidence_index is None and table.find_columns("confidence"):
        name = f"{answer_column}_confidence"
        warnings.append(f"To use the column 'confidence' for these answers, rename it to {name!r}.")
    return replace(_build_run(labels, answers), warnings=warnings)


def _build_run(labels: Table, answers: Sequence[EvalSample]) -> Run:
    task = read_labelled_task(labels, LabelledTableSpec("", "input", _LABEL_COLUMN))
    # Only choices have a confidence, so the task is classification however many labels it has.
    if choices := [answer.prediction or "" for answer in answers if answer.confidence is not None]:
        choices += (label for instance in task.instances for label in instance.references)
        spellings = {normalize_label(label): label for label in reversed(choices) if label}
        spec = LabelledTableSpec("", "input", _LABEL_COLUMN, sorted(spellings.values()))
        task = read_labelled_task(labels, spec)
    task = mark_numeric_task(task)
    pairs = zip(task.instances, answers, strict=True)
    task = replace(task, instances=tuple(replace(item, id=answer.id) for item, answer in pairs))
    baseline = select_baseline([task])
    rows = [answer.model_copy(update={"task": task.name}) for answer in answers]
    for instance, text in zip(task.instances, predict_baseline(baseline, task, 1), strict=True):
        rows.append(EvalSample(condition=baseline, task=task.name, id=instance.id, prediction=text))
    conditions = {RUN: Condition(), baseline: BUILT_IN_CONDITIONS[baseline]}
    settings = EvalSpec(
        model=None,
        protocol="default",
        max_tokens=None,
        conditions=conditions,
        seeds=(1,),
        data="",
        prompts="",
    )
    log = EvalLog(
        title=labels.name,
        settings=settings,
        planned=len(rows),
        left_out={},
        demos=(),
        shots=(),
        tasks=(task,),
    )
    return Run(log, rows, source_file=labels.name)


def _find_confidence_column(table: Table, answer_index: int) -> int | None:
    """A column `confidence` before the answers belongs to the input, and not to the run."""
    answer = table.columns[answer_index]
    indices = table.find_columns(f"{answer}_confidence")
    if not indices and normalize_name(answer) == ANSWER_FIELD:
        indices = [index for index in table.find_columns("confidence") if index > answer_index]
    return indices[0] if indices else None


def _read_answer(cell: Any, location: str) -> str:
    text = format_cell(cell).strip()
    if isinstance(cell, list | tuple | dict) or text.startswith(('["', '{"')):
        raise TappError(f"{location} has a list or a record as its answer, which cannot be scored.")
    return unicodedata.normalize("NFC", text)


def _read_confidence(cell: Any, location: str) -> float | None:
    if not (text := format_cell(cell).strip()):
        return None
    with suppress(ValueError):
        # A spreadsheet may have saved a decimal comma. A number up to 1 has no grouping.
        if 0 <= (confidence := float(text.replace(",", "."))) <= 1:
            return confidence
    raise TappError(f"{location} has the confidence {text!r}, which is not a number from 0 to 1.")
