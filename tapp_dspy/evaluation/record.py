"""A stored run: `run.json` holds its inputs, and `predictions.jsonl` its outputs."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from tapp_dspy.data.task import Instance, Task
from tapp_dspy.errors import TappError
from tapp_dspy.evaluation.conditions import Condition
from tapp_dspy.evaluation.experiment import ProtocolName
from tapp_dspy.evaluation.module_query import build_query
from tapp_dspy.evaluation.protocols import PROTOCOLS, Query, Shot
from tapp_dspy.prefix.demo import Demo
from tapp_dspy.reporting.elements import REPORT_FILE

LOG_FILE, PREDICTIONS_FILE = "run.json", "predictions.jsonl"


class EvalSpec(BaseModel):
    """The settings that determine a run's results. `data` and `prompts` are digests."""

    model: str | None
    protocol: ProtocolName
    max_tokens: int | None
    conditions: dict[str, Condition]
    seeds: tuple[int, ...]
    data: str
    prompts: str
    judge: str | None = None
    attention: bool = False


class EvalLog(BaseModel):
    """`demos` and `shots` hold each text once, and rows refer to them by index.

    `tuned_on` names the clusters and tables that the model was tuned on, if `tapp tune` made it.
    """

    format: Literal[1] = 1
    title: str
    settings: EvalSpec
    pool: str | None = None
    tuned_on: list[str] = []
    planned: int
    left_out: dict[str, int]
    demos: tuple[Demo, ...]
    shots: tuple[Shot, ...]
    tasks: tuple[Task, ...]


class EvalSample(BaseModel):
    """One instance under one condition and seed. It has a `prediction` or an `error`.

    Attributes:
        call: The digest of the prompt. Rows with equal digests share one model call.
        demos, shots: Indices into the lists of the `EvalLog`.
        shed: How many of those were dropped to fit the context window.
        seconds: This call's share of the run's wall-clock time. 0 for an untimed warm-up call.
        judged: The judge's score, from 0 to 1.
        attention: The mean attention per instruction token, divided by that per input token.
        analysis_error: Why `judged` or `attention` is missing.
    """

    condition: str
    seed: int | None = None
    task: str
    id: str
    prediction: str | None = None
    confidence: float | None = None
    error: str | None = None
    call: str | None = None
    demos: tuple[int, ...] = ()
    shots: tuple[int, ...] = ()
    model: str | None = None
    truncated: bool = False
    shed: int = 0
    input_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None
    seconds: float = 0.0
    judged: float | None = None
    attention: float | None = None
    analysis_error: str | None = None

    def to_line(self) -> str:
        return json.dumps(self.model_dump(exclude_defaults=True)) + "\n"


@dataclass(frozen=True)
class Run:
    """`source_file` names the output of `tapp run` that the rows were read from, if any.

    `warnings` are about reading that file.
    """

    record: EvalLog
    rows: list[EvalSample]
    source_file: str | None = None
    warnings: Sequence[str] = ()

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read the run in `directory`, which may be unfinished."""
        run = cls(read_log(directory), list(_read_rows(directory / PREDICTIONS_FILE)))
        conditions = run.record.settings.conditions
        for row in run.rows:
            if (row.task, row.id) not in run.instances or row.condition not in conditions:
                raise TappError(
                    f"{directory / PREDICTIONS_FILE} has the row {row.id} of another run."
                )
        return run

    @cached_property
    def tasks(self) -> dict[str, Task]:
        return {task.name: task for task in self.record.tasks}

    @cached_property
    def instances(self) -> dict[tuple[str, str], Instance]:
        return {(task.name, item.id): item for task in self.record.tasks for item in task.instances}

    def query(self, row: EvalSample) -> Query:
        """Rebuild the query that was sent to the model for `row`."""
        settings, task = self.record.settings, self.tasks[row.task]
        condition = settings.conditions[row.condition]
        demos = [self.record.demos[index] for index in row.demos]
        shots = [self.record.shots[index] for index in row.shots]
        text = self.instances[row.task, row.id].input
        query = build_query(condition, task, text, demos, shots)
        return PROTOCOLS[settings.protocol].format_query(query, condition).drop_demos(row.shed)


def read_log(directory: Path) -> EvalLog:
    path = directory / LOG_FILE
    if not path.is_file():
        report_path = directory / REPORT_FILE
        hint = f" It contains a report: open {report_path}." if report_path.is_file() else ""
        raise TappError(f"{directory} is not a run's directory: it has no {LOG_FILE}.{hint}")
    try:
        return EvalLog.model_validate(json.loads(path.read_bytes()))
    except ValidationError as error:
        is_newer = error.errors()[0]["loc"] == ("format",)
        cause = "has another format: upgrade tapp-dspy" if is_newer else "is not an evaluation log"
        raise TappError(f"{path} {cause}.") from None
    except (ValueError, RecursionError) as error:
        raise TappError(f"{path} is damaged: {error}.") from None


def _read_rows(path: Path) -> Iterator[EvalSample]:
    with path.open("rb") as file:
        for line_number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield EvalSample.model_validate(json.loads(line))
            except ValueError, RecursionError:
                if line.endswith(b"\n"):  # otherwise the process was killed mid-line
                    raise TappError(f"Line {line_number} of {path} is damaged.") from None
