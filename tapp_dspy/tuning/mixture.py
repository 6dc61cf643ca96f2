"""FLAN's mixture: clustered data sets, sampled by size, with a random template per example."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random

from datasets import Dataset, interleave_datasets

from tapp_dspy.adapters.prompt import Prompt
from tapp_dspy.data import superni
from tapp_dspy.data.labelled import LabelledTableSpec
from tapp_dspy.data.tables.readers import open_table
from tapp_dspy.data.tables.table import ReadOptions
from tapp_dspy.data.task import Task
from tapp_dspy.errors import TappError
from tapp_dspy.evaluation.baselines import get_named_choices
from tapp_dspy.evaluation.dataset import load_table_dataset
from tapp_dspy.prefix.pools import normalize_name
from tapp_dspy.prefix.selection import validate_hold_outs
from tapp_dspy.templates import load_templates
from tapp_dspy.tuning.config import MixtureConfig, TableSource

MIN_FORMATTED_EXAMPLES, MAX_EPOCHS = 10_000, 20


class Mixture:
    """Yields `prompt`, `completion`, `task` and `cluster` until every data set is exhausted."""

    def __init__(self, config: MixtureConfig) -> None:
        self._config = config
        self._templates = load_templates(config.templates)
        self.tasks = _filter_clusters([*map(self._subsample_task, _read_tasks(config))], config)
        self.clusters = sorted({task.category for task in self.tasks})
        self._choices = [*map(get_named_choices, self.tasks)]

    def __iter__(self) -> Iterator[dict[str, str]]:
        return self._iter_epochs(1)

    def iter_training_examples(self) -> Iterator[dict[str, str]]:
        """Repeat a small mixture with new templates, so that each row appears in several."""
        row_count = sum(len(task.instances) for task in self.tasks)
        return self._iter_epochs(min(math.ceil(MIN_FORMATTED_EXAMPLES / row_count), MAX_EPOCHS))

    def _iter_epochs(self, count: int) -> Iterator[dict[str, str]]:
        sizes = [len(task.instances) for task in self.tasks]
        weights = [min(size, self._config.mixing_cap) for size in sizes]
        datasets = [
            Dataset.from_dict({"task": [index] * size, "instance": range(size)})
            for index, size in enumerate(sizes)
        ]
        shares, seed = [weight / sum(weights) for weight in weights], self._config.seed
        rows = interleave_datasets(datasets, shares, seed, stopping_strategy="all_exhausted")
        rng = Random(f"{seed}/wording")
        for _ in range(count):
            yield from (self._format_example(row["task"], row["instance"], rng) for row in rows)

    def _subsample_task(self, task: Task) -> Task:
        labelled = [instance for instance in task.instances if instance.references]
        count = min(len(labelled), self._config.most_examples)
        sample = Random(f"{self._config.seed}/{task.name}").sample(labelled, count)
        return replace(task, instances=tuple(sample), examples=())

    def _format_example(self, task_index: int, instance_index: int, rng: Random) -> dict[str, str]:
        task, choices = self.tasks[task_index], self._choices[task_index]
        target, template = task.instances[instance_index], rng.choice(self._templates)
        shots = []
        if rng.random() < self._config.few_shot_share:
            sample = rng.sample(task.instances, min(self._config.shots + 1, len(task.instances)))
            shots = [shot for shot in sample if shot.input != target.input][: self._config.shots]
        pairs = [(instance.input, rng.choice(instance.references)) for instance in (*shots, target)]
        *demos, (text, answer) = [(b, a) if template.is_inverted else (a, b) for a, b in pairs]
        template = template.partial(task=task.name)
        return {
            "prompt": Prompt((), task.definition, tuple(demos), text, "", template, choices).text,
            "completion": f" {answer.strip()}",
            "task": task.name,
            "cluster": task.category,
        }


def _read_tasks(config: MixtureConfig) -> Iterator[Task]:
    if not (config.data or config.tables):
        raise TappError("No training data: pass a SuperNI directory as --data, or list [[tables]].")
    yield from map(_read_table, config.tables)
    if config.data:
        directory = Path(config.data).expanduser()
        if directory.is_file():
            raise TappError(f"{directory} is not a SuperNI directory: list it under [[tables]].")
        for name in superni.list_task_names(directory, "train"):
            task = superni.read_task(superni.get_task_path(directory, name))
            if task.category not in superni.TEST_CATEGORIES:
                yield task


def _read_table(source: TableSource) -> Task:
    columns = (source.column, source.label_column)
    options = ReadOptions(columns, encoding=source.encoding, sheet=source.sheet, split=source.split)
    spec = LabelledTableSpec(source.instruction, *columns, source.choices)
    (task,) = load_table_dataset(open_table(source.data, options), spec).tasks
    return replace(task, category=source.cluster)


def _filter_clusters(tasks: Sequence[Task], config: MixtureConfig) -> list[Task]:
    """Drop the held-out clusters, then keep the `config.clusters` that have the most data sets."""
    known_clusters = [*superni.TEST_CATEGORIES, *(task.category for task in tasks)]
    held_out = validate_hold_outs("cluster", config.hold_out, known_clusters)
    tasks = [t for t in tasks if t.instances and normalize_name(t.category) not in held_out]
    if not tasks:
        raise TappError("Every data set is empty, or in a held-out cluster.")
    largest = dict(Counter(normalize_name(t.category) for t in tasks).most_common(config.clusters))
    return [task for task in tasks if normalize_name(task.category) in largest]
