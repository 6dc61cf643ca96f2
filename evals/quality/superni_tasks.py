"""Short SuperNI train tasks, in a tuning half and a reporting half that share no task."""

from collections import Counter
from pathlib import Path
from random import Random

from evals.development import classify_task, select_tasks
from evals.quality.harness import Problem
from tapp_dspy.adapters.field_specs import build_text_signature
from tapp_dspy.data.superni import TEST_CATEGORIES
from tapp_dspy.data.task import Task
from tapp_dspy.evaluation.baselines import get_named_choices
from tapp_dspy.prefix.pools import load_pool
from tapp_dspy.prefix.selection import SelectionConfig, get_allowed_tasks

TASKS_PER_TYPE, INSTANCES_PER_TASK = 12, 5
MAX_DEFINITION_LENGTH, MAX_INPUT_LENGTH = 400, 250  # in characters
_MAX_TASKS_PER_CATEGORY = 2


def load_problems(directory: Path, half: str) -> list[Problem]:
    """The built-in prefix was chosen on the development tasks, so the reporting half has none."""
    development = {task.name for tasks in select_tasks(directory).values() for task in tasks}
    config = SelectionConfig(hold_out_categories=TEST_CATEGORIES)
    tasks = get_allowed_tasks(load_pool(directory), config)
    Random(2).shuffle(tasks)
    counts: Counter[object] = Counter()
    problems = []
    for task in tasks:
        task_type, examples = classify_task(task), _get_examples(task)
        if (
            task_type
            and (task.name in development) == (half == "tuning")
            and len(task.definition) <= MAX_DEFINITION_LENGTH
            and len(examples) == INSTANCES_PER_TASK
            and counts[task_type] < TASKS_PER_TYPE
            and counts[task_type, task.category] < _MAX_TASKS_PER_CATEGORY
        ):
            counts.update([task_type, (task_type, task.category)])
            signature = build_text_signature(task.definition, get_named_choices(task))
            problems.append(Problem(task.name, signature, examples))
    return problems


def _get_examples(task: Task) -> list[tuple[str, list[str]]]:
    short = [one for one in task.instances if len(one.input) <= MAX_INPUT_LENGTH]
    return [(one.input, [*one.references]) for one in short[:INSTANCES_PER_TASK]]
