"""Builds the data for the HTML report's instance browser."""

from collections import defaultdict
from random import Random
from typing import Any

from tapp_dspy.evaluation.report.verdict import find_main_difference
from tapp_dspy.evaluation.scoring import ScoredSample
from tapp_dspy.evaluation.summary import EvalResults

MAX_INSTANCES = 300


def build_browser_data(results: EvalResults) -> dict[str, Any] | None:
    """Sample the instances of `results` that conditions score differently, at the first seed."""
    if not (main := find_main_difference(results)):
        return None
    seed = results.run.record.settings.seeds[0]
    by_instance: dict[tuple[str, str], dict[str, ScoredSample]] = defaultdict(dict)
    for name, samples in results.samples.items():
        for sample in samples:
            if sample.row.seed in (None, seed):
                by_instance[sample.row.task, sample.row.id][name] = sample
    compared = {main.condition, main.against, *results.model_conditions}
    disagreements = [
        by_condition
        for by_condition in by_instance.values()
        if len({by_condition[name].score for name in compared & by_condition.keys()}) > 1
    ]
    shown = Random(0).sample(disagreements, min(len(disagreements), MAX_INSTANCES))
    text_indices: dict[str, int] = {}
    return {
        "conditions": list(results.conditions),
        "pair": [main.against, main.condition],
        "seed": seed,
        "total": len(disagreements),
        "instances": [_serialize_instance(results, samples, text_indices) for samples in shown],
        "texts": list(text_indices),
    }


def _serialize_instance(
    results: EvalResults, samples: dict[str, ScoredSample], text_indices: dict[str, int]
) -> dict[str, Any]:
    """Texts such as prefixes repeat, so each is stored once and referenced by its index."""

    def intern_text(text: str) -> int:
        return text_indices.setdefault(text, len(text_indices))

    def serialize_answer(sample: ScoredSample | None) -> dict[str, Any] | None:
        if sample is None:
            return None
        parts = (
            results.run.query(sample.row).build_prompt().render_parts() if sample.row.call else ()
        )
        text = intern_text(sample.row.prediction or "")
        return {"text": text, "score": sample.score, "prompt": [*map(intern_text, parts)]}

    first = next(iter(samples.values()))
    instance = results.run.instances[first.row.task, first.row.id]
    return {
        "task": first.task.name,
        "category": first.task.category,
        "definition": intern_text(first.task.definition),
        "input": intern_text(instance.input),
        "references": instance.references,
        "answers": [serialize_answer(samples.get(name)) for name in results.conditions],
    }
