"""The configuration of an experiment: its conditions, tasks and protocol."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from tapp_dspy.backends.load import get_default_model, resolve_model
from tapp_dspy.data.superni import TEST_CATEGORIES
from tapp_dspy.data.task import Task
from tapp_dspy.errors import TappError
from tapp_dspy.evaluation.conditions import (
    BASE,
    BUILT_IN_CONDITIONS,
    MAJORITY,
    METHOD,
    NO_MODEL,
    Condition,
)
from tapp_dspy.utils.formatting import suggest_name
from tapp_dspy.utils.statistics import group_by
from tapp_dspy.utils.validation import read_toml, validate_model

ProtocolName = Literal["default", "paper"]
Name = Annotated[str, Field(pattern=r"^\w[\w.+-]{0,59}$")]

MIN_INSTANCES = 30


class Experiment(BaseModel):
    """The keys of an experiment file.

    Attributes:
        conditions: Names, built in or from `define`. `no-model` is added unless `majority` is.
        tasks: Patterns such as "task0*" for a task's name or category. Empty means all tasks.
        one_per_category: Keep the task with the shortest inputs in each category.
        instances: The number of instances to score, from the start of each task.
        mode: The mode of an in-process model whose configuration sets none.
        judge: The model that rates the answers to generation tasks.
        attention: Measure the ratio of the attention on the instruction to that on the input.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    title: str = ""
    conditions: tuple[Name, ...] = Field(default=(BASE, METHOD), min_length=1)
    define: dict[Name, Condition] = {}
    tasks: tuple[str, ...] = ()
    one_per_category: bool = False
    instances: int | None = Field(default=None, ge=1)
    seeds: tuple[int, ...] = Field(default=(1,), min_length=1, max_length=100)
    protocol: ProtocolName = "default"
    max_tokens: int | None = Field(default=None, ge=1)
    mode: Literal["completion", "chat"] | None = None
    judge: str | None = None
    attention: bool = False

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the experiment file at `path`. A condition's `file` is relative to it."""
        if not (settings := read_toml(path)):
            raise TappError(f"{path} has no settings.")
        experiment = validate_model(cls, settings, str(path))
        resolved_files = {
            name: condition.model_copy(update={"file": str(path.parent / condition.file)})
            for name, condition in experiment.define.items()
            if condition.file
        }
        return experiment.model_copy(update={"define": experiment.define | resolved_files})

    def with_overrides(self, **changes: Any) -> Self:
        """Return a validated copy with the `changes` that are not None."""
        overrides = {name: value for name, value in changes.items() if value is not None}
        return validate_model(type(self), dict(self) | overrides, "The command")

    def with_prefix(self, file: str) -> Self:
        """Return a copy that uses the prefix in `file` in place of each rule-sampled prefix."""
        if file.lower() == "none":
            raise TappError("To evaluate with no prefix, use --conditions base.")
        define, conditions = dict(self.define), self.resolve_conditions()
        if all(condition.source != "rules" for condition in conditions.values()):
            raise TappError(f"No condition would use {file}: add {METHOD} to --conditions.")
        for name, condition in conditions.items():
            if condition.source == "rules":
                if condition.k != Condition().k or condition.classification is not None:
                    raise TappError(f"{name} samples its own prefix, so it cannot use {file}.")
                define[name] = condition.model_copy(update={"source": "file", "file": file})
        return self.with_overrides(define=define)

    def resolve_conditions(self) -> dict[str, Condition]:
        known = BUILT_IN_CONDITIONS | self.define
        if reserved := sorted(self.define.keys() & {BASE, NO_MODEL, MAJORITY}):
            raise TappError(f"The condition {reserved[0]!r} is built in, and cannot be redefined.")
        for name in self.conditions:
            if name not in known:
                hint = suggest_name(name, known) or f" The conditions are {', '.join(known)}."
                raise TappError(f"There is no condition {name!r}.{hint}")
        baseline = MAJORITY if MAJORITY in self.conditions else NO_MODEL
        return {name: known[name] for name in (*self.conditions, baseline)}

    def get_model_settings(self, model: str | None) -> dict[str, Any]:
        """Return the `load_lm` settings with which this experiment loads `model`."""
        settings: dict[str, Any] = {"fallbacks": []}  # their answers would be credited to `model`
        # The paper's prompt is plain text, and attention is measured on that text.
        mode = self.mode or ("completion" if self.protocol == "paper" or self.attention else None)
        if mode:
            _, deployments = resolve_model(model or get_default_model(), **settings)[0]
            if all(deployment.is_local and not deployment.mode for deployment in deployments):
                settings["mode"] = mode
        return settings

    def filter_task_names(self, names: Sequence[str]) -> list[str]:
        """Return the `names` whose files must be read: all, unless `tasks` selects by name only."""
        sources = {condition.source for condition in self.resolve_conditions().values()}
        if "category" in sources or any(_matches_any(self.tasks, name) for name in TEST_CATEGORIES):
            return list(names)
        return [name for name in names if _matches_any(self.tasks or ["*"], name)]

    def select_tasks(self, tasks: Sequence[Task]) -> list[Task]:
        """Return the `tasks` to evaluate. Instances past the limit become few-shot examples."""
        for pattern in self.tasks:
            if not any(_matches_any([pattern], task.name, task.category) for task in tasks):
                raise TappError(f"No task's name or category matches {pattern!r}.")
        tasks = [
            task for task in tasks if _matches_any(self.tasks or ["*"], task.name, task.category)
        ]
        if self.one_per_category:
            tasks = _select_one_per_category(tasks)
        return [_limit_instances(task, self.instances or len(task.instances)) for task in tasks]


QUICK_EXPERIMENT = Experiment(
    title="The built-in prefix against none, with the same decoding",
    conditions=("default", "base-read"),
    one_per_category=True,
    instances=MIN_INSTANCES,
)


def _matches_any(patterns: Sequence[str], name: str, category: str = "") -> bool:
    """A pattern may be a task's number: "task020" matches task020_mctaco_span_based_question."""
    keys = (name, name.partition("_")[0], category)
    return any(fnmatchcase(key.lower(), pattern.lower()) for key in keys for pattern in patterns)


def _select_one_per_category(tasks: Sequence[Task]) -> list[Task]:
    def compute_cost(task: Task) -> tuple[bool, float]:
        lengths = [len(instance.input) for instance in task.instances]
        return len(lengths) < MIN_INSTANCES, fmean(lengths)

    by_category = group_by(tasks, lambda task: task.category)
    return [min(candidates, key=compute_cost) for candidates in by_category.values()]


def _limit_instances(task: Task, count: int) -> Task:
    held_out = task.instances[count:]
    return replace(task, instances=task.instances[:count], examples=task.examples + held_out)
