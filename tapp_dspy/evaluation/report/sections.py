"""The sections of one run's report."""

from functools import partial

from tapp_dspy.evaluation.conditions import BASE, METHOD, RUN
from tapp_dspy.evaluation.report.labels import build_label_sections
from tapp_dspy.evaluation.report.paper import find_paper_scores
from tapp_dspy.evaluation.report.sweeps import build_sweep_sections
from tapp_dspy.evaluation.report.verdict import find_main_difference
from tapp_dspy.evaluation.scoring import GENERATION, get_task_type
from tapp_dspy.evaluation.summary import Difference, EvalResults
from tapp_dspy.reporting import plots
from tapp_dspy.reporting.elements import (
    NO_DATA,
    Cell,
    ReportTable,
    Section,
    format_difference,
    format_dollars,
    format_duration,
    format_model_name,
    format_number,
)
from tapp_dspy.utils.statistics import Interval

_COVERAGES = (100, 80, 50, 20)


def build_sections(results: EvalResults) -> list[Section]:
    """Return the sections that apply to `results`, in display order."""
    sections = [
        build_score_section(results),
        build_output_section(results),
        *build_label_sections(results),
        *build_sweep_sections(results),
        build_category_section(results),
        build_confidence_section(results),
        build_analysis_section(results),
        build_cost_section(results),
    ]
    return list(filter(None, sections))


def build_score_section(results: EvalResults) -> Section:
    conditions = results.summary.conditions
    paper_setting, paper_scores = find_paper_scores(results)
    references = [BASE, METHOD] if len(results.model_conditions) > 2 else [BASE]
    references += [results.baseline] if results.subject == RUN else []
    kinds = {kind for metrics in conditions.values() for kind in metrics.kinds}
    kinds = kinds if len(kinds) > 1 else set()  # a single type would repeat the score
    rows = [
        [
            Cell(name),
            format_number(metrics.score, deviation=metrics.deviation),
            *(format_difference(results.compute_gain(name, other)) for other in references),
            format_number(_get_macro_f1(results, name)),
            *(format_number(metrics.kinds.get(kind)) for kind in sorted(kinds)),
            format_number(metrics.errors or None, ","),
            format_number(paper_scores.get(name), ".2f"),
        ]
        for name, metrics in conditions.items()
    ]
    header = ["Condition", "Score", *(f"Against {name}" for name in references)]
    header += ["Macro-F1", *map(str.capitalize, sorted(kinds)), "Errors", "Paper, 175B"]
    note = (
        "Classification tasks are scored by exact match and generation tasks by ROUGE-L, out of "
        "100. ± is the standard deviation over seeds, and brackets hold paired 95% intervals."
    )
    scores = {name: value.score for name, value in conditions.items() if value.score is not None}
    scores.pop(results.baseline, None)
    panels = {
        f"This run: {results.run.source_file or format_model_name(results.summary.model)}": scores
    }
    if paper_scores:
        note += f" The paper's scores are for {paper_setting}."
        shared = {name: paper_scores[name] for name in scores if name in paper_scores}
        panels[f"Paper: {paper_setting}"] = shared
    colours = {BASE: plots.GREY, results.subject: plots.BLUE}
    plot = partial(plots.plot_bars, panels, results.baseline_line, colours) if scores else None
    tables = [ReportTable(header, rows).drop_empty_columns(), _build_metric_table(results)]
    return Section("scores", "Scores", note, tables, plot)


def _get_macro_f1(results: EvalResults, condition: str) -> float | None:
    labels = results.summary.conditions[condition].labels
    return (
        next(iter(labels.values())).macro_f1 if len(labels) == results.summary.tasks == 1 else None
    )


def build_output_section(results: EvalResults) -> Section | None:
    """Score each output of a signature that has several."""
    if results.subject != RUN or results.summary.tasks == 1:
        return None
    conditions = results.summary.conditions
    rows = [
        [
            Cell(task.name),
            Cell("ROUGE-L" if get_task_type(task) == GENERATION else "Accuracy, %"),
            *(format_number(metrics.tasks.get(task.name)) for metrics in conditions.values()),
            format_difference(results.compute_gain(RUN, results.baseline, task.name)),
        ]
        for task in results.run.record.tasks
    ]
    table = ReportTable(["Output", "Metric", *conditions, "Difference"], rows, text_columns=2)
    note = "A list or a record is correct only if all of it is. Brackets hold paired 95% intervals."
    return Section("outputs", "Outputs", note, [table])


def _build_metric_table(results: EvalResults) -> ReportTable:
    rows = [
        [
            Cell(name),
            format_number(metrics.exact_match, ".4f"),
            format_number(metrics.rouge_l, ".4f"),
            format_number(metrics.outside_choices),
            format_number(metrics.n, ","),
        ]
        for name, metrics in results.summary.conditions.items()
    ]
    header = ["Condition", "Exact match", "ROUGE-L", "Outside the choices, %", "Answers"]
    return ReportTable(header, rows, "Both metrics over all instances").drop_empty_columns()


def build_category_section(results: EvalResults) -> Section | None:
    main = find_main_difference(results)
    if main is None or results.summary.tasks == 1 or results.subject == RUN:
        return None
    note = (
        f"{main.condition} minus {main.against}, on the same instances. Intervals are clustered by "
        "task, so a category with few tasks has a wide one. With one task, the interval is over "
        "its instances, and applies only to that task."
    )
    tables = [_build_category_table(results, main)]
    for name in results.model_conditions:
        if name != main.condition and (other := results.compute_difference(name, main.against)):
            tables.append(_build_category_table(results, other, f"{name} against {main.against}"))
    tables.append(_build_task_table(results))
    label = f"{main.condition} minus {main.against}, with its 95% interval"
    plot = partial(plots.plot_intervals, _get_group_intervals(main), label)
    return Section("categories", "Difference by category", note, tables, plot)


