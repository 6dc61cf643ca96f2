"""Short instances of SuperNI's train tasks, for the back end measurements."""

import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from tapp_dspy import Prefix
from tapp_dspy.data.superni import get_task_path, list_task_names, read_task
from tapp_dspy.data.task import Task

MAX_CHARACTERS = 400
# The paper's method: the same eight demonstrations before every task, of any type.
PREFIX = Prefix(demos=Prefix.default().demos)


def select_short_tasks(directory: Path, tasks: int, instances: int) -> list[Task]:
    names = sorted(set(list_task_names(directory, "train")) - {d.task for d in PREFIX.demos})
    random.Random(0).shuffle(names)

    def iter_tasks() -> Iterator[Task]:
        for task in (read_task(get_task_path(directory, name)) for name in names):
            max_length = MAX_CHARACTERS - len(task.definition)
            short = [
                i for i in task.instances if len(i.input) < max_length and len(i.references[0]) < 60
            ]
            if len(short) >= instances:
                yield replace(task, instances=tuple(short[:instances]))

    return list(islice(iter_tasks(), tasks))
