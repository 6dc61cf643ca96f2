"""The CSV and TSV reader."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tapp_dspy.data.tables.header import Header, NumberedRow, find_header
from tapp_dspy.data.tables.table import Table, TableRow, pad_cells
from tapp_dspy.data.tables.text import MAX_RECORD_CHARS, SourceFile
from tapp_dspy.errors import TappError

# For single-column files, in which Excel leaves commas unquoted in many locales.
_NO_DELIMITER = "\uffff"

csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))


@dataclass(frozen=True)
class _CsvReader:
    source: SourceFile
    delimiter: str
    has_spaces: bool = False  # a space follows each delimiter

    def read_grid(self, *, strict: bool) -> Iterator[NumberedRow]:
        reader = csv.reader(
            self.source.read_lines(),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_NONE if self.source.options.literal_quotes else csv.QUOTE_MINIMAL,
            skipinitialspace=self.has_spaces,
            strict=strict,
        )
        start = 1
        try:
            for cells in reader:
                yield start, cells
                start = reader.line_num + 1
        except csv.Error as error:
            if "field limit" in str(error):
                raise self.source.build_size_error(f"the cell at line {start:,}") from error
            # The end of this row is unknown, so the whole file is rejected.
            raise TappError(
                f"{self.source.name}: a quotation mark on line {start:,} opens a cell and does not "
                "close it. Fix it, or pass --literal-quotes if quotes in this file are text."
            ) from error

    def read_header(self) -> Header:
        return find_header(self.read_grid(strict=False), self.source.options)

    def read_rows(self, header: Header) -> Iterator[TableRow]:
        width = len(header.names)
        for line, cells in self.read_grid(strict=True):
            if self.source.options.literal_quotes is None:
                self._check_quoting(line, cells, width)
            is_empty_cell = width == 1 and cells == [""]  # written "", unlike a blank line
            if line <= header.line or not (is_empty_cell or any(map(str.strip, cells))):
                continue
            if header.title_rows and cells == ["```"]:  # the end of a Markdown code block
                continue
            error = None
            # Empty extra cells are padding, unless an unquoted ", " in a text has pushed them out.
            has_split_text = any(cell[:1] == " " and cell.strip() for cell in cells[1:])
            if any(map(str.strip, cells[width:])) or (cells[width:] and has_split_text):
                error = (
                    f"Line {line:,} has {len(cells)} cells and the header has {width}: "
                    f"{self.delimiter.join(cells)}"
                )
            yield TableRow(pad_cells(cells, width), error)

    def _check_quoting(self, line: int, cells: Sequence[str], width: int) -> None:
        """Raise if one of `cells` may be several rows between two stray quotation marks."""
        for cell in cells:
            if ("\n" in cell or "\r" in cell) and self._may_span_rows(cell, width):
                raise TappError(
                    f"{self.source.name}: a quoted cell in line {line:,} contains lines that look "
                    "like rows. Pass --literal-quotes if quotation marks in this file are text, "
                    "or --no-literal-quotes if the cell does span several lines."
                )

    def _may_span_rows(self, cell: str, width: int) -> bool:
        if width == 1:  # there are no delimiters to count, but 15" is a likely stray mark
            return cell[-1].isdigit()
        delimiter_count = cell.count(self.delimiter)
        if self.delimiter in ",;" and not self.has_spaces:  # before a space, it is punctuation
            delimiter_count -= cell.count(f"{self.delimiter} ")
        # Each row that the cell absorbed would have added `width - 1` delimiters.
        return 2 * delimiter_count > len(re.findall(r"[\r\n]+", cell)) * (width - 1)


def read_delimited(source: SourceFile, default_delimiter: str) -> Table:
    explicit = _parse_delimiter(source.options.delimiter)
    candidates = dict.fromkeys(explicit or default_delimiter + ",;\t|")
    headers = {delimiter: _CsvReader(source, delimiter).read_header() for delimiter in candidates}
    delimiter = max(headers, key=lambda candidate: _rank_header(headers[candidate]))
    reader, header = _CsvReader(source, delimiter), headers[delimiter]
    header.check_unambiguous(source.name)
    if len(header.names) == 1 and not explicit:
        reader = replace(reader, delimiter=_NO_DELIMITER)
    elif header.names[1:] and all(name.startswith(" ") for name in header.names[1:]):
        reader = replace(reader, has_spaces=True)
        header = reader.read_header()
    read_rows = partial(reader.read_rows, header)
    return Table(source.name, header.names, read_rows, header.note, header.line > 0)


def _rank_header(header: Header) -> tuple[bool, bool, bool, int]:
    """The right delimiter yields the requested or common names, and the most uniform rows."""
    count = header.matching_rows
    return header.has_requested_names, header.has_common_name, not header.is_ambiguous, count


def _parse_delimiter(option: str | None) -> str | None:
    delimiter = "\t" if option in ("tab", r"\t") else option
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise TappError(f"--delimiter takes one character or 'tab', not {option!r}.")
    return delimiter
