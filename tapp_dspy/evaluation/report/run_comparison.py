"""Paired differences between runs, such as those of a tuned model and its base model."""

from collections.abc import Iterator, Mapping

from tapp_dspy.evaluation.conditions import BASE
from tapp_dspy.evaluation.summary import EvalResults
from tapp_dspy.reporting.elements import (
    Cell,
    ReportTable,
    Section,
    format_difference,
    format_number,
    group_by_sign,
)
from tapp_dspy.utils.formatting import join_names
from tapp_dspy.utils.statistics import Interval, compute_paired_differences, compute_score_interval

_SETTINGS_TO_MATCH = ("protocol", "max_tokens")


class RunComparison:
    """Pairs each later run in `runs` with the first, on the instances that both have."""

    def __init__(self, runs: Mapping[str, EvalResults]) -> None:
        (self._first_name, self._first), *others = runs.items()
        self._others = dict(others)
        # By (run, condition): the gains over the first run's `base` and its same condition.
        self._gains = {
            (name, condition): gains
            for name, run in others
            for condition in run.model_conditions
            if any(gains := [self._compute_gain(run, condition, key) for key in (BASE, condition)])
        }

    def format_verdict(self) -> str:
        signs = {
            f"{name} ({condition})": gain.sign
            for (name, condition), (_, gain) in self._gains.items()
            if gain
        }
        return " ".join(
            f"{claim} {self._first_name}: {names}." for claim, names in group_by_sign(signs)
        )

    def list_warnings(self) -> Iterator[str]:
        paired_names, first = {name for name, _ in self._gains}, self._first_name
        for name, results in self._others.items():
            actual, expected = (dict(run.run.record.settings) for run in (results, self._first))
            if name not in paired_names:
                yield f"{name} has no instance and condition to pair with those of {first}."
            elif changed := [key for key in _SETTINGS_TO_MATCH if actual[key] != expected[key]]:
                yield f"{name} also differs from {first} in {join_names(changed)}."

    def build_section(self) -> Section | None:
        rows = [
            [
                Cell(name, condition),
                format_number(self._others[name].summary.conditions[condition].score),
                format_number(max(gain.n for gain in gains if gain), ","),
                *map(format_difference, gains),
            ]
            for (name, condition), gains in self._gains.items()
        ]
        against = (f"Against {self._first_name}: {name}" for name in (BASE, "the same condition"))
        table = ReportTable(["Run", "Score", "Pairs", *against], rows).drop_empty_columns()
        note = "A score covers the whole run, and a difference the instances that both runs have."
        return Section("runs", "Against the first run", note, [table]) if rows else None

    def _compute_gain(self, results: EvalResults, condition: str, against: str) -> Interval | None:
        shared = results.run.instances.items() & self._first.run.instances.items()
        shared_keys, scores = {key for key, _ in shared}, results.instance_scores[condition]
        scores = {key: score for key, score in scores.items() if key in shared_keys}
        by_task = compute_paired_differences(scores, self._first.instance_scores.get(against, {}))
        return compute_score_interval([*by_task.values()]) if by_task else None
