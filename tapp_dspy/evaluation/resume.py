"""Checks that a run may resume in a directory, and names the flags that differ if not."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

from tapp_dspy.data.task import Task
from tapp_dspy.evaluation.conditions import Condition
from tapp_dspy.evaluation.record import LOG_FILE, PREDICTIONS_FILE, EvalLog, Run, read_log
from tapp_dspy.execution.output_directory import (
    SettingsChangedError,
    check_output_directory,
    find_changed_settings,
)
from tapp_dspy.reporting.elements import REPORT_FILE, SUMMARY_FILE

SETTINGS_FOR_REUSE = ("model", "protocol", "max_tokens")

_CONDITION_FLAGS = {
    "source": "--prefix",
    "file": "--prefix",
    "template": "--template",
    "prefix": "--prefix",
    "instruction": "--instruction or --signature",
    "outputs": "--choices or --signature",
    "inputs": "--signature",
    "calibrate": "--calibrate",
    "examples": "--examples",
}
# A difference in one of these implies differences in the later ones, so only the first is named.
_TASK_FLAGS: dict[str, Callable[[Task], object]] = {
    "--tasks or --data": lambda task: task.name,
    "--instances or --data": lambda task: len(task.instances),
    "--column or --data": lambda task: [instance.input for instance in task.instances],
    "--label-column or --data": lambda task: task.instances,
}


def prepare_directory(directory: Path, log: EvalLog) -> None:
    """Create `directory`, or raise if the run `log` would overwrite other results."""
    outputs = (PREDICTIONS_FILE, SUMMARY_FILE, REPORT_FILE)
    check_output_directory(directory, job_name="a run", markers=[LOG_FILE], patterns=outputs)
    if (directory / LOG_FILE).exists():
        stored = read_log(directory)
        changed = find_changed_settings(dict(stored.settings), dict(log.settings))
        model = stored.settings.model
        # A run without any answer, as after a mistyped address, may be replaced.
        if changed and (model is None or any(row.model for row in Run.load(directory).rows)):
            can_reuse = model and set(changed).isdisjoint(SETTINGS_FOR_REUSE)
            hint = f" and add --reuse {directory} to keep its answers" if can_reuse else ""
            flags = [*dict.fromkeys(_find_changed_flags(stored, log, changed))]
            # Otherwise only the tasks' definitions, or only the prompts, differ.
            other = (
                "--instruction or --choices" if "data" in changed else "--prefix, --pool or --news"
            )
            raise SettingsChangedError(
                directory,
                flags or [other],
                f"restore them, or choose another --out{hint}",
            )
    directory.mkdir(parents=True, exist_ok=True)


def _find_changed_flags(stored: EvalLog, current: EvalLog, changed: list[str]) -> Iterator[str]:
    yield from (
        f"--{name.replace('_', '-')}"
        for name in changed
        if name not in ("conditions", "data", "prompts")
    )
    for flag, get_value in _TASK_FLAGS.items():
        if [*map(get_value, stored.tasks)] != [*map(get_value, current.tasks)]:
            yield flag
            break
    before, after = stored.settings.conditions, current.settings.conditions
    if before.keys() != after.keys():
        yield "--conditions"
        return
    for name in before:
        fields = find_changed_settings(
            _flatten_condition(before[name]), _flatten_condition(after[name])
        )
        yield from (_CONDITION_FLAGS.get(field, "--experiment") for field in fields)


def _flatten_condition(condition: Condition) -> dict[str, object]:
    options = dict(condition.module or ())
    signature = json.loads(options.pop("signature", "{}"))
    fields = {key: json.dumps(value) for key, value in signature.items()}  # text keeps the order
    return condition.model_dump(exclude={"module"}) | options | fields
