"""Pools: the tasks from which a prefix is selected."""

import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from tapp_dspy.data import superni
from tapp_dspy.data.task import Instance, Task
from tapp_dspy.errors import TappError
from tapp_dspy.prefix.rules import find_unnamed_choices
from tapp_dspy.prefix.sensitive import is_sensitive_source, is_sensitive_topic
from tapp_dspy.utils.text import normalize_label, normalize_labels
from tapp_dspy.utils.validation import parse_json, read_text, validate_model

BUILT_IN_POOL_PATH = Path(__file__).with_name("pool.jsonl")
# The official train files hold gigabytes, and a prefix uses one instance per task.
MAX_SUPERNI_INSTANCES = 100


@dataclass(frozen=True)
class Pool:
    """A collection of different tasks, each with labelled instances.

    Attributes:
        sensitive: Names of the tasks that are selected only with `allow_sensitive`.
        absent: Names that the source lists but the pool does not hold, such as test tasks.
    """

    name: str
    tasks: tuple[Task, ...]
    sensitive: frozenset[str] = frozenset()
    absent: frozenset[str] = frozenset()

    def __repr__(self) -> str:
        return f"Pool({self.name!r}, {len(self.tasks)} tasks)"


type PoolSource = Pool | str | Path | Iterable[Any] | None


class PoolExample(BaseModel):
    """One labelled instance. Examples are grouped into tasks by `task`, or else `instruction`."""

    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)

    instruction: str = Field(min_length=1)
    input: str
    output: str = Field(min_length=1)
    task: str | None = None
    category: str | None = None
    choices: tuple[str, ...] | None = None


def load_pool(source: PoolSource = None) -> Pool:
    """Load `source`: a SuperNI directory, a JSONL file, `dspy.Example`s or (None) the built-in one.

    A line or an example has `instruction`, `input` and `output`, and optionally `choices`, `task`
    and `category`. Without `choices`, a task's choices are its distinct outputs.
    """
    if isinstance(source, Pool):
        return source
    if source is None:
        return _build_pool("built-in (model-written)", _read_jsonl(BUILT_IN_POOL_PATH))
    if not isinstance(source, str | Path):
        return _build_pool("examples", _validate_examples(source))
    path = Path(source).expanduser()
    return _load_superni(path) if path.is_dir() else _build_pool(path.name, _read_jsonl(path))


def normalize_name(name: str) -> str:
    """Return the form in which a task's `name`, category or instruction is compared."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).removesuffix(".")


def _load_superni(directory: Path) -> Pool:
    tasks, sensitive = [], set()
    for name in superni.list_task_names(directory, "train"):
        file = superni.TaskFile.read(superni.get_task_path(directory, name))
        tasks.append(file.to_task(name, MAX_SUPERNI_INSTANCES))
        descriptions = (name, *file.categories, *file.definition)
        if is_sensitive_topic(*descriptions) or is_sensitive_source(*file.domains, *file.sources):
            sensitive.add(name)
    listed = set(superni.read_split_names(directory, "train"))
    if superni.get_split_path(directory, "test").is_file():
        listed.update(superni.read_split_names(directory, "test"))
    absent = listed - {task.name for task in tasks}
    return Pool("SuperNI", tuple(tasks), frozenset(sensitive), frozenset(absent))


def _read_jsonl(path: Path) -> Iterator[PoolExample]:
    text = read_text(path)
    if text.lstrip().startswith("["):
        raise TappError(f"{path} is a JSON array, but a pool is JSONL: write one object per line.")
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            location = f"Line {number} of {path}"
            yield validate_model(PoolExample, parse_json(line, location), location)


def _validate_examples(examples: Iterable[Any]) -> Iterator[PoolExample]:
    for number, example in enumerate(examples, 1):
        fields = dict(example.items()) if hasattr(example, "items") else {}
        if "instruction" not in fields:
            raise TappError(
                f"Example {number} has no `instruction`. A pool holds other tasks, each example "
                "with `instruction`, `input` and `output`: omit it to use the built-in pool, "
                "and pass labelled examples of your own task to dspy.LabeledFewShot."
            )
        yield validate_model(PoolExample, fields, f"Example {number}")


def _build_pool(name: str, examples: Iterable[PoolExample]) -> Pool:
    groups: dict[str, list[PoolExample]] = {}
    for example in examples:
        groups.setdefault(normalize_name(example.task or example.instruction), []).append(example)
    if not groups:
        raise TappError(f"The pool {name!r} is empty.")
    tasks = tuple(map(_build_task, groups.values()))
    sensitive = (t.name for t in tasks if is_sensitive_topic(t.name, t.category, t.definition))
    return Pool(name, tasks, frozenset(sensitive))


def _build_task(rows: list[PoolExample]) -> Task:
    name, instruction = rows[0].task or rows[0].instruction, rows[0].instruction
    categories = [row.category for row in rows if row.category]
    declared = [row.choices for row in rows if row.choices is not None]
    for field_name, value_count in {
        "instruction": len({normalize_name(row.instruction) for row in rows}),
        "category": len(set(map(normalize_name, categories))),
        "set of choices": len(set(map(normalize_labels, declared))),
    }.items():
        if value_count > 1:
            raise TappError(f"The rows of the task {name!r} have more than one {field_name}.")
    outputs = [row.output for row in rows]
    labels = declared[0] if declared else _infer_labels(instruction, outputs)
    choices = normalize_labels(declared[0] if declared else ())
    for output in outputs:
        if choices and normalize_label(output) not in choices:
            raise TappError(f"The output {output!r} of the task {name!r} is not among its choices.")
    instances = (Instance(f"{name}-{n}", row.input, (row.output,)) for n, row in enumerate(rows, 1))
    return Task(name, instruction, next(iter(categories), ""), tuple(instances), labels=labels)


def _infer_labels(instruction: str, outputs: list[str]) -> tuple[str, ...]:
    """The distinct `outputs` are labels only if one repeats, or `instruction` names them all."""
    labels = superni.infer_labels(outputs)
    is_free_text = len(labels) == len(outputs) and find_unnamed_choices(instruction, labels)
    return () if is_free_text else labels
