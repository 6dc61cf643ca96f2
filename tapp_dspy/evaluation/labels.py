"""Per-label metrics of a classification table."""

from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel
from sklearn.metrics import (
    confusion_matrix,
    precision_recall_curve,
    precision_recall_fscore_support,
)

from tapp_dspy.evaluation.scoring import ScoredSample, get_normalizer

DEFAULT_TARGET_ACCURACY = 90.0
_CONFIDENCE_DIGITS = 3  # as in the confidence column of `tapp run`


class Threshold(BaseModel):
    """The answers with at least `confidence` are `coverage` percent of all, `n` in number."""

    confidence: float
    accuracy: float
    coverage: float
    n: int

    @classmethod
    def find(cls, samples: Sequence[ScoredSample], target_accuracy: float) -> Self | None:
        """Return the lowest threshold at which `samples` reach `target_accuracy`, in percent."""
        scored = [sample for sample in samples if sample.row.confidence is not None]
        correct = [sample.exact_match > 0 for sample in scored]
        if not any(correct):
            return None
        confidences = [round(sample.row.confidence or 0, _CONFIDENCE_DIGITS) for sample in scored]
        accuracies, _, thresholds = precision_recall_curve(correct, confidences)
        for accuracy, threshold in zip(100 * accuracies, thresholds, strict=False):
            if round(accuracy, 9) >= target_accuracy:
                count = sum(confidence >= threshold for confidence in confidences)
                coverage = 100 * count / len(samples)
                return cls(confidence=threshold, accuracy=accuracy, coverage=coverage, n=count)
        return None


class LabelScores(BaseModel):
    """Percentages. `precision` is None if never predicted, and `recall` if `support` is 0."""

    precision: float | None
    recall: float | None
    f1: float
    support: int


class LabelMetrics(BaseModel):
    """Covers the labels that occur as a reference or as a prediction.

    Attributes:
        confusion: A row per true label and a column per predicted one, in the order of `labels`.
            A last column counts the predictions that are no label.
        threshold: None if no confidence threshold reaches `target_accuracy`.
    """

    labels: dict[str, LabelScores]
    macro_f1: float
    confusion: list[list[int]]
    target_accuracy: float
    threshold: Threshold | None

    @classmethod
    def from_samples(cls, samples: Sequence[ScoredSample], target_accuracy: float) -> Self:
        """Summarize `samples`, which are of one task. There must be at least one."""
        task = samples[0].task
        normalize = get_normalizer(task)
        indices = {normalize(label): index for index, label in enumerate(task.labels)}
        other = len(task.labels)
        predicted = [
            indices.get(normalize(sample.row.prediction or ""), other) for sample in samples
        ]
        # Of several correct labels, the predicted one counts as the true one.
        expected = [
            index if sample.exact_match else indices.get(normalize(sample.references[0]), other)
            for sample, index in zip(samples, predicted, strict=True)
        ]
        present = sorted({*expected, *predicted} - {other})
        precision, recall, f1, support = precision_recall_fscore_support(
            expected, predicted, labels=present, average=None, zero_division=0
        )
        labels = {
            task.labels[label]: LabelScores(
                precision=100 * precision[index] if label in predicted else None,
                recall=100 * recall[index] if support[index] else None,
                f1=100 * f1[index],
                support=support[index],
            )
            for index, label in enumerate(present)
        }
        return cls(
            labels=labels,
            macro_f1=100 * f1.mean(),
            confusion=confusion_matrix(expected, predicted, labels=[*present, other])[:-1].tolist(),
            target_accuracy=target_accuracy,
            threshold=Threshold.find(samples, target_accuracy),
        )
