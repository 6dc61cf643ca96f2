"""Prints report tables. This module loads the library, so commands import it lazily."""

import sys

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tapp_dspy.backends.load import get_first_deployment
from tapp_dspy.cli.common.console import escape_control_characters, print_stderr, print_stdout
from tapp_dspy.evaluation.estimate import Estimate, estimate_plan
from tapp_dspy.evaluation.plan import Plan
from tapp_dspy.reporting.elements import (
    NO_DATA,
    Cell,
    ReportTable,
    RunReport,
    format_dollars,
    format_number,
)

_PRINTED_SECTIONS = {
    *("models", "runs", "scores", "methods", "confidence", "analyses", "cost"),
    *("outputs", "label-metrics", "confusion", "mistakes"),
}
_STYLES = {1: "bold blue", -1: "bold red", 0: ""}


def print_report(report: RunReport) -> None:
    print_stdout(report.scope)
    for name, description in report.glossary.items():
        print_stdout(f"  {name}: {description}")
    for section in report.sections:
        if section.name.partition(".")[0] in _PRINTED_SECTIONS:
            tables = [table for table in section.tables if not table.collapsed_title]
            # A table with labels has no use for ROUGE-L.
            if section.name == "scores" and "Macro-F1" not in tables[0].header:
                tables = list(section.tables)
            for table in tables:
                print_table(table, section.title if table is tables[0] else "")
    print_stdout(f"\n{report.verdict}\n{report.context}".rstrip())
    for warning in report.warnings:
        print_stderr(warning)


def print_estimate(plan: Plan, model: str | None) -> None:
    deployment = get_first_deployment(model)

    def build_row(name: str, estimate: Estimate) -> list[Cell]:
        counts = (estimate.calls, estimate.input_tokens, estimate.max_output_tokens)
        cost = estimate.compute_cost_range(deployment)
        dollars = " to ".join(dict.fromkeys(map(format_dollars, cost))) if cost else NO_DATA
        return [Cell(name), *(format_number(count, ",") for count in counts), Cell(dollars)]

    by_condition, total = estimate_plan(plan)
    rows = [build_row(*item) for item in (*by_condition.items(), ("whole run", total))]
    print_stdout(f"{deployment.model} · {len(plan.rows):,} rows, including the baselines")
    header = ["Condition", "Calls", "Input tokens", "Max output tokens", "Cost"]
    print_table(ReportTable(header, rows))
    print_stderr("\nCounts use GPT-2's tokenizer, and include answers that are already stored.")
    if total.compute_cost_range(deployment) is None:
        print_stderr(f"LiteLLM has no price for {deployment.model}.")
    if plan.experiment.judge:
        print_stderr("The judge's calls depend on the answers, and are not counted.")


def print_table(table: ReportTable, title: str = "") -> None:
    output = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(table.header):
        heading, is_text = Text(escape_control_characters(name)), index < table.text_columns
        output.add_column(heading, justify="left" if is_text else "right", overflow="fold")
    for row in table.rows:
        output.add_row(*map(_format_cell, row))
    # In a file or a pipe, a row stays on one line.
    console = Console(width=None if sys.stdout.isatty() else 400)
    console.print(Text(f"\n{title}".rstrip(), "bold"))
    console.print(output)


def _format_cell(cell: Cell) -> Text:
    detail = (f" {escape_control_characters(cell.detail)}".rstrip(), "dim")
    return Text.assemble((escape_control_characters(cell.text), _STYLES[cell.sign]), detail)
