"""Scores the stored predictions of a run with `dspy.Evaluate`, without a model."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched

import dspy

from tapp_dspy.data import labelled
from tapp_dspy.data.task import Task
from tapp_dspy.evaluation.baselines import get_named_choices
from tapp_dspy.evaluation.metrics import Metric, exact_match, label_match, normalize, rouge_l
from tapp_dspy.evaluation.record import EvalSample, Run
from tapp_dspy.utils.statistics import group_by
from tapp_dspy.utils.text import normalize_label, normalize_labels

CLASSIFICATION, GENERATION = "classification", "generation"
EXACT_MATCH_CATEGORIES = {
    "Answerability Classification",
    "Cause Effect Classification",
    "Coreference Resolution",
    "Dialogue Act Recognition",
    "Textual Entailment",
    "Word Analogy",
    labelled.CLASSIFICATION,
}
# dspy.Evaluate sums all results again after each example, which is quadratic in the devset size.
_BATCH_SIZE = 100


@dataclass(frozen=True, slots=True)
class ScoredSample:
    """Scores are from 0 to 100. `is_outside_choices` is None if `task` names no choices."""

    row: EvalSample
    task: Task
    references: tuple[str, ...]
    exact_match: float
    rouge_l: float
    is_outside_choices: bool | None

    @property
    def score(self) -> float:
        return self.exact_match if get_task_type(self.task) == CLASSIFICATION else self.rouge_l


def get_task_type(task: Task) -> str:
    """Return CLASSIFICATION if `task` is scored by exact match, or GENERATION if by ROUGE-L."""
    return CLASSIFICATION if task.category in EXACT_MATCH_CATEGORIES else GENERATION


def get_normalizer(task: Task) -> Callable[[str], str]:
    """Keep punctuation in a table's typed values, and if labels differ only in it, as -1 and 1."""
    if task.category != labelled.CLASSIFICATION:
        return normalize
    labels = normalize_labels(task.labels)
    return (
        normalize if 0 < len(labels) == len({*map(normalize, labels)} - {""}) else normalize_label
    )


def get_match_metric(task: Task) -> Metric:
    return exact_match if get_normalizer(task) is normalize else label_match


def get_task_metric(task: Task) -> Metric:
    return get_match_metric(task) if get_task_type(task) == CLASSIFICATION else rouge_l


def get_answer_form(task: Task) -> str:
    """Return the key of `task` in a summary's `forms`: whether its definition names choices."""
    return "with choices" if get_named_choices(task) else "open"


def score_run(run: Run) -> dict[str, list[ScoredSample]]:
    """Score the answered rows of `run`. Each condition's rows are sorted by seed and instance."""
    answered = (row for row in run.rows if row.prediction is not None)
    by_task = group_by(answered, lambda row: row.task).items()
    samples = [sample for name, rows in by_task for sample in _score_task(run, name, rows)]
    indices = {key: index for index, key in enumerate(run.instances)}
    samples.sort(key=lambda sample: (sample.row.seed or 0, indices[sample.row.task, sample.row.id]))
    by_condition = group_by(samples, lambda sample: sample.row.condition)
    return {name: by_condition[name] for name in run.record.settings.conditions}


def _score_task(run: Run, name: str, rows: Sequence[EvalSample]) -> Iterator[ScoredSample]:
    task = run.tasks[name]
    normalize_text = get_normalizer(task)
    choices = {*map(normalize_text, get_named_choices(task))}
    pairs = [(row.prediction or "", run.instances[name, row.id].references) for row in rows]
    scores = (compute_scores(metric, pairs) for metric in (get_match_metric(task), rouge_l))
    for row, (answer, references), exact, rouge in zip(rows, pairs, *scores, strict=True):
        is_outside = normalize_text(answer) not in choices if choices else None
        yield ScoredSample(row, task, references, exact, rouge, is_outside)


def compute_scores(metric: Metric, pairs: Sequence[tuple[str, tuple[str, ...]]]) -> list[float]:
    """Return 100 times `metric` for each (prediction, references) in `pairs`."""
    scores: dict[tuple[str, tuple[str, ...]], float] = {}
    with _mute_info_logs("dspy.evaluate.evaluate"):
        for batch in batched(dict.fromkeys(pairs), _BATCH_SIZE):
            examples = [
                dspy.Example(stored=prediction, references=references).with_inputs("stored")
                for prediction, references in batch
            ]
            evaluate = dspy.Evaluate(devset=examples, metric=metric, num_threads=1, max_errors=1)
            results = evaluate(lambda stored: dspy.Prediction(answer=stored)).results
            scores |= {pair: 100 * score for pair, (*_, score) in zip(batch, results, strict=True)}
    return [scores[pair] for pair in pairs]


@contextmanager
def _mute_info_logs(logger_name: str) -> Iterator[None]:
    logger = logging.getLogger(logger_name)
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)
