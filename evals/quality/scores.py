"""Each suite's figures, with 95% intervals. A reply that could not be parsed is wrong."""

from collections.abc import Callable, Iterator, Mapping
from statistics import fmean
from typing import Any

import dspy
import numpy as np
from scipy.stats import bootstrap

from evals.quality.harness import Result
from tapp_dspy.evaluation.metrics import exact_match, normalize, rouge_l
from tapp_dspy.utils.statistics import compute_clustered_interval, group_by

type Results = Mapping[str, list[Result]]  # by model and method


def summarize_tasks(results: Results) -> Iterator[str]:
    """Exact match on classification and ROUGE-L on generation, and the gain of `tapp`."""
    for name, rows in results.items():
        failure_count = sum("value" not in row.prediction for row in rows)
        line = f"{name:34} {_format_mean(rows, _score_task)}  {failure_count} blank or unparsed"
        ours = results.get(f"{name.rpartition('.')[0]}.tapp", rows)
        if ours is not rows:
            gains = {
                id(a): _score_task(b) - _score_task(a) for a, b in zip(rows, ours, strict=True)
            }
            line += f"; tapp gains {_format_mean(rows, lambda row, by_id=gains: by_id[id(row)])}"  # type: ignore[misc]
        yield line


def summarize_fields(results: Results) -> Iterator[str]:
    """Half of the rows have the field, so the mean counts present and absent ones equally."""
    for name, rows in results.items():
        absent, present = ([x for x in rows if (x.expected is None) == flag] for flag in (1, 0))
        parts = f"present {fmean(map(_score_field, present)):.1f}"
        parts += f", absent {fmean(map(_score_field, absent)):.1f}"
        error_count = sum(not _score_field(row) for row in rows)
        yield f"{name:34} {_format_mean(rows, _score_field)}  {parts}; {error_count} errors"


def summarize_labels(results: Results) -> Iterator[str]:
    """Micro-F1 with default settings, and at the threshold that is best on these very rows."""
    for name, rows in results.items():
        counts = np.array([_count_labels(row, row.prediction.get("value", ())) for row in rows])
        interval = bootstrap(counts.T, _compute_f1, paired=True, rng=0).confidence_interval
        line = f"{name:34} {_compute_f1(*counts.T):.1f} [{interval.low:.1f}, {interval.high:.1f}]"
        for problem, own in group_by(rows, lambda row: row.problem.name).items():
            line += f"  {problem} {_score_labels(own, None):.1f}"
        best = max((_score_labels(rows, step / 100), step / 100) for step in range(1, 100))
        yield line + (f"; {best[0]:.1f} at the threshold {best[1]}" if best[0] else "")


def _score_task(row: Result) -> float:
    is_generation = row.problem.signature.output_fields["answer"].annotation is str
    prediction = dspy.Prediction(answer=row.prediction.get("value", ""))
    metric = rouge_l if is_generation else exact_match
    return 100 * metric(dspy.Example(references=row.expected), prediction)


def _score_field(row: Result) -> float:
    value = row.prediction.get("value", ...)
    if isinstance(value, str) and isinstance(row.expected, str):
        return 100.0 * (normalize(value) == normalize(row.expected))
    return 100.0 * bool(value == row.expected)


def _score_labels(rows: list[Result], threshold: float | None) -> float:
    def select_labels(prediction: Mapping[str, Any]) -> Any:
        if threshold is None:
            return prediction.get("value", ())
        return [label for label, p in prediction.get("probabilities", {}).items() if p >= threshold]

    return _compute_f1(*np.array([_count_labels(x, select_labels(x.prediction)) for x in rows]).T)


def _count_labels(row: Result, labels: Any) -> tuple[int, int]:
    """Return the number of right labels, and of predicted and expected ones together."""
    return len(set(labels) & set(row.expected)), len(set(labels)) + len(row.expected)


def _compute_f1(right_counts: Any, total_counts: Any) -> float:
    return float(200 * right_counts.sum() / total_counts.sum())


def _format_mean(rows: list[Result], score: Callable[[Result], float]) -> str:
    groups = group_by(rows, lambda row: row.problem.name).values()
    interval = compute_clustered_interval([[*map(score, group)] for group in groups])
    bounds = "" if interval.low is None else f" [{interval.low:.1f}, {interval.high:.1f}]"
    return f"{interval.mean:.1f}{bounds}"
