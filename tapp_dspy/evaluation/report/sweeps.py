"""The paper's Figure 5, built from the conditions of a run that differ in one setting."""

from collections.abc import Mapping
from functools import partial
from statistics import fmean, stdev

from tapp_dspy.evaluation.conditions import BASE, BUILT_IN_CONDITIONS, METHOD
from tapp_dspy.evaluation.scoring import CLASSIFICATION, GENERATION
from tapp_dspy.evaluation.summary import EvalResults
from tapp_dspy.reporting import plots
from tapp_dspy.reporting.elements import (
    Cell,
    ReportTable,
    Section,
    format_difference,
    format_number,
)

_TAPP, _SHUFFLED = BUILT_IN_CONDITIONS[METHOD], BUILT_IN_CONDITIONS["shuffled"]


def build_sweep_sections(results: EvalResults) -> list[Section | None]:
    """Return the K, classification and order sections, or None where `results` lacks the data."""
    k_section = _build_sweep_section(
        results,
        _find_variants(results, "k") | ({0: BASE} if BASE in results.conditions else {}),
        name="k",
        title="The number of demonstrations",
        x_label="K",
        note="In the paper the score rises with K, from 29.7 with none to 44.2 with eight, and two "
        "demonstrations give most of the gain.",
    )
    share_section = _build_sweep_section(
        results,
        _find_variants(results, "classification"),
        name="classification-share",
        title="The share of classification demonstrations",
        x_label=f"Classification demonstrations of {_TAPP.k}",
        note="In the paper the score rises with this share, also on generation tasks.",
    )
    return [k_section, share_section, _build_order_section(results)]


def _find_variants(results: EvalResults, field: str) -> dict[int, str]:
    """Return the names of the conditions that equal `tapp` except in `field`, by its value."""
    return {
        _TAPP.k if getattr(condition, field) is None else getattr(condition, field): name
        for name, condition in results.conditions.items()
        if condition.model_copy(update={field: getattr(_TAPP, field)}) == _TAPP
    }


def _build_sweep_section(
    results: EvalResults, steps: Mapping[int, str], name: str, title: str, x_label: str, note: str
) -> Section | None:
    conditions = results.summary.conditions
    steps = {step: steps[step] for step in sorted(steps) if conditions[steps[step]].n}
    if len(steps) < 3:
        return None
    lines: dict[str, dict[int, float]] = {}
    rows = []
    for step, condition in steps.items():
        metrics = conditions[condition]
        for line, score in [("all tasks", metrics.score or 0.0), *sorted(metrics.kinds.items())]:
            lines.setdefault(line, {})[step] = score
        total = format_number(metrics.score, deviation=metrics.deviation)
        gain = format_difference(results.compute_gain(condition, steps[min(steps)]))
        by_type = (format_number(metrics.kinds.get(kind)) for kind in (CLASSIFICATION, GENERATION))
        rows.append([Cell(str(step)), total, gain, *by_type])
    header = [x_label, "Score", f"Against {min(steps)}", "Classification", "Generation"]
    plot = partial(plots.plot_sweep, lines, x_label, results.baseline_line)
    return Section(name, title, note, [ReportTable(header, rows).drop_empty_columns()], plot)


def _build_order_section(results: EvalResults) -> Section | None:
    seed_scores = {
        order: [*results.summary.conditions[name].seeds.values()]
        for order, expected in (("Rule 4", _TAPP), ("Shuffled", _SHUFFLED))
        for name, condition in results.conditions.items()
        if condition == expected
    }
    if len(seed_scores) < 2 or any(len(scores) < 2 for scores in seed_scores.values()):
        return None
    rows = [
        [Cell(order), *(format_number(statistic(scores)) for statistic in (fmean, stdev, min, max))]
        for order, scores in seed_scores.items()
    ]
    table = ReportTable(["Order", "Mean", "Deviation", "Worst seed", "Best seed"], rows)
    note = (
        "The same demonstrations in two orders. In the paper, rule 4 gives the same mean with "
        "less variance and a better worst case."
    )
    plot = partial(plots.plot_seed_scores, seed_scores)
    return Section("order", "The order of the demonstrations", note, [table], plot)
