"""The report's sections on a classification table: labels, confusions and mistakes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from heapq import nlargest

from tapp_dspy.evaluation.conditions import RUN
from tapp_dspy.evaluation.labels import LabelMetrics
from tapp_dspy.evaluation.scoring import ScoredSample
from tapp_dspy.evaluation.summary import EvalResults
from tapp_dspy.reporting.elements import Cell, ReportTable, Section, format_excerpt, format_number
from tapp_dspy.utils.formatting import format_count
from tapp_dspy.utils.statistics import group_by

MAX_MISTAKES = 10
_MAX_MATRIX_LABELS = 15  # a larger matrix is too wide to read, and starts collapsed


def build_label_sections(results: EvalResults) -> Iterator[Section]:
    """Yield the sections on each task of `results` that is a table, or an output of a signature."""
    name = results.subject
    labels = results.summary.conditions[name].labels
    if name != RUN and results.summary.tasks > 1:
        return
    for task, samples in group_by(results.samples[name], lambda sample: sample.task.name).items():
        sections = []
        if metrics := labels.get(task):
            sections += [
                _build_label_section(name, metrics),
                _build_confusion_section(name, metrics),
            ]
        mistakes = [sample for sample in samples if sample.score < 100]
        if mistakes and (metrics or name == RUN):
            sections.append(_build_mistake_section(results, mistakes))
        for section in sections:
            renamed = replace(
                section, name=f"{section.name}.{task}", title=f"{section.title}: {task}"
            )
            yield renamed if results.summary.tasks > 1 else section


def describe_labels(results: EvalResults) -> Iterator[str]:
    """Yield sentences on the macro-F1 and the confidence threshold of the subject of `results`."""
    condition, has_one_task = (
        results.summary.conditions[results.subject],
        results.summary.tasks == 1,
    )
    if results.subject != RUN and not has_one_task:
        return
    for task, metrics in condition.labels.items():
        yield f"Macro-F1{'' if has_one_task else f' of {task}'} is {metrics.macro_f1:.1f}."
        target = f"{metrics.target_accuracy:g}% accuracy"
        if threshold := metrics.threshold:
            yield (
                f"For {target}, keep the answers with a confidence of {threshold.confidence:g} or "
                f"more: here {format_count(threshold.n, 'answer')} ({threshold.coverage:.0f}%), "
                f"with an accuracy of {threshold.accuracy:.1f}%."
            )
        elif condition.reliability:
            yield f"No confidence threshold reaches {target}."


def _build_label_section(name: str, metrics: LabelMetrics) -> Section:
    rows = [
        [
            Cell(label),
            *map(format_number, (scores.precision, scores.recall, scores.f1)),
            format_number(scores.support, ","),
        ]
        for label, scores in metrics.labels.items()
    ]
    rows.append([Cell("Macro-F1"), Cell(""), Cell(""), format_number(metrics.macro_f1), Cell("")])
    table = ReportTable(["Label", "Precision, %", "Recall, %", "F1", "Rows"], rows)
    note = (
        f"For the condition {name}. Precision is the share of a label's predictions that are "
        "correct, and recall the share of its rows that were found. Macro-F1 is the mean F1."
    )
    return Section("label-metrics", "Labels", note, [table])


def _build_confusion_section(name: str, metrics: LabelMetrics) -> Section:
    width = len(metrics.labels) + any(counts[-1] for counts in metrics.confusion)
    rows = [
        [
            Cell(label),
            *(
                Cell(f"{count:,}", sign=bool(count) * (1 if column == row else -1))
                for column, count in enumerate(counts[:width])
            ),
        ]
        for row, (label, counts) in enumerate(zip(metrics.labels, metrics.confusion, strict=True))
    ]
    header = ["True \u2193  Predicted \u2192", *[*metrics.labels, "(no label)"][:width]]
    collapsed_title = f"All {len(rows)} labels" if len(rows) > _MAX_MATRIX_LABELS else ""
    note = f"For the condition {name}. A row is a true label, and a column a predicted one."
    return Section(
        "confusion", "Confusion matrix", note, [ReportTable(header, rows, collapsed_title)]
    )


def _build_mistake_section(results: EvalResults, mistakes: Sequence[ScoredSample]) -> Section:
    ranked = nlargest(
        MAX_MISTAKES, mistakes, key=lambda item: (item.row.confidence or 0, -item.score)
    )
    rows = [
        [
            Cell(sample.row.id),
            format_excerpt(results.run.instances[sample.row.task, sample.row.id].input),
            format_excerpt(", ".join(sample.references)),
            format_excerpt(sample.row.prediction or "(blank)"),
            format_number(sample.row.confidence, ".3f"),
        ]
        for sample in ranked
    ]
    header = ["Row", "Input", "True", "Predicted", "Confidence"]
    table = ReportTable(header, rows, text_columns=4).drop_empty_columns()
    title = "Most confident mistakes" if "Confidence" in table.header else "Mistakes"
    note = (
        f"{len(rows)} of the {len(mistakes):,} wrong answers. A confident one "
        "often points to an unclear instruction or a wrong label."
    )
    return Section("mistakes", title, note, [table])
