"""Shows the predictions of the main methods on some test examples."""

from collections.abc import Mapping
from typing import Any

import dspy

from tapp_dspy.adapters.values import format_as_text
from tapp_dspy.comparison.methods import REFERENCE, Method
from tapp_dspy.comparison.results import Standings
from tapp_dspy.execution.journal import JobResult
from tapp_dspy.reporting.elements import NO_DATA, Cell, ReportTable, Section, format_excerpt

MAX_EXAMPLES = 12


def format_answer(example: dspy.Example, prediction: Any) -> str:
    """Return the fields of `prediction` that `example` has labels for, or else all of them."""
    if not isinstance(prediction, dspy.Example):
        return format_as_text(prediction)
    labelled = {name: prediction[name] for name in example.labels() if name in prediction}
    return _format_fields(labelled or dict(prediction))


def build_example_section(standings: Standings) -> Section | None:
    """Show the winner, `tapp` and the best stock method, first where their scores differ."""
    candidates = dict.fromkeys([standings.winner, Method(REFERENCE), standings.best_stock])
    methods = [method for method in candidates if method and method in standings.ranked]
    entries = []
    for trials in zip(*(standings.trials[method] for method in methods), strict=True):
        tests = zip(trials[0].problem.test, *(trial.tests for trial in trials), strict=True)
        for index, (example, *jobs) in enumerate(tests):
            if any("answer" in job.result for job in jobs):  # older journals hold only scores
                agree = len({job.result.get("score") for job in jobs}) == 1
                entries.append(((agree, index), _build_row(example, jobs)))
    rows = [row for _, row in sorted(entries, key=lambda entry: entry[0])[:MAX_EXAMPLES]]
    header = ["Input", "Expected", *map(str, methods)]
    note = (
        "Test examples, starting with those on which these methods score differently. Blue "
        "answers scored 100, and red ones 0."
    )
    table = ReportTable(header, rows, text_columns=len(header))
    return Section("examples", "Example predictions", note, [table]) if rows else None


def _build_row(example: dspy.Example, jobs: list[JobResult]) -> list[Cell]:
    expected = {name: value for name, value in example.labels().items() if name != "references"}
    texts = (
        _format_fields(dict(example.inputs())),
        _format_fields(expected or dict(example.labels())),
    )
    return [*map(format_excerpt, texts), *map(_format_prediction, jobs)]


def _format_prediction(job: JobResult) -> Cell:
    if "answer" not in job.result:
        return Cell(NO_DATA)
    text = "(unparsed)" if job.result["unparsed"] else job.result["answer"]
    return Cell(format_excerpt(text).text, sign={100: 1, 0: -1}.get(job.result["score"], 0))


def _format_fields(fields: Mapping[str, Any]) -> str:
    if len(fields) == 1:
        return format_as_text(*fields.values())
    return "; ".join(f"{name}: {format_as_text(value)}" for name, value in fields.items())
