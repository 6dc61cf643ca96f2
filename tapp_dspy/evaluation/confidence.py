"""Calibration and selective accuracy of categorical answers."""

from collections.abc import Sequence
from statistics import fmean
from typing import Self

import numpy as np
from pydantic import BaseModel

COVERAGE_PERCENTAGES = range(100, 0, -10)
_NUM_BINS = 10


class Reliability(BaseModel):
    """Percentages over the `n` answers that were selected by scoring the choices.

    Attributes:
        error: The expected calibration error, over ten equal-width confidence bins.
        accuracy: By coverage, the percentage of answers that is kept, most confident first.
        threshold: By coverage, the lowest confidence that is kept.
    """

    n: int
    error: float
    accuracy: dict[int, float]
    threshold: dict[int, float]

    @classmethod
    def from_answers(cls, answers: Sequence[tuple[float, bool]]) -> Self | None:
        """Summarize `answers`, which are (confidence, is_correct) pairs. None if it is empty."""
        if not answers:
            return None
        confidence, correct = np.array(sorted(answers, key=lambda answer: -answer[0])).T
        bin_errors, _ = np.histogram(confidence, _NUM_BINS, (0, 1), weights=confidence - correct)
        counts = {coverage: -(-coverage * len(answers) // 100) for coverage in COVERAGE_PERCENTAGES}
        return cls(
            n=len(answers),
            error=100 * np.abs(bin_errors).sum() / len(answers),
            accuracy={coverage: 100 * fmean(correct[:count]) for coverage, count in counts.items()},
            threshold={coverage: 100 * confidence[count - 1] for coverage, count in counts.items()},
        )
