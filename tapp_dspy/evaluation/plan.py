"""Expands an experiment and its dataset into the rows and prompts of a run, without a model."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import PureWindowsPath

from tapp_dspy.data.task import Task
from tapp_dspy.errors import TappError
from tapp_dspy.evaluation.baselines import predict_baseline
from tapp_dspy.evaluation.conditions import Condition
from tapp_dspy.evaluation.dataset import Dataset
from tapp_dspy.evaluation.experiment import Experiment
from tapp_dspy.evaluation.module_query import build_query
from tapp_dspy.evaluation.protocols import PROTOCOLS, Query, Shot
from tapp_dspy.evaluation.record import EvalLog, EvalSample, EvalSpec
from tapp_dspy.evaluation.sources import PrefixBuilder, sample_shots
from tapp_dspy.prefix.demo import Demo
from tapp_dspy.utils.text import hash_text


class Plan:
    """`rows` lack only the model's answers. `queries` holds each distinct prompt by its digest.

    Both are ordered by condition, seed and task, so prompts that share a prefix are adjacent.
    `model` is the model's name, as the built-in prefix excludes some models.
    """

    def __init__(self, experiment: Experiment, dataset: Dataset, model: str = "") -> None:
        self.experiment = experiment
        self.conditions = experiment.resolve_conditions()
        self.seeds = tuple(dict.fromkeys(experiment.seeds))
        self.tasks = experiment.select_tasks(dataset.tasks)
        self.protocol = PROTOCOLS[experiment.protocol]
        self.rows: list[EvalSample] = []
        self.queries: dict[str, Query] = {}
        self._prefix_builder = PrefixBuilder(dataset, model)
        self._skipped_counts: Counter[str] = Counter()
        self._demo_indices: dict[Demo, int] = {}
        self._shot_indices: dict[Shot, int] = {}
        for name, condition in self.conditions.items():
            for seed in self.seeds if condition.is_seeded else [None]:
                for task in self.tasks:
                    self._add_rows(name, seed, task)

    def build_log(self, model: str | None, judge: str | None) -> EvalLog:
        """Return the content of `run.json` for the models with identities `model` and `judge`."""
        tasks = tuple(replace(task, examples=()) for task in self.tasks)
        settings = EvalSpec(
            model=model,
            protocol=self.experiment.protocol,
            max_tokens=self.experiment.max_tokens,
            conditions={name: _strip_directory(value) for name, value in self.conditions.items()},
            seeds=self.seeds,
            data=hash_text(json.dumps([asdict(task) for task in tasks])),
            prompts=hash_text(" ".join(self.queries)),
            judge=judge,
            attention=self.experiment.attention,
        )
        return EvalLog(
            title=self.experiment.title,
            settings=settings,
            pool=self._prefix_builder.pool_name,
            planned=len(self.rows),
            left_out=self._skipped_counts,
            demos=tuple(self._demo_indices),
            shots=tuple(self._shot_indices),
            tasks=tasks,
        )

    def _add_rows(self, name: str, seed: int | None, task: Task) -> None:
        condition = self.conditions[name]
        rows = [
            EvalSample(condition=name, seed=seed, task=task.name, id=instance.id)
            for instance in task.instances
        ]
        if condition.floor:
            for row, text in zip(rows, predict_baseline(condition.floor, task, seed), strict=True):
                row.prediction = text
            self.rows += rows
            return
        shots = sample_shots(task, condition.shots, seed)
        prefixes = self._prefix_builder.build_prefixes(condition, task, seed or 0)
        for row, instance, demos in zip(rows, task.instances, prefixes, strict=True):
            query = build_query(condition, task, instance.input, demos, shots)
            _check_no_leak(row, query)
            if fitted := self.protocol.fit_query(self.protocol.format_query(query, condition)):
                self._add_call(row, fitted)
            else:
                self._skipped_counts[name] += 1

    def _add_call(self, row: EvalSample, query: Query) -> None:
        row.call = query.compute_digest()
        row.demos = _assign_indices(self._demo_indices, query.demos)
        row.shots = _assign_indices(self._shot_indices, query.shots)
        self.queries.setdefault(row.call, query)
        self.rows.append(row)


def _check_no_leak(row: EvalSample, query: Query) -> None:
    target = query.definition.strip(), query.input.strip()
    if any((demo.instruction, demo.input) == target for demo in query.demos):
        raise TappError(
            f"The prefix of {row.condition} contains the answer to the scored instance {row.id}: "
            "remove that demonstration from the prefix or the pool."
        )
    if any(text == query.input for text, _ in query.shots):
        raise TappError(f"--examples contains the input of {row.id}, so it cannot be scored.")


def _assign_indices[T](indices: dict[T, int], items: Iterable[T]) -> tuple[int, ...]:
    return tuple(indices.setdefault(item, len(indices)) for item in items)


def _strip_directory(condition: Condition) -> Condition:
    """The prompt digest covers a prefix file's content, so a run resumes from any directory."""
    filename = condition.file and PureWindowsPath(condition.file).name  # splits on / and \
    return condition.model_copy(update={"file": filename})
