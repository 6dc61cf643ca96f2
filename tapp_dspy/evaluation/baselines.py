"""Trivial baselines: predictions that need no model, and that a useful model must beat."""

from collections import Counter
from collections.abc import Iterable, Sequence
from random import Random

from tapp_dspy.data import labelled
from tapp_dspy.data.task import Task
from tapp_dspy.errors import TappError
from tapp_dspy.evaluation.conditions import MAJORITY, NO_MODEL, Baseline
from tapp_dspy.utils.text import contains_phrase, normalize_label


def get_named_choices(task: Task) -> tuple[str, ...]:
    """Return the labels of `task` if its definition names all of them, and otherwise ()."""
    labels = map(normalize_label, task.labels)
    all_named = all(label and contains_phrase(task.definition, label) for label in labels)
    return task.labels if all_named else ()


def select_baseline(tasks: Iterable[Task]) -> Baseline:
    """Return the baseline for the `tasks` of a user's table: the majority, unless all are text."""

    has_labels = any(task.category == labelled.CLASSIFICATION for task in tasks)
    return MAJORITY if has_labels else NO_MODEL


def find_majority_label(references: Iterable[Sequence[str]]) -> str:
    """Return the label that is correct for the most rows, given each row's `references`."""
    spellings = [{normalize_label(label): label for label in row} for row in references]
    key, _ = Counter(key for row in spellings for key in row).most_common(1)[0]
    return next(row[key] for row in spellings if key in row)


def predict_baseline(baseline: Baseline, task: Task, seed: int | None) -> list[str]:
    """Return the prediction of `baseline` for each instance of `task`."""
    if baseline == "copy-demo":
        if not task.examples:
            raise TappError(f"{task.name} has no example to copy: hold rows out with --instances.")
        return [task.examples[0].references[0]] * len(task.instances)
    if baseline == MAJORITY:
        return [find_majority_label(row.references for row in task.instances)] * len(task.instances)
    if baseline == NO_MODEL and (choices := get_named_choices(task)):
        return [Random(f"{seed}/{instance.id}").choice(choices) for instance in task.instances]
    return [instance.input for instance in task.instances]
