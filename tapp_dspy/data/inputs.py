"""Converts table rows to the input text of a prompt."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from tapp_dspy.data.tables.cells import MISSING, format_cell, is_blank
from tapp_dspy.data.tables.table import DEFAULT_COLUMNS, Table, format_names
from tapp_dspy.errors import TappError

MAX_INPUT_CHARS = 1_000_000

_LINE_END = re.compile(r"\r\n?")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class InputRow(NamedTuple):
    """A table row and its prompt input.

    Attributes:
        values: The text of each input column, or None if the cell is blank.
        text: The rendered `values`; "" if all are blank or the row has an `error`.
    """

    number: int
    cells: list[Any]
    values: dict[str, str | None]
    text: str
    error: str | None

    @property
    def key(self) -> str:
        """The journal key. It includes a digest of `text`, so that an edited row runs again."""
        return f"{self.number}:{hashlib.blake2b(self.text.encode(), digest_size=8).hexdigest()}"

    def to_fields(self, names: Sequence[str]) -> dict[str, str | None]:
        """Return the values of the input fields `names`. A single field gets all columns."""
        values = [self.text] if len(names) == 1 else self.values.values()
        return dict(zip(names, values, strict=True))


def select_input_columns(table: Table, names: Sequence[str]) -> dict[str, int]:
    """Map `names` to column indices. The default is the only column, or `input` or `text`."""
    indices = [table.find_column(name) for name in names]
    if not indices:
        indices = [0] if _has_one_column(table) else table.find_columns(*DEFAULT_COLUMNS)
        if len(indices) != 1:
            hint = table.describe_columns()
            raise TappError(f"Pass --column to select the input column of {table.name}. {hint}")
    columns = {table.columns[index].strip(): index for index in indices}
    if len(columns) < len(indices):
        raise TappError(f"The input columns {format_names(names)} must be distinct.")
    return columns


def read_inputs(table: Table, columns: Mapping[str, int]) -> Iterator[InputRow]:
    """Yield the rows of `table`, with `columns` rendered like the input fields of a signature."""
    # JSON rows can spell one key in different cases.
    aliases = {name: [index, *table.find_columns(name)] for name, index in columns.items()}
    for number, (cells, error) in enumerate(table.read_rows(), 1):
        values = {name: _get_text(cells, indices) for name, indices in aliases.items()}
        text = format_input_fields(values)
        if len(text) > MAX_INPUT_CHARS:
            error = f"The input has {len(text):,} characters; the limit is {MAX_INPUT_CHARS:,}."
        yield InputRow(number, cells, values, "" if error else text, error)


def format_input_fields(texts: Mapping[str, str | None]) -> str:
    """Return the only value of `texts`, or a `Name: text` line for each that is not None."""
    if len(texts) == 1:
        return next(iter(texts.values())) or ""
    # Indentation keeps a line of one field from looking like the start of another.
    return "\n".join(
        f"{name.replace('_', ' ').capitalize()}: " + text.replace("\n", "\n  ")
        for name, text in texts.items()
        if text is not None
    )


def _has_one_column(table: Table) -> bool:
    """Trailing delimiters add columns with no name and no values, which do not count."""
    rows = chain([table.columns], (row.cells for row in table.read_rows()))
    return len(table.columns) == 1 or all(is_blank(cell) for row in rows for cell in row[1:])


def _get_text(cells: Sequence[Any], indices: Sequence[int]) -> str | None:
    """Return the first present cell of `indices`, without artifacts of the file's encoding."""
    cell = next((cells[index] for index in indices if cells[index] is not MISSING), MISSING)
    text = _LINE_END.sub("\n", format_cell(cell)).replace("\xa0", " ").replace("\0", "")
    return _SURROGATE.sub("\ufffd", text).strip() or None
