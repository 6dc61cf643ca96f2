"""Builds the report of a comparison."""

from collections.abc import Iterator
from functools import partial

from tapp_dspy.comparison.examples import build_example_section
from tapp_dspy.comparison.methods import REFERENCE, STARTS, Method
from tapp_dspy.comparison.results import SCORE_TOLERANCE, Standings
from tapp_dspy.evaluation.conditions import BUILT_IN_CONDITIONS
from tapp_dspy.evaluation.descriptions import describe_condition
from tapp_dspy.reporting import plots
from tapp_dspy.reporting.elements import (
    Cell,
    ReportTable,
    RunReport,
    Section,
    format_difference,
    format_duration,
    format_number,
)
from tapp_dspy.utils.formatting import format_count
from tapp_dspy.utils.statistics import group_by

_OPTIMIZER_DESCRIPTIONS = {
    "labeled": "LabeledFewShot: puts all N labelled examples in the prompt.",
    "bootstrap": "BootstrapFewShot: prefers the examples that the program answers correctly.",
    "random-search": "BootstrapFewShotWithRandomSearch: tries several sets of examples.",
    "reanchor": "ReAnchor: fits a weight per choice, and leaves the prompt unchanged.",
    "copro": "COPRO: tries instructions that the proposer writes.",
    "mipro": "MIPROv2: searches over proposed instructions and sets of examples.",
    "gepa": "GEPA: has the proposer revise the instruction after mistakes.",
    "simba": "SIMBA: adds examples and proposed rules, step by step.",
}


def build_report(standings: Standings) -> RunReport:
    test_count = sum(len(problem.test) for problem in standings.problems)
    sizes = format_count(len(standings.problems), "task"), format_count(test_count, "test example")
    warnings = [f"{method} has no score. {cause}" for method, cause in standings.failed.items()]
    warnings += (
        f"{method}: the score excludes {format_count(result.errors, 'failed example')}."
        for method, result in standings.ranked.items()
        if result.errors
    )
    builders = (
        _build_label_section,
        _build_score_section,
        build_example_section,
        _build_cost_section,
    )
    winner = standings.winner
    return RunReport(
        "comparison",
        "TAPP and DSPy's optimizers",
        " · ".join([standings.model, *sizes]),
        _format_verdict(standings),
        " ".join(_explain_winner(standings, winner)) if winner else "",
        warnings,
        list(filter(None, (build_section(standings) for build_section in builders if winner))),
        _build_glossary(standings),
    )


def _build_glossary(standings: Standings) -> dict[str, str]:
    glossary = {method.start: STARTS[method.start] for method in standings.trials}
    for optimizer in filter(None, (method.optimizer for method in standings.trials)):
        glossary[f"+{optimizer}@N"] = f"With N labels, {_OPTIMIZER_DESCRIPTIONS[optimizer]}"
    name, score = standings.baseline_line
    if score is not None:
        glossary[name] = describe_condition(BUILT_IN_CONDITIONS[name])
    return glossary


def _format_verdict(standings: Standings) -> str:
    winner, baseline = standings.winner, standings.summary.floor
    if winner is None:
        return "No method could be scored."
    if baseline is not None and standings.ranked[winner].score <= baseline:
        return f"{winner} wins, but does not beat the trivial baseline."
    return f"Use {winner}."


def _explain_winner(standings: Standings, winner: Method) -> Iterator[str]:
    best, result = next(iter(standings.ranked)), standings.ranked[winner]
    yield f"It scores {result.score:.1f} with {format_count(result.labels, 'label')}."
    if gain := result.against_tapp:
        caveat = "" if gain.sign else ", which is not significant"
        yield f"Against {REFERENCE} with no labels that is {format_difference(gain)}{caveat}."
    if (stock := standings.best_stock) and (gain := standings.difference(winner, stock)):
        yield f"Against the best stock method, {stock}, it is {format_difference(gain)}."
    if best != winner:
        score = standings.ranked[best].score
        yield f"{best} scores {score:.1f}, within {SCORE_TOLERANCE:.0f} points, and costs more."
    if (baseline := standings.summary.floor) is not None:
        yield f"The trivial baseline scores {baseline:.1f}."
    if winner.uses_chat_model:
        yield "Run it on the chat model."


