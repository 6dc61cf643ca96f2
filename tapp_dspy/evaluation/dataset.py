"""Loads the tasks that an experiment runs on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tapp_dspy.adapters.field_specs import build_text_signature, get_field_specs
from tapp_dspy.data import superni
from tapp_dspy.data.download import fetch_superni
from tapp_dspy.data.labelled import LabelledTableSpec, read_labelled_task
from tapp_dspy.data.tables.table import Table
from tapp_dspy.data.task import Task
from tapp_dspy.errors import TappError
from tapp_dspy.evaluation.experiment import Experiment

OFFICIAL_INSTANCES = 100
HELD_OUT_INSTANCES = 64


@dataclass(frozen=True)
class Dataset:
    """The available tasks, and the sources that prefixes are built from.

    Attributes:
        pool: A SuperNI directory or a pool file. None for the built-in pool.
        news, words: Files of unrelated sentences and words, one per line, for the corruptions.
    """

    tasks: Sequence[Task]
    pool: Path | None = None
    news: Path | None = None
    words: Path | None = None


def load_superni_dataset(directory: Path | None, experiment: Experiment) -> Dataset:
    """Load the test tasks in `directory` that `experiment` needs. The train split is the pool.

    If `directory` is None, the test files are downloaded, but not the gigabytes of train files.
    """
    directory = directory or fetch_superni(experiment.filter_task_names)
    names = experiment.filter_task_names(superni.list_task_names(directory, "test"))
    has_train = superni.get_split_path(directory, "train").is_file()
    news, words = (directory / "extras" / name for name in ("news.txt", "words.txt"))
    return Dataset(
        [_read_official_task(superni.get_task_path(directory, name)) for name in names],
        pool=directory if has_train and superni.list_task_names(directory, "train") else None,
        news=news if news.is_file() else None,
        words=words if words.is_file() else None,
    )


def load_table_dataset(table: Table, spec: LabelledTableSpec) -> Dataset:
    """Load `table` as one task. Its definition names the choices in `spec`, as in `tapp run`."""
    (field_spec,) = get_field_specs(build_text_signature(spec.instruction, spec.choices))
    return Dataset([read_labelled_task(table, replace(spec, instruction=field_spec.definition))])


def _read_official_task(path: Path) -> Task:
    """The benchmark scores a task's first 100 instances. Later ones may serve as examples."""
    task = superni.read_task(path, OFFICIAL_INSTANCES + HELD_OUT_INSTANCES)
    if not task.instances or not all(instance.references for instance in task.instances):
        raise TappError(f"{path} has no instances, or has an instance with no output.")
    scored, held_out = task.instances[:OFFICIAL_INSTANCES], task.instances[OFFICIAL_INSTANCES:]
    if len({instance.id for instance in scored}) < len(scored):
        raise TappError(f"Two instances in {path} have the same id.")
    return replace(task, instances=scored, examples=task.examples + held_out)
