"""Decoding of text files, and the reader for plain lines."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from tapp_dspy.data.tables.table import TEXT_COLUMN, ReadOptions, Table, TableRow
from tapp_dspy.errors import TappError

MAX_RECORD_CHARS = 16_000_000


@dataclass(frozen=True)
class SourceFile:
    """A seekable input file. `name` is used in messages, and `path` may be a temporary copy."""

    name: str
    path: Path
    options: ReadOptions

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        encoding = self.options.encoding or "UTF-8"
        try:
            file = self.path.open(encoding=encoding, newline="")
        except LookupError:
            raise TappError(f"--encoding {encoding} is not a known text encoding.") from None
        try:
            with file:
                if file.read(1) != "\ufeff":
                    file.seek(0)
                yield file
        except UnicodeError as error:
            raise self._build_encoding_error(f"is not {encoding} text") from error

    def read_lines(self) -> Iterator[str]:
        with self.open() as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS), ""), 1):
                if len(line) == MAX_RECORD_CHARS:
                    raise self.build_size_error(f"line {number:,}")
                if number == 1 and "\0" in line:
                    raise self._build_encoding_error("has NUL bytes, like UTF-16 or binary data")
                yield line

    def build_size_error(self, location: str) -> TappError:
        return TappError(
            f"{self.name}: {location} reaches the limit of {MAX_RECORD_CHARS:,} characters."
        )

    def _build_encoding_error(self, problem: str) -> TappError:
        return TappError(
            f"{self.name} {problem}: pass its --encoding, such as cp1252 (Excel's CSV) "
            "or utf-16 (Excel's Unicode text)."
        )


def read_plain_lines(source: SourceFile) -> Table:
    def read_rows() -> Iterator[TableRow]:
        return (TableRow([line.rstrip("\r\n")]) for line in source.read_lines() if line.strip())

    note = "Each line is one input; for a table, pass --column or --format."
    return Table(source.name, [TEXT_COLUMN], read_rows, "" if source.options.format else note)
