"""Checks that a command may write to its output path, and may resume what is stored there."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tapp_dspy.errors import TappError


class SettingsChangedError(TappError):
    """`path` holds results that were computed with other values of the settings `names`."""

    def __init__(self, path: Path, names: Sequence[str], remedy: str) -> None:
        super().__init__(
            f"{path} holds results from other settings ({', '.join(names)}): {remedy}."
        )
        self.names = names


def find_changed_settings(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    return [name for name in {**stored, **current} if stored.get(name) != current.get(name)]


def check_not_input(path: Path, input_paths: Iterable[str | Path]) -> None:
    if path.exists() and any(Path(one).exists() and path.samefile(one) for one in input_paths):
        raise TappError(f"{path} is an input, which is never overwritten: choose another name.")


def check_output_file(path: Path, *, overwrite: bool) -> None:
    """Raise unless `path` can be created as a regular file, or with `overwrite` replaced."""
    if not path.parent.is_dir():
        raise TappError(f"The directory {path.parent} does not exist.")
    if path.exists() and not path.is_file():
        raise TappError(f"{path} is not a regular file: choose another name.")
    if path.exists() and not overwrite:
        raise TappError(f"{path} exists: choose another name, or pass --overwrite.")


def check_output_directory(
    directory: Path, *, job_name: str, markers: Iterable[str], patterns: Iterable[str]
) -> None:
    """Raise if writing to `directory` could overwrite files that a `job_name` did not write.

    Args:
        job_name: The kind of job, for the message: "a comparison".
        markers: Relative paths, any of which shows that such a job owns the directory.
        patterns: Globs of the files that the job writes.
    """
    if directory.is_file():
        raise TappError(f"{directory} is a file, but {job_name} needs a directory.")
    if any((directory / marker).exists() for marker in markers):
        return
    for path in (path for pattern in patterns for path in directory.glob(pattern)):
        if path.is_file() and path.suffix != ".lock":
            raise TappError(f"{path} is not from {job_name}: choose another directory.")
