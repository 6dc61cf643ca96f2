"""The paper's Figure 2, built from runs of several models."""

from collections.abc import Sequence
from functools import partial

from tapp_dspy.evaluation.conditions import BASE, METHOD
from tapp_dspy.evaluation.report import paper
from tapp_dspy.evaluation.scoring import CLASSIFICATION, GENERATION
from tapp_dspy.evaluation.summary import Difference, EvalResults
from tapp_dspy.reporting import plots
from tapp_dspy.reporting.elements import (
    Cell,
    ReportTable,
    Section,
    format_difference,
    format_model_name,
    format_number,
    format_signed,
    group_by_sign,
)


class ModelComparison:
    """Compares the `runs` that have both `base` and `tapp`: per model, those with most tasks."""

    def __init__(self, runs: Sequence[EvalResults]) -> None:
        paired = [(run, gain) for run in runs if (gain := run.compute_difference(METHOD, BASE))]
        self.runs: dict[str, tuple[EvalResults, Difference]] = {}
        for run, gain in paired:
            same_model = (other for other, _ in paired if other.summary.model == run.summary.model)
            if run.summary.tasks == max(other.summary.tasks for other in same_model):
                name = label = format_model_name(run.summary.model)
                suffix = 1
                while label in self.runs:
                    label = f"{name} ({(suffix := suffix + 1)})"
                self.runs[label] = run, gain

    def format_verdict(self) -> str:
        signs = {name: gain.overall.sign for name, (_, gain) in self.runs.items()}
        clauses = group_by_sign(signs, ("helps", "harms", "makes no clear difference to"))
        return f"The prefix {'; it '.join(map(' '.join, clauses))}." if clauses else ""

    def build_section(self) -> Section | None:
        if not self.runs:
            return None
        header = ["Model", "Instances", BASE, METHOD, "Gain", "Classification", "Generation"]
        tables = [ReportTable([*header, "Baseline"], [*map(self._build_row, self.runs)])]
        panels = {"These runs": {name: self._get_scores(name) for name in self.runs}}
        if all(paper.find_paper_scores(run)[0] for run, _ in self.runs.values()):
            panels["Paper, all 119 tasks"] = dict(paper.MODEL_SCORES)
            tables.append(_build_paper_table())
        note = (
            "Each gain is paired within one run. Scores on different instances are not comparable, "
            "so each run has its own trivial baseline."
        )
        plot = partial(plots.plot_gains, panels, (BASE, METHOD, "baseline"))
        return Section("models", "Results by model", note, tables, plot)

    def _get_scores(self, name: str) -> Sequence[float]:
        run, _ = self.runs[name]
        scores = (run.summary.conditions[key].score for key in (BASE, METHOD, run.baseline))
        return [score for score in scores if score is not None]

    def _build_row(self, name: str) -> list[Cell]:
        run, gain = self.runs[name]
        base, method, baseline = (
            run.summary.conditions[key] for key in (BASE, METHOD, run.baseline)
        )
        return [
            Cell(name),
            format_number(gain.overall.n, ","),
            format_number(base.score, deviation=base.deviation),
            format_number(method.score, deviation=method.deviation),
            format_difference(gain.overall),
            *(format_difference(gain.kinds.get(kind)) for kind in (CLASSIFICATION, GENERATION)),
            format_number(baseline.score),
        ]


def _build_paper_table() -> ReportTable:
    rows = [
        [Cell(name), format_number(base), format_number(method), Cell(format_signed(method - base))]
        for name, (base, method) in paper.MODEL_SCORES.items()
    ]
    return ReportTable(["Model", BASE, METHOD, "Gain"], rows, "The paper's models")
