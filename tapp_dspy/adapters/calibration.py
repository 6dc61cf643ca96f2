"""Content-free calibration (Zhao et al., arXiv:2102.09690).

A model favors some labels whatever the input. Inputs with no content measure that bias, once for
each instruction, and it is divided out. No row's answer depends on another's.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

CONTENT_FREE_INPUTS = ("N/A", "", "[MASK]")
# Just under 1, so that an input with no content gets the model's preferred label, and not a tie.
_STRENGTH = 0.99
_MIN_BIAS = 1e-300  # keeps the logarithm finite


def softmax(scores: Sequence[float]) -> list[float]:
    max_score = max(scores)
    weights = [math.exp(score - max_score) for score in scores]
    total = sum(weights)
    return [weight / total for weight in weights]


def calibrate_scores(
    scores: Sequence[float], content_free_scores: Sequence[Sequence[float]]
) -> list[float]:
    """Return `scores` less each label's mean log-probability under `content_free_scores`."""
    biases = map(fmean, zip(*map(softmax, content_free_scores), strict=True))
    shifts = (_STRENGTH * math.log(max(bias, _MIN_BIAS)) for bias in biases)
    return [score - shift for score, shift in zip(scores, shifts, strict=True)]


def calibrate_with_batch(row: Mapping[str, float], totals: Mapping[str, float]) -> dict[str, float]:
    """Return the probabilities of `row`, divided by their `totals` over a batch.

    This assumes that the labels are about equally frequent, so it is never the default.
    """
    weights = {label: value / max(totals[label], _MIN_BIAS) for label, value in row.items()}
    total = sum(weights.values())
    return {label: weight / total for label, weight in weights.items()}
