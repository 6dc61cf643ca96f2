"""The metrics of a run: the content of `summary.json`, and the source of every table and plot."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from itertools import combinations
from statistics import fmean, geometric_mean, stdev
from typing import Literal

from pydantic import BaseModel

from tapp_dspy.data import labelled
from tapp_dspy.data.task import Task
from tapp_dspy.evaluation.conditions import BASE, MAJORITY, METHOD, NO_MODEL, RUN
from tapp_dspy.evaluation.confidence import Reliability
from tapp_dspy.evaluation.labels import DEFAULT_TARGET_ACCURACY, LabelMetrics
from tapp_dspy.evaluation.record import EvalSample, Run
from tapp_dspy.evaluation.scoring import ScoredSample, get_answer_form, get_task_type, score_run
from tapp_dspy.utils.statistics import (
    InstanceScores,
    Interval,
    compute_clustered_interval,
    compute_paired_differences,
    compute_score_interval,
    group_by,
)


class ConditionMetrics(BaseModel):
    """Means are over the condition's `n` answered rows. None means that there is no data.

    Attributes:
        score: The mean score, with each task scored by its own metric.
        deviation: The sample standard deviation of `score` over the seeds.
        kinds: The score on classification tasks and on generation tasks.
        forms: The score on tasks whose definitions name their choices, and on the others.
        outside_choices: The percentage of answers that are not among their task's named choices.
        labels: The per-label metrics of a table, or of each categorical output of a signature.
        shed: The number of prompts that lost demonstrations to fit the context window.
        calls, input_tokens, output_tokens, cost: The usage of the condition when run alone.
        attention: The geometric mean of the rows' attention ratios.
    """

    score: float | None
    exact_match: float | None
    rouge_l: float | None
    n: int
    errors: int
    left_out: int
    deviation: float | None
    seeds: dict[int, float]
    kinds: dict[str, float]
    forms: dict[str, float]
    categories: dict[str, float]
    tasks: dict[str, float]
    outside_choices: float | None
    reliability: Reliability | None
    labels: dict[str, LabelMetrics]
    truncated: int
    shed: int
    calls: int
    input_tokens: int | None
    output_tokens: int | None
    cost: float | None
    judged: float | None
    attention: float | None
    analysis_errors: int


class Difference(BaseModel):
    """The score of `condition` minus that of `against`, on the instances that both answered."""

    condition: str
    against: str
    overall: Interval
    kinds: dict[str, Interval]
    forms: dict[str, Interval]
    categories: dict[str, Interval]


class Summary(BaseModel):
    """Excludes times and cache hits, so resuming a run does not change its summary."""

    format: Literal[1] = 1
    model: str | None
    answered_by: list[str]
    protocol: str
    tasks: int
    instances: int
    missing: int
    conditions: dict[str, ConditionMetrics]
    differences: list[Difference]


class EvalResults:
    """A scored run. `target_accuracy` is the percentage that a confidence threshold must reach.

    Attributes:
        model_conditions: The names of the conditions that are not baselines.
        subject: The condition that the report is about.
        baseline: The trivial baseline that it must beat.
    """

    def __init__(self, run: Run, target_accuracy: float = DEFAULT_TARGET_ACCURACY) -> None:
        self.run, self.target_accuracy = run, target_accuracy
        self.conditions = run.record.settings.conditions
        self.model_conditions = [name for name, value in self.conditions.items() if not value.floor]
        names = self.model_conditions or self.conditions
        self.subject = min(names, key=lambda name: (name != RUN, name != METHOD, name == BASE))
        self.baseline = MAJORITY if MAJORITY in self.conditions else NO_MODEL
        self.samples = score_run(run)
        self.rows = group_by(run.rows, lambda row: row.condition)
        self.instance_scores = {
            name: _average_by(samples, lambda sample: (sample.row.task, sample.row.id))
            for name, samples in self.samples.items()
        }
        self._forms = {name: get_answer_form(task) for name, task in run.tasks.items()}

    @cached_property
    def summary(self) -> Summary:
        log = self.run.record
        # Baselines come first, so each difference is a gain over the simpler condition.
        names = sorted(
            self.conditions,
            key=lambda name: (name != self.baseline, name in self.model_conditions, name != BASE),
        )
        differences = (self.compute_difference(*pair[::-1]) for pair in combinations(names, 2))
        return Summary(
            model=log.settings.model,
            answered_by=sorted({row.model for row in self.run.rows if row.model}),
            protocol=log.settings.protocol,
            tasks=len(log.tasks),
            instances=len(self.run.instances),
            missing=log.planned - len(self.run.rows),
            conditions={name: self._compute_metrics(name) for name in self.conditions},
            differences=list(filter(None, differences)),
        )

    @property
    def baseline_line(self) -> tuple[str, float | None]:
        """The baseline's name and score, for plots."""
        return self.baseline, self.summary.conditions[self.baseline].score

    def get_calls(self, condition: str) -> list[EvalSample]:
        """Return one row per distinct successful call of `condition`."""
        rows = {row.call: row for row in self.rows[condition] if row.call and row.error is None}
        return [rows[call] for call in sorted(rows)]

    def estimate_seconds(self, condition: str) -> float | None:
        """Return the time of `condition`, with each untimed call at the mean of the others."""
        calls = self.get_calls(condition)
        mean = _average(call.seconds or None for call in calls)
        return mean and mean * len(calls)

    def compute_difference(self, condition: str, against: str) -> Difference | None:
        """Pair `condition` with `against` on each instance's mean over the seeds."""
        if not (by_task := self._pair_scores(condition, against)):
            return None

        def compute_intervals(get_group: Callable[[Task], str]) -> dict[str, Interval]:
            groups = group_by(by_task, lambda name: get_group(self.run.tasks[name]))
            return {
                group: self._compute_interval([by_task[name] for name in names])
                for group, names in sorted(groups.items())
            }

        return Difference(
            condition=condition,
            against=against,
            overall=self._compute_interval(list(by_task.values())),
            kinds=compute_intervals(get_task_type),
            forms=compute_intervals(lambda task: self._forms[task.name]),
            categories=compute_intervals(lambda task: task.category),
        )

    def compute_gain(
        self, condition: str, against: str, task: str | None = None
    ) -> Interval | None:
        """Return the score of `condition` minus that of `against`, on `task` or on all tasks."""
        by_task = self._pair_scores(condition, against)
        selected = [values for name, values in by_task.items() if task in (None, name)]
        return self._compute_interval(selected) if selected else None

    def compute_change(self, name: str, field: Literal["judged", "attention"]) -> Interval | None:
        """Return the change in `field` from `base` to `name`: in points, or percent (attention)."""
        scale = math.log if field == "attention" else lambda judged: 100 * judged

        def compute_means(condition: str) -> InstanceScores:
            rows = [row for row in self.rows[condition] if getattr(row, field) is not None]
            groups = group_by(rows, lambda row: (row.task, row.id))
            return {key: fmean(scale(getattr(row, field)) for row in groups[key]) for key in groups}

        by_task = [*compute_paired_differences(compute_means(name), compute_means(BASE)).values()]
        if name == BASE or not by_task:
            return None
        if field == "judged":
            return compute_score_interval(by_task)
        return compute_clustered_interval(by_task).mapped(lambda log: 100 * math.expm1(log))

    def _pair_scores(self, condition: str, against: str) -> dict[str, list[float]]:
        scores = (self.instance_scores.get(name, {}) for name in (condition, against))
        return compute_paired_differences(*scores) if condition != against else {}

    def _compute_interval(self, by_task: Sequence[Sequence[float]]) -> Interval:
        """A signature's outputs are fixed and share their rows, so the rows are the sample."""
        if any(condition.module for condition in self.conditions.values()):
            by_task = [[*map(fmean, zip(*by_task, strict=False))]]
        return compute_score_interval(by_task)

    def _compute_metrics(self, name: str) -> ConditionMetrics:
        samples, rows, calls = self.samples[name], self.rows[name], self.get_calls(name)
        seeded = [sample for sample in samples if sample.row.seed is not None]
        seed_scores = _average_by(seeded, lambda sample: sample.row.seed or 0)
        ratios = [sample.row.attention for sample in samples if sample.row.attention]
        confidences = [(s.row.confidence, s.exact_match > 0) for s in samples if s.row.confidence]
        by_task = group_by(filter(_has_labels, samples), lambda sample: sample.task.name)
        return ConditionMetrics(
            score=_average(sample.score for sample in samples),
            exact_match=_average(sample.exact_match for sample in samples),
            rouge_l=_average(sample.rouge_l for sample in samples),
            n=len(samples),
            errors=len(rows) - len(samples),
            left_out=self.run.record.left_out.get(name, 0),
            deviation=stdev(seed_scores.values()) if len(seed_scores) > 1 else None,
            seeds=seed_scores,
            kinds=_average_by(samples, lambda sample: get_task_type(sample.task)),
            forms=_average_by(samples, lambda sample: self._forms[sample.task.name]),
            categories=_average_by(samples, lambda sample: sample.task.category),
            tasks=_average_by(samples, lambda sample: sample.task.name),
            outside_choices=_average((sample.is_outside_choices for sample in samples), scale=100),
            reliability=Reliability.from_answers(confidences),
            labels={
                task: LabelMetrics.from_samples(group, self.target_accuracy)
                for task, group in by_task.items()
            },
            truncated=sum(row.truncated for row in rows),
            shed=sum(row.shed > 0 for row in rows),
            calls=len(calls),
            input_tokens=_sum_if_known([row.input_tokens for row in calls]),
            output_tokens=_sum_if_known([row.output_tokens for row in calls]),
            cost=_sum_if_known([row.cost for row in calls]),
            judged=_average((sample.row.judged for sample in samples), scale=100),
            attention=geometric_mean(ratios) if ratios else None,
            analysis_errors=sum(row.analysis_error is not None for row in rows),
        )


def _has_labels(sample: ScoredSample) -> bool:
    return sample.task.category == labelled.CLASSIFICATION and bool(sample.task.labels)


def _average_by[K: Hashable](
    samples: Sequence[ScoredSample], get_key: Callable[[ScoredSample], K]
) -> dict[K, float]:
    groups = group_by(samples, get_key)
    return {key: fmean([sample.score for sample in group]) for key, group in groups.items()}


def _average(values: Iterable[float | None], scale: int = 1) -> float | None:
    known = [scale * value for value in values if value is not None]
    return fmean(known) if known else None


def _sum_if_known[N: (int, float)](values: Sequence[N | None]) -> N | None:
    known = [value for value in values if value is not None]
    return sum(known) if len(known) == len(values) else None
