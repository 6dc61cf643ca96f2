"""Describes the result of a run in sentences."""

from collections import Counter
from collections.abc import Iterator

from tapp_dspy.evaluation.conditions import BASE, MAJORITY, RUN
from tapp_dspy.evaluation.report.labels import describe_labels
from tapp_dspy.evaluation.summary import Difference, EvalResults
from tapp_dspy.reporting.elements import format_model_name, format_signed, group_by_sign
from tapp_dspy.utils.formatting import format_count, join_names


def find_main_difference(results: EvalResults) -> Difference | None:
    """Return `run` minus the baseline, `tapp` minus `base`, or the closest pair in `results`."""
    names = [] if results.subject == RUN else results.model_conditions
    names = sorted(names, key=lambda name: name != BASE)
    against = next((name for name in names if name != results.subject), results.baseline)
    return results.compute_difference(results.subject, against)


def format_verdict(results: EvalResults) -> str:
    if not (main := find_main_difference(results)):
        return "This run has no two conditions with answers to compare."
    gain, model = main.overall, results.summary.model
    claim = {
        1: f"beats {main.against} by {gain.mean:.1f}",
        -1: f"falls behind {main.against} by {-gain.mean:.1f}",
        0: f"is not clearly different from {main.against}: {format_signed(gain.mean)}",
    }[gain.sign]
    bounds = "too few instances for an interval"
    if gain.low is not None and gain.high is not None:
        bounds = f"95% interval {format_signed(gain.low)} to {format_signed(gain.high)}"
    if main.against == MAJORITY:
        score, majority = (results.summary.conditions[n].score for n in (main.condition, MAJORITY))
        claim = {1: "above", -1: "below", 0: "not clearly different from"}[gain.sign]
        metric, unit = "Accuracy", "%"
        if results.summary.tasks > 1:
            metric, unit = "The mean score", ""
        return (
            f"{metric} is {score:.1f}{unit}, {claim} the majority label's {majority:.1f}{unit} "
            f"({format_signed(gain.mean)} points, {bounds})."
        )
    opening = f"On {format_model_name(model)}," if model else "Here"
    return f"{opening} {main.condition} {claim} points ({bounds})."


def describe_context(results: EvalResults) -> Iterator[str]:
    """Yield the sentences that a reader needs to interpret the verdict on `results`."""
    if not (main := find_main_difference(results)):
        return
    conditions = results.summary.conditions
    yield from describe_labels(results)
    if len(main.kinds) > 1 and results.subject != RUN:
        parts = (f"{format_signed(gain.mean)} on {kind} tasks" for kind, gain in main.kinds.items())
        yield f"That is {' and '.join(parts)}."
    if main.against != results.baseline and (
        gain := results.compute_gain(main.condition, results.baseline)
    ):
        claim = {1: "beats", -1: "is below", 0: "is not clearly different from"}[gain.sign]
        score = conditions[results.baseline].score
        yield f"The trivial baseline scores {score:.1f}, and {main.condition} {claim} it."
    signs = {
        name: gain.sign
        for name in results.model_conditions
        if name != main.against and (gain := results.compute_gain(name, main.condition))
    }
    yield from (f"{claim} {main.condition}: {names}." for claim, names in group_by_sign(signs))
    subject, other = conditions[main.condition], conditions[main.against]
    if subject.input_tokens and other.input_tokens:
        means = subject.input_tokens / subject.calls, other.input_tokens / other.calls
        yield f"A prompt takes {means[0]:,.0f} tokens, against {means[1]:,.0f}."


def list_warnings(results: EvalResults) -> Iterator[str]:
    """Yield a sentence for each way in which the scores in `results` are incomplete or biased."""
    summary, rows, log = results.summary, results.run.rows, results.run.record
    yield from results.run.warnings
    if summary.missing:
        yield f"The run is unfinished: {format_count(summary.missing, 'row')} remaining."
    tuned_on = {name.casefold() for name in log.tuned_on}
    evaluated = {name for task in log.tasks for name in (task.category, task.name)}
    if seen := sorted(name for name in evaluated if name.casefold() in tuned_on):
        yield f"The model was tuned on {join_names(seen)}, so those tasks are not unseen."
    if len(summary.answered_by) > 1:
        yield f"The answers mix several models: {', '.join(summary.answered_by)}."
    for description, errors in (
        ("failed, and are excluded from the scores", [row.error for row in rows]),
        ("could not be analysed", [row.analysis_error for row in rows]),
    ):
        if counts := Counter(filter(None, errors)):
            cause, count = counts.most_common(1)[0]
            yield f"{counts.total():,} of the rows {description}. For {count:,}: {cause}"
    for name, metrics in summary.conditions.items():
        shots, is_category = (
            results.conditions[name].shots,
            results.conditions[name].source == "category",
        )
        no_prefix_count = sum(is_category and not row.demos for row in results.rows[name])
        for count, description in (
            (metrics.left_out, "did not fit the paper's context window, and were skipped"),
            (no_prefix_count, "had no prefix, as no other task is in their category"),
            (metrics.shed, "lost demonstrations to fit the context window"),
            (sum(len(row.shots) < shots for row in results.rows[name]), f"had under {shots} shots"),
        ):
            if count:
                yield f"{name}: {count:,} of the prompts {description}."


def format_scope(results: EvalResults) -> str:
    settings, pool = results.run.record.settings, results.run.record.pool
    if source_file := results.run.source_file:
        return f"{source_file} · {format_count(results.summary.instances, 'labelled row')}"
    if results.model_conditions == [RUN]:
        row_count = len(results.run.record.tasks[0].instances)
        return f"{settings.model} · {format_count(row_count, 'labelled row')}"
    seeds = ", ".join(map(str, settings.seeds))
    parts = [
        settings.model or "no model",
        format_count(results.summary.tasks, "task"),
        format_count(results.summary.instances, "instance"),
        f"seeds {seeds}" if len(settings.seeds) > 1 else f"seed {seeds}",
        f"{settings.protocol} protocol",
        pool and f"pool: {pool}",
    ]
    return " · ".join(filter(None, parts))
