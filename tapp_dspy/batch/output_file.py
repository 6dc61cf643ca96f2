"""The output file, which is written atomically, and the work directory beside it."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tapp_dspy.data.tables.readers import hash_file
from tapp_dspy.data.tables.table import OutputTable
from tapp_dspy.data.tables.writers import get_output_format, write_table
from tapp_dspy.execution.journal import has_results
from tapp_dspy.execution.output_directory import check_not_input, check_output_file
from tapp_dspy.utils.files import lock_path


class OutputFile:
    """`path`, and the directory `<path>.partial`, which exists while there is work to resume."""

    def __init__(self, path: Path, overwrite: bool = False) -> None:
        self.path, self.overwrite = path, overwrite
        self.format = get_output_format(path)
        self.work_directory = Path(f"{path.resolve()}.partial")
        self.journal_path = self.work_directory / "journal.jsonl"
        self._temporary_path = self.work_directory / "draft"
        # Digests of the outputs that this job wrote, which it can replace without `overwrite`.
        self._digests_path = self.work_directory / "written"

    @contextmanager
    def acquire(self, input_paths: Iterable[str | Path]) -> Iterator[None]:
        """Check that the output is writable and is none of `input_paths`, and lock it."""
        check_not_input(self.path, input_paths)
        self.work_directory.parent.mkdir(parents=True, exist_ok=True)
        self.work_directory.mkdir(mode=0o700, exist_ok=True)  # the journal holds the answers
        with lock_path(self._temporary_path):
            try:
                self._check_writable()
                yield
            finally:
                self._clean_up()

    def write(self, table: OutputTable) -> None:
        write_table(self._temporary_path, self.format, table)
        with self._temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        if table.source:
            table.source.check_unchanged()
        self._check_writable()
        if self.path.exists():
            shutil.copymode(self.path, self._temporary_path)
        with self._digests_path.open("a") as file:
            file.write(f"{hash_file(self._temporary_path)}\n")
        self._temporary_path.replace(self.path.resolve())

    def _check_writable(self) -> None:
        digests = self._digests_path.read_text() if self._digests_path.exists() else ""
        is_own_output = bool(digests) and self.path.is_file() and hash_file(self.path) in digests
        check_output_file(self.path, overwrite=self.overwrite or is_own_output)

    def _clean_up(self) -> None:
        self._temporary_path.unlink(missing_ok=True)
        journal = self.journal_path
        if journal.exists() and (self._digests_path.exists() or has_results(journal)):
            return
        with suppress(OSError):  # the directory holds other files
            for path in (journal, self._digests_path, *self.work_directory.glob("*.lock")):
                path.unlink(missing_ok=True)
            self.work_directory.rmdir()