def _get_group_intervals(difference: Difference) -> dict[str, Interval]:
    splits = (split for split in (difference.kinds, difference.forms) if len(split) > 1)
    groups = {f"All {name}": interval for split in splits for name, interval in split.items()}
    by_gain = sorted(difference.categories.items(), key=lambda item: -item[1].mean)
    return {"All tasks": difference.overall, **groups, **dict(by_gain)}


def _build_category_table(
    results: EvalResults, difference: Difference, collapsed_title: str = ""
) -> ReportTable:
    def format_score(condition: str, group: str) -> Cell:
        metrics = results.summary.conditions[condition]
        groups = {f"All {name}": score for name, score in (metrics.kinds | metrics.forms).items()}
        scores = {"All tasks": metrics.score, **groups, **metrics.categories}
        return format_number(scores.get(group))

    names = [*dict.fromkeys([difference.against, difference.condition, results.baseline])]
    rows = [
        [
            Cell(group),
            format_number(interval.tasks, ","),
            *(format_score(name, group) for name in names),
            format_difference(interval),
        ]
        for group, interval in _get_group_intervals(difference).items()
    ]
    return ReportTable(["Category", "Tasks", *names, "Difference"], rows, collapsed_title)


def _build_task_table(results: EvalResults) -> ReportTable:
    conditions = results.summary.conditions
    rows = [
        [
            Cell(task.name, task.category),
            *(format_number(metrics.tasks.get(task.name)) for metrics in conditions.values()),
        ]
        for task in sorted(results.run.record.tasks, key=lambda task: (task.category, task.name))
    ]
    return ReportTable(["Task", *conditions], rows, "All tasks")


def build_confidence_section(results: EvalResults) -> Section | None:
    rows, lines = [], {}
    for name, metrics in results.summary.conditions.items():
        if reliability := metrics.reliability:
            accuracy, threshold = reliability.accuracy, reliability.threshold
            cells = (Cell(f"{accuracy[n]:.1f}", f"≥ {threshold[n] / 100:.2f}") for n in _COVERAGES)
            rows.append([Cell(name), format_number(reliability.error), *cells])
            lines[name] = [*accuracy.items()]
    header = ["Condition", "Calibration error", *(f"Accuracy, {n}% kept" for n in _COVERAGES)]
    note = (
        "For answers whose choices were scored: the accuracy of the most confident ones, with the "
        "confidence threshold that keeps that percentage. The calibration error is the mean "
        "difference between confidence and accuracy, in points."
    )
    plot = partial(plots.plot_lines, lines, "Answers kept, %", "Accuracy, %")
    table = ReportTable(header, rows)
    return Section("confidence", "Confidence", note, [table], plot) if rows else None


def build_analysis_section(results: EvalResults) -> Section | None:
    settings = results.run.record.settings
    header, notes = ["Condition"], []
    rows = {name: [Cell(name)] for name in results.conditions}
    if settings.judge:
        header += ["ROUGE-L", "Judged", f"Judged, against {BASE}"]
        notes.append(
            f"{format_model_name(settings.judge)} rated each answer to a generation task from 1 "
            "to 5, shown here from 0 to 100."
        )
        for name, metrics in results.summary.conditions.items():
            rows[name] += map(format_number, (metrics.kinds.get(GENERATION), metrics.judged))
            rows[name].append(format_difference(results.compute_change(name, "judged")))
    if settings.attention:
        header += ["Attention ratio", f"Change from {BASE}, %"]
        notes.append(
            "The ratio is the first output token's mean attention per token of the target's "
            "instruction, divided by that per input token. The paper finds it higher with TAPP."
        )
        for name, metrics in results.summary.conditions.items():
            rows[name].append(format_number(metrics.attention, ".2f"))
            rows[name].append(format_difference(results.compute_change(name, "attention")))
    nonempty = [row for row in rows.values() if any(cell.text != NO_DATA for cell in row[1:])]
    table = ReportTable(header, nonempty)
    return Section("analyses", "Other analyses", " ".join(notes), [table]) if notes else None


def build_cost_section(results: EvalResults) -> Section | None:
    rows = [
        [
            Cell(name),
            format_number(metrics.calls, ","),
            format_number(metrics.input_tokens, ","),
            format_number(sum(call.cached_tokens or 0 for call in calls) or None, ","),
            format_number(metrics.output_tokens, ","),
            format_number(metrics.truncated, ","),
            Cell(format_duration(results.estimate_seconds(name))),
            Cell(format_dollars(metrics.cost)),
        ]
        for name, metrics in results.summary.conditions.items()
        if (calls := results.get_calls(name))
    ]
    token_columns = ["Input tokens", "Cached", "Output tokens", "Truncated"]
    note = (
        "Totals over all seeds. Input tokens count the prefix each time, even when it is cached. "
        "Truncated counts the answers that reached the token limit. Time excludes start-up. Calls "
        "overlap, so a short run's time per condition is approximate."
    )
    table = ReportTable(["Condition", "Calls", *token_columns, "Time", "Cost"], rows)
    return Section("cost", "Cost", note, [table.drop_empty_columns()]) if rows else None
