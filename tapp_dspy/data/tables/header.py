"""Finds the header row of a CSV file or spreadsheet.

The header is the first row that has the requested columns or, if none is requested, a common
column name. Only a title may precede it. A line that could equally be data is never assumed to be
the header, because that row would be lost.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import dropwhile, islice
from typing import Any

from tapp_dspy.data.tables.cells import format_cell, is_blank
from tapp_dspy.data.tables.table import ReadOptions, format_names, normalize_name
from tapp_dspy.errors import TappError
from tapp_dspy.utils.formatting import format_count

SAMPLE_ROWS = 50

_COMMON_NAME_WORDS = """
    abstract address answer article body caption category city comment company complaint content
    country customer date description document email feedback headline id input issue item label
    message name note paragraph passage phrase post product prompt query question rating remark
    reply request response review sentence subject summary text ticket title transcript tweet
    url user utterance word
"""
_COMMON_NAME = re.compile(rf"(?:(?:{'|'.join(_COMMON_NAME_WORDS.split())})s?[ _-]?){{1,3}}", re.I)
_COMMENT_PREFIXES = ("#", "```")

type NumberedRow = tuple[int, Sequence[Any]]  # a row's first line number, and its cells


@dataclass(frozen=True)
class Header:
    """The header of a table.

    Attributes:
        line: Its line number, or 0 if the table has none.
        matching_rows: The number of sampled rows of the same width; 0 for a single column.
        title_rows: The number of non-blank rows above it.
        is_ambiguous: Nothing distinguishes it from a row of data.
    """

    line: int
    names: list[str]
    matching_rows: int = 0
    title_rows: int = 0
    has_requested_names: bool = False
    has_common_name: bool = False
    is_ambiguous: bool = False

    def check_unambiguous(self, file_name: str) -> None:
        if self.is_ambiguous:
            raise TappError(
                f"Line {self.line} of {file_name} ({format_names(filter(None, self.names), 5)}) "
                "may be a header, a title or data. Pass --column with the input column's name, "
                "or --header-row with the header's line number (0 if there is none)."
            )

    @property
    def note(self) -> str:
        title = format_count(self.title_rows, "title row")
        return f"Skipped {title} above the header in line {self.line}." if self.title_rows else ""


def find_header(grid: Iterable[NumberedRow], options: ReadOptions) -> Header:
    nonblank = (row for row in grid if row[0] >= (options.header_row or 0) and _count_values(row))
    rows = list(islice(dropwhile(_is_sep_directive, nonblank), SAMPLE_ROWS))
    if not rows:
        return Header(0, [])
    if options.header_row == 0:
        width = 1 if _is_prose(rows[0]) and not options.columns else len(rows[0][1])
        return Header(0, [str(number + 1) for number in range(width)], _count_matching(rows))
    requested = set(map(normalize_name, options.columns))

    def has_requested_names(row: NumberedRow) -> bool:
        return bool(requested) and requested <= set(map(normalize_name, _get_names(row)))

    indices = [0] if options.header_row else _find_indices(rows, has_requested_names)
    indices = indices or [
        index
        for index in _find_indices(rows, _has_common_name)
        if index == 0 or _starts_table(rows[index:])
    ]
    index = indices[0] if indices else 0
    row = rows[index]
    return Header(
        line=row[0],
        names=_get_names(row),
        matching_rows=_count_matching(rows[index:]),
        title_rows=index,
        has_requested_names=has_requested_names(row),
        has_common_name=_has_common_name(row),
        is_ambiguous=not (indices or requested) and (_count_values(row) == 1 or _is_prose(row)),
    )


def _find_indices(rows: list[NumberedRow], has_names: Callable[[NumberedRow], bool]) -> list[int]:
    """Return the indices of the `rows` that satisfy `has_names` and follow at most a title."""
    indices = [
        index
        for index, row in enumerate(rows)
        if has_names(row) and (index == 0 or (_follows_title(rows, index) and not _is_prose(row)))
    ]
    # A title can itself be a column name.
    if indices[1:] and _count_values(rows[indices[0]]) == 1 and indices[1] == indices[0] + 1:
        return indices[1:] if _starts_table(rows[indices[1] :]) else indices
    return indices


def _follows_title(rows: list[NumberedRow], index: int) -> bool:
    """Return whether the rows before `index` are narrower, comments or followed by a blank line."""
    width, above = max(2, _count_values(rows[index])), rows[:index]
    wide_rows = (row for row in above if _count_values(row) >= width)
    if all(format_cell(cells[0]).startswith(_COMMENT_PREFIXES) for _, cells in wide_rows):
        return True
    last_line = above[-1][0] + sum(format_cell(cell).count("\n") for cell in above[-1][1])
    return rows[index][0] > last_line + 1


def _starts_table(rows: list[NumberedRow]) -> bool:
    """Return whether `rows[0]` has several values, and most later rows are as wide."""
    wide_count = sum(len(cells) >= len(rows[0][1]) for _, cells in rows[1:])
    return _count_values(rows[0]) > 1 and 2 * wide_count > len(rows) - 1


def _has_common_name(row: NumberedRow) -> bool:
    return any(map(_is_common_name, _get_names(row))) and not _is_prose(row)


def _is_prose(row: NumberedRow) -> bool:
    """Return whether `row` looks like one text that was split at a comma and a space."""
    names = _get_names(row)
    return any(name.startswith(" ") for name in names[1:]) and not all(map(_is_common_name, names))


def _is_common_name(name: str) -> bool:
    return _COMMON_NAME.fullmatch(name.strip()) is not None


def _is_sep_directive(row: NumberedRow) -> bool:
    """Return whether `row` is Excel's `sep=;` directive."""
    return row[0] == 1 and re.fullmatch("sep=.?", format_cell(row[1][0])) is not None


def _count_matching(rows: list[NumberedRow]) -> int:
    width = len(rows[0][1])
    return sum(len(cells) == width for _, cells in rows) if width > 1 else 0


def _count_values(row: NumberedRow) -> int:
    return sum(not is_blank(cell) for cell in row[1])


def _get_names(row: NumberedRow) -> list[str]:
    return list(map(format_cell, row[1]))
