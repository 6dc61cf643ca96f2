"""Reads Super-NaturalInstructions in the official layout: `splits/default/` and `tasks/`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal, TypedDict

from pydantic import BaseModel, Field

from tapp_dspy.data.task import Instance, Task
from tapp_dspy.errors import TappError
from tapp_dspy.utils.validation import read_json, read_text, validate_model

Split = Literal["train", "test"]

MAX_LABELS = 20
TEST_CATEGORIES = (
    "Answerability Classification",
    "Cause Effect Classification",
    "Coreference Resolution",
    "Data to Text",
    "Dialogue Act Recognition",
    "Grammar Error Correction",
    "Keyword Tagging",
    "Overlap Extraction",
    "Question Rewriting",
    "Textual Entailment",
    "Title Generation",
    "Word Analogy",
)


class _Example(TypedDict):
    input: str
    output: str


class _Instance(TypedDict):
    id: str
    input: str
    output: tuple[str, ...]


class TaskFile(BaseModel):
    """The fields of a SuperNI task file that this package uses."""

    definition: list[str] = Field(alias="Definition", min_length=1)
    categories: list[str] = Field(alias="Categories", min_length=1)
    domains: list[str] = Field([], alias="Domains")
    sources: list[str] = Field([], alias="Source")
    examples: list[_Example] = Field([], alias="Positive Examples")
    instances: list[_Instance] = Field(alias="Instances")
    # Unofficial: a trimmed copy lists the outputs of all original instances here.
    all_outputs: list[str] | None = Field(None, alias="Output_values")

    @classmethod
    def read(cls, path: Path) -> TaskFile:
        return validate_model(cls, read_json(path), str(path))

    def to_task(self, name: str, limit: int | None = None) -> Task:
        instances = (
            Instance(row["id"], row["input"], row["output"]) for row in self.instances[:limit]
        )
        examples = (
            Instance(f"{name}-example-{number}", row["input"], (row["output"],))
            for number, row in enumerate(self.examples, 1)
        )
        definition, category = self.definition[0], self.categories[0]
        return Task(
            name, definition, category, tuple(instances), tuple(examples), self._get_labels()
        )

    def _get_labels(self) -> tuple[str, ...]:
        if "all_outputs" in self.model_fields_set:
            return infer_labels(self.all_outputs or ())
        return infer_labels(output for row in self.instances for output in row["output"])


def infer_labels(outputs: Iterable[str]) -> tuple[str, ...]:
    """Return the distinct `outputs` if there are 2 to `MAX_LABELS` of them, or else ()."""
    distinct = set(outputs)
    return tuple(sorted(distinct)) if 2 <= len(distinct) <= MAX_LABELS else ()


def get_split_path(directory: Path, split: Split) -> Path:
    return directory / "splits" / "default" / f"{split}_tasks.txt"


def get_task_path(directory: Path, name: str) -> Path:
    return directory / "tasks" / f"{name}.json"


def read_split_names(directory: Path, split: Split) -> list[str]:
    """Return every task name that `split` lists, whether or not its file exists."""
    path = get_split_path(directory, split)
    if not path.is_file():
        raise TappError(
            f"{directory} is not a SuperNI directory: it has no {path.relative_to(directory)}."
        )
    return list(dict.fromkeys(read_text(path).split()))


def list_task_names(directory: Path, split: Split) -> list[str]:
    """Return the task names of `split`, skipping missing files only for train tasks."""
    names = read_split_names(directory, split)
    return [name for name in names if split == "test" or get_task_path(directory, name).is_file()]


def read_task(path: Path, limit: int | None = None) -> Task:
    """Read the task at `path` with its first `limit` instances, and the labels of all instances."""
    return TaskFile.read(path).to_task(path.stem, limit)
