"""The benchmark prompts, which are the same for every engine."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from tapp_dspy import TAPP, Prefix
from tapp_dspy.adapters.field_specs import build_text_signature
from tapp_dspy.data.superni import get_task_path, list_task_names, read_task
from tapp_dspy.prefix.layout import STOP_SEQUENCES

STOPS = list(STOP_SEQUENCES)
MAX_TOKENS = 128
WARM_UP = "warm-up"

# Settings are tuned on the train tasks, and figures are reported on the test tasks.
_TASKS = {
    "train": {"classification": "task363", "generation": "task111", "long inputs": "task672"},
    "test": {"classification": "task190", "generation": "task1557", "long inputs": "task1356"},
}
_MIXED_TASKS = 12


@dataclass(frozen=True)
class Row:
    instruction: str
    input: str
    prefix: Prefix | None
    choices: tuple[str, ...] = ()

    def build_module(self) -> TAPP:
        return TAPP(build_text_signature(self.instruction, self.choices), self.prefix)


@dataclass(frozen=True)
class Prompt:
    """The rendered text of a row, for other engines."""

    text: str
    choices: tuple[str, ...]


@dataclass(frozen=True)
class Workload:
    name: str
    rows: list[Row]
    is_sequential: bool = False

    def render_prompts(self) -> list[Prompt]:
        return [Prompt(r.build_module().render(input=r.input), r.choices) for r in self.rows]

    def subsample(self, step: int) -> Self:
        return replace(self, rows=self.rows[::step])


def build_warm_up(prefix: Prefix) -> Workload:
    """Return a workload that caches `prefix`, and shares no other text with the timed ones."""
    texts = [
        f"Room {n} has {'red and green walls, ' * (n % 9 + 3)}and a blue door." for n in range(64)
    ]
    rows = [Row("Name the colour of the door.", text, prefix, ("red", "blue")) for text in texts]
    return Workload(WARM_UP, rows)


def load_workloads(data: Path, split: Literal["train", "test"], prefix: Prefix) -> list[Workload]:
    names = [name for name in list_task_names(data, split) if get_task_path(data, name).exists()]

    def read_rows(task_id: str, count: int, *, categorical: bool = False) -> list[Row]:
        name = next(name for name in names if name.startswith(f"{task_id}_"))
        task = read_task(get_task_path(data, name), count)
        choices = task.labels if categorical else ()
        return [Row(task.definition, item.input, prefix, choices) for item in task.instances]

    tasks = _TASKS[split]
    label_rows = read_rows(tasks["classification"], 100, categorical=True)
    text_rows = read_rows(tasks["generation"], 100)
    # Exclude the tasks above, whose prompts a peer would have cached.
    others = [id_ for name in names if (id_ := name.partition("_")[0]) not in tasks.values()]
    mixed = others[:: len(others) // _MIXED_TASKS][:_MIXED_TASKS]
    return [
        Workload("classification", label_rows),
        Workload("generation", text_rows),
        Workload("many tasks", [row for name in mixed for row in read_rows(name, 4)]),
        Workload("long inputs", read_rows(tasks["long inputs"], 8)),
        Workload("one label", _vary_instruction(label_rows[:16]), is_sequential=True),
        Workload("one text", _vary_instruction(text_rows[:8]), is_sequential=True),
    ]


def _vary_instruction(rows: list[Row]) -> list[Row]:
    """Return equivalent rows whose full prompts no engine has cached."""
    return [replace(row, instruction=f"Task: {row.instruction}") for row in rows]
