"""Paired differences and their intervals."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from scipy.special import stdtrit

# Fewer observations than this are all equal by chance more than one time in 20.
_MIN_COUNT_WITHOUT_VARIANCE = 6

InstanceScores = dict[tuple[str, str], float]  # by task and instance


@dataclass(frozen=True)
class Interval:
    """A mean with its 95% interval, unless there are too few observations for one."""

    mean: float
    low: float | None
    high: float | None
    n: int
    tasks: int

    @property
    def sign(self) -> int:
        """1 or -1 if the whole interval lies on that side of zero, else 0."""
        if self.low is None or self.high is None:
            return 0
        return (self.low > 0) - (self.high < 0)

    def mapped(self, increasing: Callable[[float], float]) -> Interval:
        low, high = (None if end is None else increasing(end) for end in (self.low, self.high))
        return replace(self, mean=increasing(self.mean), low=low, high=high)


def compute_paired_differences(
    ours: InstanceScores, theirs: InstanceScores
) -> dict[str, list[float]]:
    """Return, for each task, `ours` less `theirs` on the instances that both have."""
    differences = defaultdict(list)
    for key, score in ours.items():
        if key in theirs:
            differences[key[0]].append(score - theirs[key])
    return differences


def compute_score_interval(tasks: Sequence[Sequence[float]]) -> Interval:
    """Return the interval of score differences by task, clipped to -100 to 100."""
    return compute_clustered_interval(tasks).mapped(lambda end: min(max(end, -100.0), 100.0))


def compute_clustered_interval(tasks: Sequence[Sequence[float]]) -> Interval:
    """Return the mean over all instances of `tasks`, with a cluster-robust (CR1) t interval.

    Instances of a task are correlated, so tasks are the independent units. With one task its
    instances are, and the interval holds for that task alone.
    """
    values = [value for task in tasks for value in task]
    clusters = tasks if len(tasks) > 1 else [[value] for value in values]
    mean, count = fmean(values), len(clusters)
    spread = math.fsum((math.fsum(cluster) - mean * len(cluster)) ** 2 for cluster in clusters)
    if count < 2 or (
        count < _MIN_COUNT_WITHOUT_VARIANCE and math.isclose(spread, 0, abs_tol=1e-12)
    ):
        return Interval(mean, None, None, len(values), len(tasks))
    error = math.sqrt(spread * count / (count - 1)) / len(values)
    margin = float(stdtrit(count - 1, 0.975)) * error
    return Interval(mean, mean - margin, mean + margin, len(values), len(tasks))


def group_by[T, K: Hashable](items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
