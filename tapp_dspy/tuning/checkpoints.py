"""The output directory: checkpoints during training, then the model and its training record."""

import shutil
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Literal

from pydantic import BaseModel

from tapp_dspy.backends.base import TUNING_RECORD_NAME
from tapp_dspy.execution import output_directory
from tapp_dspy.tuning.config import TrainingConfig
from tapp_dspy.utils.files import write_atomic
from tapp_dspy.utils.validation import read_json, validate_model

RECORD_NAME, CHECKPOINTS_NAME, PLOT_NAME = TUNING_RECORD_NAME, "checkpoints", "loss.svg"
STATE_NAME = "training_state"  # the last checkpoint, without the weights that the model itself has
WEIGHTS_PATTERN = "model*.safetensors*"


class TrainingRecord(BaseModel):
    """`data` is a digest of the training sequences. `files` lists the files that the run wrote."""

    format: Literal[1] = 1
    settings: TrainingConfig
    clusters: list[str]
    data: str
    examples: int
    too_long: int
    packed: bool
    losses: list[tuple[int, float]] = []
    files: list[str] = []

    def find_changes(self, stored: TrainingRecord) -> list[str]:
        """Return the names of the settings that affect the model and differ from `stored`."""
        ignored = {"checkpoint_steps"}
        if (self.data, self.clusters) == (stored.data, stored.clusters):
            ignored |= {"data", "tables", "templates"}  # only the paths can differ
        settings = (record.settings.model_dump(exclude=ignored) for record in (stored, self))
        changes = output_directory.find_changed_settings(*settings)
        return changes or ([] if self.data == stored.data else ["the data"])

    def list_sources(self) -> list[str]:
        """Return the names of the clusters and tables that the model was trained on."""
        return [*self.clusters, *(PurePath(table.data).stem for table in self.settings.tables)]


def read_record(directory: Path) -> TrainingRecord | None:
    path = directory / RECORD_NAME
    return validate_model(TrainingRecord, read_json(path), str(path)) if path.is_file() else None


def get_training_clusters(model: str) -> list[str]:
    """Return the clusters and table names on which `tapp tune` trained the LM named `model`."""
    directory = Path(model.removeprefix("local/").rpartition("@")[0])
    record = read_record(directory) if model.startswith("local/") and "@" in model else None
    return record.list_sources() if record else []


def check_directory(directory: Path) -> None:
    """Raise if `directory` contains files that no tuning run wrote."""
    markers = [RECORD_NAME, f"{CHECKPOINTS_NAME}/{RECORD_NAME}"]
    output_directory.check_output_directory(
        directory, job_name="a tuning run", markers=markers, patterns=["**/*"]
    )


def start_run(
    directory: Path,
    record: TrainingRecord,
    get_record_at: Callable[[int], TrainingRecord],
    overwrite: bool,
) -> None:
    """Prepare the checkpoints in `directory` for `record`. A finished model is untouched.

    A stored run is continued if it matches `record`, or if it has fewer steps and matches
    `get_record_at(steps)`. Otherwise this raises, or with `overwrite` discards its checkpoints.
    """
    checkpoints, state = directory / CHECKPOINTS_NAME, directory / STATE_NAME
    unfinished = read_record(checkpoints)
    stored = unfinished or read_record(directory)
    changes = record.find_changes(stored) if stored else []
    if stored and changes and not overwrite:
        if stored.settings.steps < record.settings.steps and (unfinished or state.is_dir()):
            changes = get_record_at(stored.settings.steps).find_changes(stored)
        if changes:
            remedy = "use another directory, or pass --overwrite"
            raise output_directory.SettingsChangedError(directory, changes, remedy)
    if changes or not unfinished:
        shutil.rmtree(checkpoints, ignore_errors=True)
    if stored and not changes and not unfinished:
        checkpoint = shutil.copytree(state, checkpoints / f"checkpoint-{stored.settings.steps}")
        for path in directory.glob(WEIGHTS_PATTERN) if stored.settings.method == "full" else ():
            path.copy_into(checkpoint)
    checkpoints.mkdir(exist_ok=True)
    _write_record(record, checkpoints)


def find_last_checkpoint(directory: Path) -> Path | None:
    """Return the complete checkpoint in `directory` that has the most steps."""
    # trainer_state.json is written last, so it is complete only if its checkpoint is.
    states = (directory / CHECKPOINTS_NAME).glob("checkpoint-*/trainer_state.json")
    complete = [path.parent for path in states if path.read_bytes().rstrip().endswith(b"\n}")]
    return max(complete, key=lambda path: int(path.name.rpartition("-")[2]), default=None)


def is_finished(directory: Path, record: TrainingRecord) -> bool:
    stored, unfinished = read_record(directory), read_record(directory / CHECKPOINTS_NAME)
    return bool(stored and not record.find_changes(stored) and not unfinished)


def finish_run(directory: Path, record: TrainingRecord, save_model: Callable[[Path], None]) -> None:
    """Replace the model in `directory` with what `save_model` writes, and delete checkpoints."""
    staging = directory / CHECKPOINTS_NAME / "model"
    shutil.rmtree(staging, ignore_errors=True)
    save_model(staging)
    record.files = sorted(path.name for path in staging.iterdir())
    stored = read_record(directory)
    for name in stored.files if stored else ():
        (directory / Path(name).name).unlink(missing_ok=True)
    _write_record(record, directory)
    # config.json is moved last, so that an incomplete model cannot be loaded.
    for name in sorted(record.files, key=lambda name: name == "config.json"):
        shutil.copymode(directory / RECORD_NAME, staging / name)  # safetensors writes mode 0600
        (staging / name).replace(directory / name)
    shutil.rmtree(directory / STATE_NAME, ignore_errors=True)
    if checkpoint := find_last_checkpoint(directory):
        ignore = shutil.ignore_patterns(WEIGHTS_PATTERN, "training_args.bin")
        shutil.copytree(checkpoint, directory / STATE_NAME, ignore=ignore)
    (directory / CHECKPOINTS_NAME / RECORD_NAME).unlink()  # marks the run as finished
    shutil.rmtree(directory / CHECKPOINTS_NAME)


def _write_record(record: TrainingRecord, directory: Path) -> None:
    write_atomic(directory / RECORD_NAME, [record.model_dump_json(indent=1)])
