"""Each method's metrics, their ranking and the recommended method."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Literal

from pydantic import BaseModel

from tapp_dspy.comparison.methods import REFERENCE, Method
from tapp_dspy.comparison.problems import Problem
from tapp_dspy.execution.journal import JobResult
from tapp_dspy.utils.statistics import (
    InstanceScores,
    Interval,
    compute_paired_differences,
    compute_score_interval,
    group_by,
)

# A cheaper method wins if it is within this many points of the best, and not significantly worse.
SCORE_TOLERANCE = 2.0


@dataclass(frozen=True)
class Trial:
    """One method on one problem. If `compiled` has an error, there are no `tests`."""

    problem: Problem
    method: Method
    adapter: str | None
    compiled: JobResult
    tests: Sequence[JobResult] = ()
    has_new_instructions: bool = False


class MethodResult(BaseModel):
    """A method that compiled for every problem. Compile costs are means over the problems.

    Attributes:
        unparsed: The percentage of test examples without a parsable completion, which scored 0.
        new_instructions: The number of problems on which a proposed instruction was kept.
        errors: Test examples that failed in the back end or the metric, which `score` excludes.
    """

    score: float
    problems: dict[str, float]
    against_tapp: Interval | None
    labels: int
    compile_calls: float
    compile_tokens: float
    compile_seconds: float
    new_instructions: int
    tokens_a_request: float
    unparsed: float
    errors: int
    adapters: dict[str, str]


class Summary(BaseModel):
    """`floor` is the baseline's score. `failed` holds the error of each unranked method."""

    format: Literal[1] = 1
    model: str
    winner: str | None
    floor: float | None
    methods: dict[str, MethodResult]
    failed: dict[str, str]


class Standings:
    """`ranked` maps the methods to their results, best score first."""

    def __init__(self, problems: Sequence[Problem], trials: Sequence[Trial], model: str) -> None:
        self.problems, self.model = problems, model
        self.trials = group_by(trials, lambda trial: trial.method)
        errors = {method: _find_failure(group) for method, group in self.trials.items()}
        self.failed = {method: error for method, error in errors.items() if error}
        self._scores = {key: _get_scores(self.trials[key]) for key in errors if not errors[key]}
        results = [(method, self._summarize_method(method)) for method in self._scores]
        self.ranked = dict(sorted(results, key=lambda item: (-item[1].score, str(item[0]))))

    def difference(self, method: Method, against: Method) -> Interval | None:
        """Return the paired interval of the score of `method` minus that of `against`."""
        by_task = compute_paired_differences(self._scores[method], self._scores.get(against, {}))
        return (
            compute_score_interval([*by_task.values()]) if by_task and method != against else None
        )

    @cached_property
    def best_stock(self) -> Method | None:
        return next((method for method in self.ranked if method.is_stock), None)

    @cached_property
    def leaders(self) -> list[Method]:
        """For each starting program and number of labels, the method that scored highest."""
        groups = group_by(self.ranked, lambda method: (method.start, method.labels))
        return [methods[0] for methods in groups.values()]

    @cached_property
    def winner(self) -> Method | None:
        """The method with the fewest labels, then tokens, among those that tie with the best."""
        if not self.ranked:
            return None
        best = next(iter(self.ranked))

        def ties_with_best(method: Method) -> bool:
            gain = self.difference(method, best)
            return method == best or bool(gain and gain.mean >= -SCORE_TOLERANCE and gain.sign >= 0)

        def get_cost(method: Method) -> tuple[float, ...]:
            result = self.ranked[method]
            return result.labels, result.compile_tokens, result.tokens_a_request

        return min(filter(ties_with_best, self.ranked), key=get_cost)

    @cached_property
    def summary(self) -> Summary:
        baselines = [problem.baseline for problem in self.problems if problem.baseline is not None]
        sizes = [len(problem.test) for problem in self.problems]
        return Summary(
            model=self.model,
            winner=str(self.winner) if self.winner else None,
            floor=fmean(baselines, sizes) if len(baselines) == len(sizes) else None,
            methods={str(method): result for method, result in self.ranked.items()},
            failed={str(method): error for method, error in self.failed.items()},
        )

    @property
    def baseline_line(self) -> tuple[str, float | None]:
        """The baseline's name and score, for reports."""
        return self.problems[0].baseline_name, self.summary.floor

    def _summarize_method(self, method: Method) -> MethodResult:
        trials = self.trials[method]
        results = [job.result for trial in trials for job in trial.tests if not job.error]

        def average_compile_cost(key: str) -> float:
            return fmean(trial.compiled.result[key] for trial in trials)

        return MethodResult(
            score=fmean(self._scores[method].values()),
            problems={trial.problem.name: fmean(_get_scores([trial]).values()) for trial in trials},
            against_tapp=self.difference(method, Method(REFERENCE)),
            labels=method.labels,
            compile_calls=average_compile_cost("calls"),
            compile_tokens=average_compile_cost("tokens"),
            compile_seconds=average_compile_cost("seconds"),
            new_instructions=sum(trial.has_new_instructions for trial in trials),
            tokens_a_request=fmean(result["tokens"] for result in results),
            unparsed=100 * fmean(result["unparsed"] for result in results),
            errors=sum(len(trial.tests) for trial in trials) - len(results),
            adapters={trial.problem.name: trial.adapter for trial in trials if trial.adapter},
        )


def _get_scores(trials: Sequence[Trial]) -> InstanceScores:
    return {
        (trial.problem.name, str(index)): job.result["score"]
        for trial in trials
        for index, job in enumerate(trial.tests)
        if not job.error
    }


def _find_failure(trials: Sequence[Trial]) -> str | None:
    """One failed problem fails the method, as a mean over fewer problems is not comparable."""
    for trial in trials:
        if all(job.error for job in trial.tests):
            return f"On {trial.problem.name}: {trial.compiled.error or trial.tests[0].error}"
    return None