def _build_label_section(standings: Standings) -> Section:
    stock = standings.best_stock
    rows = [
        [
            Cell(str(method)),
            format_number(standings.ranked[method].score),
            format_difference(standings.difference(method, stock) if stock else None),
            format_number(standings.ranked[method].compile_calls, ",.0f"),
        ]
        for method in standings.leaders
    ]
    table = ReportTable(["Method", "Score", f"Against {stock}", "Calls to compile"], rows)
    note = (
        "The best optimizer for each starting program and number of labels. Like the winner, it is "
        "selected on these test scores, so its score is slightly optimistic."
    )
    lines = {
        start: {method.labels: standings.ranked[method].score for method in methods}
        for start, methods in group_by(standings.leaders, lambda method: method.start).items()
    }
    baseline = standings.baseline_line
    plot = partial(plots.plot_sweep, lines, "Labelled examples", baseline, evenly_spaced=True)
    return Section("labels", "Score by number of labels", note, [table.drop_empty_columns()], plot)


def _build_score_section(standings: Standings) -> Section:
    rows = [
        [
            Cell(str(method)),
            format_number(result.score),
            format_difference(result.against_tapp),
            format_number(result.labels, ","),
            format_number(result.unparsed),
        ]
        for method, result in standings.ranked.items()
    ]
    problems = standings.problems
    task_rows = [
        [Cell(str(method)), *(format_number(result.problems[problem.name]) for problem in problems)]
        for method, result in standings.ranked.items()
    ]
    baseline_name, baseline = standings.baseline_line
    if baseline is not None:
        rows.append([Cell(baseline_name), format_number(baseline), *[format_number(None)] * 3])
        task_rows.append(
            [Cell(baseline_name), *(format_number(item.baseline) for item in problems)]
        )
    tables = [
        ReportTable(["Method", "Score", f"Against {REFERENCE}", "Labels", "Unparsed, %"], rows)
    ]
    if len(problems) > 1:
        header = ["Method", *(problem.name for problem in problems)]
        tables.append(ReportTable(header, task_rows, "All tasks"))
    note = "Brackets hold paired 95% intervals. A completion that cannot be parsed scores 0."
    return Section("methods", "All methods", note, tables)


def _build_cost_section(standings: Standings) -> Section:
    rows = [
        [
            Cell(str(method)),
            format_number(result.compile_calls, ",.0f"),
            format_number(result.compile_tokens, ",.0f"),
            Cell(format_duration(result.compile_seconds)),
            format_number(result.new_instructions if method.uses_proposer else None, "d"),
            format_number(result.tokens_a_request, ",.0f"),
        ]
        for method, result in standings.ranked.items()
    ]
    costs = {"Tokens to compile": "compile_tokens", "Tokens per request": "tokens_a_request"}
    header = ["Method", "Calls to compile", "Tokens to compile", "Time", "Reworded"]
    table = ReportTable([*header, "Tokens per request"], rows).drop_empty_columns()
    note = "Means over the tasks. Tokens per request include cached prompt tokens."
    if "Reworded" in table.header:
        note += (
            " Compiling includes the proposer. Reworded counts the tasks that kept its instruction."
        )
    by_start = group_by(standings.ranked.items(), lambda item: item[0].start)
    panels = {
        label: {
            start: [(getattr(result, field), result.score) for _, result in items]
            for start, items in by_start.items()
        }
        for label, field in costs.items()
    }
    plot = partial(plots.plot_scatter, panels, standings.baseline_line)
    return Section("cost", "Cost", note, [table], plot)
