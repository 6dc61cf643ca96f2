"""The table types that readers return and writers take."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

from tapp_dspy.data.tables.cells import MISSING
from tapp_dspy.errors import TappError

MAX_COLUMNS = 16_384
HUB_PREFIX = "hf:"
TEXT_COLUMN = "text"  # the column name for plain lines and JSON strings
DEFAULT_COLUMNS = ("input", TEXT_COLUMN)


@dataclass(frozen=True)
class ReadOptions:
    """How to parse a file. Each field corresponds to the flag of the same name.

    Attributes:
        columns: The columns that the caller needs. They identify the header row and the sheet.
        header_row: The 1-based line number of the header, or 0 if there is none.
        literal_quotes: Whether quotation marks are text and not CSV quoting. If None, they are
            quoting, and a cell that appears to contain rows is an error.
    """

    columns: Sequence[str] = ()
    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header_row: int | None = None
    literal_quotes: bool | None = None
    sheet: str | None = None
    split: str | None = None


class TableRow(NamedTuple):
    """One cell per column. For a malformed row, `error` gives the cause and the raw text."""

    cells: list[Any]
    error: str | None = None


@dataclass(frozen=True)
class Table:
    """A table whose rows are streamed from its file on each call of `read_rows`.

    Attributes:
        name: The file name to use in messages.
        note: A message for the user about how the file was parsed.
        has_header_row: The column names were read from a row of the file.
        schema: The Arrow schema, if the format has one.
        read_batches: With `schema`, yields the same rows as Arrow record batches.
        has_changed: Returns whether the file was modified after it was opened.
    """

    name: str
    columns: Sequence[str]
    read_rows: Callable[[], Iterator[TableRow]]
    note: str = ""
    has_header_row: bool = False
    schema: Any = None
    read_batches: Callable[[], Iterator[Any]] | None = None
    has_changed: Callable[[], bool] = lambda: False

    def __post_init__(self) -> None:
        if not self.columns:
            raise TappError(f"{self.name} is empty.")
        if len(self.columns) > MAX_COLUMNS:
            raise TappError(f"{self.name} has more than {MAX_COLUMNS:,} columns.")

    def read_cells(self) -> Iterator[list[Any]]:
        """Yield the cells of each row. Raise at the first malformed row."""
        for cells, error in self.read_rows():
            if error:
                raise TappError(f"{self.name}: {error}")
            yield cells

    def check_unchanged(self) -> None:
        if self.has_changed():
            raise TappError(f"{self.name} changed during the run: run the command again.")

    def limit_rows(self, limit: int) -> Table:
        """Return a table of the first `limit` rows."""

        def read_batches() -> Iterator[Any]:
            remaining = limit
            for batch in self.read_batches() if self.read_batches else ():
                yield batch.slice(0, remaining)
                if (remaining := remaining - batch.num_rows) <= 0:
                    return

        table = replace(self, read_rows=lambda: islice(self.read_rows(), limit))
        return replace(table, read_batches=read_batches) if self.read_batches else table

    def find_column(self, name: str) -> int:
        """Return the index of the column `name`, ignoring case and surrounding whitespace."""
        exact = [index for index, column in enumerate(self.columns) if column == name]
        matches = exact or self.find_columns(name)
        if len(matches) > 1:
            raise TappError(f"{self.name} has {len(matches)} columns named {name!r}: rename one.")
        if not matches:
            raise TappError(f"{self.name} has no column {name!r}. {self.describe_columns()}")
        return matches[0]

    def find_columns(self, *names: str) -> list[int]:
        """Return the indices of all columns that equal one of `names` after normalization."""
        keys = set(map(normalize_name, names))
        return [index for index, name in enumerate(self.columns) if normalize_name(name) in keys]

    def describe_columns(self) -> str:
        hint = "If that is not its header, pass --header-row (0 for none)." * self.has_header_row
        return " ".join(
            filter(None, [f"Its columns are {format_names(self.columns)}.", self.note, hint])
        )


@dataclass(frozen=True)
class OutputTable:
    """A table to write.

    Attributes:
        types: Arrow type names by column index, for Parquet. Other columns are text.
        source: The table whose rows are the first cells of `rows`, if there is one.
    """

    columns: Sequence[str]
    rows: Iterable[Sequence[Any]]
    types: Mapping[int, str | None] = field(default_factory=dict)
    source: Table | None = None


def normalize_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def format_names(names: Iterable[str], limit: int = 40) -> str:
    quoted = [repr(name[:60]) for name in names]
    suffix = f" and {len(quoted) - limit:,} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + suffix


def pad_cells(cells: Sequence[Any], width: int) -> list[Any]:
    return [*cells[:width], *[MISSING] * (width - len(cells))]
