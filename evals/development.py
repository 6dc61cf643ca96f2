"""Writes the development set, on which defaults are selected, from SuperNI's train tasks.

python -m evals.development SUPERNI_DIRECTORY OUTPUT_DIRECTORY
"""

import json
import sys
from collections import Counter
from pathlib import Path
from random import Random
from statistics import fmean

from tapp_dspy.data import superni
from tapp_dspy.data.labelled import CLASSIFICATION, GENERATION
from tapp_dspy.data.task import Task
from tapp_dspy.evaluation.baselines import get_named_choices
from tapp_dspy.prefix.pools import load_pool
from tapp_dspy.prefix.selection import SelectionConfig, get_allowed_tasks

TASKS_PER_TYPE = 40
_MAX_TASKS_PER_CATEGORY = 3
# Length limits in characters, which keep a run to minutes.
_MAX_DEFINITION, _MAX_MEAN_INPUT, _MAX_MEAN_OUTPUT = 600, 400, 160


def classify_task(task: Task) -> str | None:
    """Return the type of `task`, or None if it is long, not English, or has unnamed labels."""
    inputs = [instance.input for instance in task.instances]
    outputs = [instance.references[0] for instance in task.instances]
    if (
        len(task.definition) > _MAX_DEFINITION
        or fmean(map(len, inputs)) > _MAX_MEAN_INPUT
        or fmean(map(len, outputs)) > _MAX_MEAN_OUTPUT
        or task.category == "Translation"
    ):
        return None
    if get_named_choices(task):
        return CLASSIFICATION
    return None if task.labels else GENERATION


def select_tasks(directory: Path) -> dict[str, list[Task]]:
    config = SelectionConfig(hold_out_categories=superni.TEST_CATEGORIES)
    tasks = get_allowed_tasks(load_pool(directory), config)
    Random(1).shuffle(tasks)
    selected: dict[str, list[Task]] = {CLASSIFICATION: [], GENERATION: []}
    counts: Counter[tuple[str, str]] = Counter()
    for task in tasks:
        task_type = classify_task(task)
        if (
            task_type
            and len(selected[task_type]) < TASKS_PER_TYPE
            and counts[task_type, task.category] < _MAX_TASKS_PER_CATEGORY
        ):
            counts[task_type, task.category] += 1
            selected[task_type].append(task)
    return selected


def main(source: Path, target: Path) -> None:
    """Copy the selected tasks to `target`, each with its type as category to set its metric."""
    (target / "tasks").mkdir(parents=True)
    names = []
    for task_type, tasks in select_tasks(source).items():
        for task in tasks:
            content = json.loads(superni.get_task_path(source, task.name).read_bytes())
            superni.get_task_path(target, task.name).write_text(
                json.dumps(content | {"Categories": [task_type]})
            )
            names.append(task.name)
    split = superni.get_split_path(target, "test")
    split.parent.mkdir(parents=True)
    split.write_text("\n".join(names))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
