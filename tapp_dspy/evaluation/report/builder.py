"""Assembles the reports of one or more runs."""

from collections.abc import Sequence

from tapp_dspy.evaluation.conditions import RUN
from tapp_dspy.evaluation.descriptions import describe_condition
from tapp_dspy.evaluation.report import verdict
from tapp_dspy.evaluation.report.disagreements import build_browser_data
from tapp_dspy.evaluation.report.model_comparison import ModelComparison
from tapp_dspy.evaluation.report.run_comparison import RunComparison
from tapp_dspy.evaluation.report.sections import build_sections
from tapp_dspy.evaluation.summary import EvalResults
from tapp_dspy.reporting.elements import RunReport
from tapp_dspy.utils.formatting import format_count


def build_run_reports(runs: Sequence[tuple[str, EvalResults]]) -> list[RunReport]:
    """Build a report per (name, results) in `runs`, after an overview if there are several."""
    named_runs: dict[str, EvalResults] = {}
    for name, results in runs:
        name = "".join(char if char.isalnum() or char in ".-" else "_" for char in name)
        while name.casefold() in {"all", *map(str.casefold, named_runs)}:
            name += "_"
        named_runs[name] = results
    reports = [_build_run_report(name, results) for name, results in named_runs.items()]
    if len(reports) == 1:
        return reports
    by_model, by_run = ModelComparison([*named_runs.values()]), RunComparison(named_runs)
    warnings = [f"{report.name}: {warning}" for report in reports for warning in report.warnings]
    warnings += by_run.list_warnings()
    sections = list(filter(None, (by_model.build_section(), by_run.build_section())))
    no_pairs = "No run shares both a condition and an instance with the first."
    headline = by_model.format_verdict() or by_run.format_verdict() or no_pairs
    scope = format_count(len(reports), "run")
    glossary = {
        name: text for report in reversed(reports) for name, text in report.glossary.items()
    }
    overview = RunReport("all", "All runs", scope, headline, "", warnings, sections, glossary)
    return [overview, *reports]


def _build_run_report(name: str, results: EvalResults) -> RunReport:
    glossary = {key: describe_condition(value) for key, value in results.conditions.items()}
    if results.run.source_file:
        glossary[RUN] = f"The answers in {results.run.source_file}."
    return RunReport(
        name,
        results.run.record.title or "Evaluation",
        verdict.format_scope(results),
        verdict.format_verdict(results),
        " ".join(verdict.describe_context(results)),
        list(verdict.list_warnings(results)),
        build_sections(results),
        glossary,
        build_browser_data(results),
    )
