"""The journal of a run: one JSON line of settings, then one JSON line per finished job."""

import json
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from tapp_dspy.errors import TappError
from tapp_dspy.execution.output_directory import SettingsChangedError, find_changed_settings
from tapp_dspy.utils.files import lock_path

FORMAT_VERSION = 1

type SettingsChangeHandler = Callable[[list[str]], object]


@dataclass(frozen=True)
class JobResult:
    """The outcome of the job `key`: a JSON-serializable `result`, or an `error` message."""

    key: str
    result: Mapping[str, Any] = field(default_factory=dict)
    error: str | None = None


class Journal:
    """The latest result of each job. The index is on disk, so memory use is constant."""

    def __init__(self, file: BinaryIO, index: sqlite3.Connection) -> None:
        self._file = file
        self._index = index
        index.execute("CREATE TABLE jobs (key TEXT PRIMARY KEY, start INT) WITHOUT ROWID")
        self._end_offset = file.tell()
        for line in file:
            if not line.endswith(b"\n"):
                break
            self._index_line(_parse_line(line), len(line))
        file.truncate(self._end_offset)  # drops a partial line after a kill or a full disk

    def get(self, key: str) -> JobResult | None:
        row = self._index.execute("SELECT start FROM jobs WHERE key = ?", (key,)).fetchone()
        return self._read_at(*row) if row else None

    def __iter__(self) -> Iterator[JobResult]:
        """Yield the results in key order."""
        offsets = self._index.execute("SELECT start FROM jobs ORDER BY key")
        return filter(None, (self._read_at(offset) for (offset,) in offsets))

    def append(self, outcome: JobResult) -> None:
        line = _format_line(vars(outcome))
        self._file.seek(self._end_offset)
        self._file.write(line)
        self._file.flush()
        self._index_line(outcome, len(line))

    def _index_line(self, outcome: JobResult | None, size: int) -> None:
        if outcome:
            self._index.execute("REPLACE INTO jobs VALUES (?, ?)", (outcome.key, self._end_offset))
        self._end_offset += size

    def _read_at(self, offset: int) -> JobResult | None:
        self._file.seek(offset)
        return _parse_line(self._file.readline())


@contextmanager
def open_journal(
    path: Path, settings: Mapping[str, Any], on_change: SettingsChangeHandler | None = None
) -> Iterator[Journal]:
    """Create or resume the journal at `path`, and lock it against other runs.

    `settings` is JSON that holds everything that determines a result, and no secret. If the
    journal has results for other settings, `on_change` receives the names that differ, and the
    results are discarded unless it raises. The default raises `SettingsChangedError`.
    """
    with ExitStack() as stack:
        stack.enter_context(lock_path(path))
        path.touch()
        file = stack.enter_context(path.open("r+b"))
        _ensure_header(file, path, json.loads(json.dumps(settings)), on_change)
        # An unnamed database has a small cache in memory and the rest in a temporary file.
        index = stack.enter_context(closing(sqlite3.connect("")))
        try:
            yield Journal(file, index)
        except sqlite3.OperationalError as error:
            raise OSError(f"Cannot write the index to the temporary directory: {error}.") from error


def has_results(path: Path) -> bool:
    """Return whether the journal at `path` has a successful result or an unreadable line."""
    with path.open("rb") as file:
        file.readline()
        outcomes = (_parse_line(line) for line in file if line.endswith(b"\n"))
        return any(outcome is None or not outcome.error for outcome in outcomes)


def _ensure_header(
    file: BinaryIO, path: Path, settings: dict[str, Any], on_change: SettingsChangeHandler | None
) -> None:
    """Position `file` after a first line that holds `settings`."""
    header = file.readline()
    if header.endswith(b"\n"):
        changed = find_changed_settings(_parse_settings(header, path), settings)
        if not changed:
            return
        if has_results(path):
            if on_change is None:
                remedy = "restore them, choose another output, or delete it to start again"
                raise SettingsChangedError(path, changed, remedy)
            on_change(changed)
    file.seek(0)
    file.truncate()
    file.write(_format_line({"format": FORMAT_VERSION, "settings": settings}))
    file.flush()


def _parse_settings(line: bytes, path: Path) -> dict[str, Any]:
    try:
        header = json.loads(line)
        version, settings = header["format"], dict(header["settings"])
    except ValueError, TypeError, KeyError:
        raise TappError(f"{path} is not the journal of a run: move it elsewhere.") from None
    if version != FORMAT_VERSION:
        raise TappError(f"{path} has format {version}: upgrade tapp-dspy.")
    return settings


def _format_line(record: Mapping[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _parse_line(line: bytes) -> JobResult | None:
    """Return None for a corrupt line, so that its job runs again."""
    try:
        return JobResult(**json.loads(line))
    except ValueError, TypeError:
        return None
