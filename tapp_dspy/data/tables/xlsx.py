"""Streaming reader and writer for Excel workbooks."""

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import date, datetime, time
from itertools import chain
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from openpyxl import Workbook, load_workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.utils.escape import unescape

from tapp_dspy.data.tables.cells import FormattedValue, format_cell, is_blank
from tapp_dspy.data.tables.header import NumberedRow, find_header
from tapp_dspy.data.tables.table import (
    TEXT_COLUMN,
    Table,
    TableRow,
    format_names,
    normalize_name,
    pad_cells,
)
from tapp_dspy.data.tables.text import SourceFile
from tapp_dspy.errors import TappError, describe_error

MAX_UNPACKED_BYTES = 1 << 30

_PLAIN_FORMAT = re.compile(r"(?P<group>#,##)?(?P<integer>0+)(?:\.(?P<decimals>0+))?(?P<percent>%)?")
# Characters that are invalid in XML, and text that looks like Excel's escape sequence.
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def read_xlsx(source: SourceFile) -> Table:
    with _open_workbook(source) as workbook:
        title = _select_sheet(source, workbook)
        width = max((len(cells) for _, cells in _read_grid(workbook[title])), default=0)
        _check_formulas(source, workbook[title])
        grid = ((line, pad_cells(cells, width)) for line, cells in _read_grid(workbook[title]))
        header = find_header(grid, source.options)
        header.check_unambiguous(source.name)
        sheet_note = f"The sheet is {title!r}." if len(workbook.worksheets) > 1 else ""

    def read_rows() -> Iterator[TableRow]:
        with _open_workbook(source) as workbook:
            for line, cells in _read_grid(workbook[title]):
                if line > header.line:
                    yield TableRow(pad_cells(cells, width))

    note = f"{sheet_note} {header.note}".strip()
    return Table(source.name, header.names, read_rows, note, header.line > 0)


def write_xlsx(path: Path, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet("Answers")
    sheet.append([_build_cell(sheet, name) for name in columns])
    for row in rows:
        sheet.append([_build_cell(sheet, cell) for cell in row])
    workbook.save(path)


@contextmanager
def _open_workbook(source: SourceFile, *, data_only: bool = True) -> Iterator[Any]:
    with source.path.open("rb") as file:
        try:
            if sum(part.file_size for part in ZipFile(file).infolist()) > MAX_UNPACKED_BYTES:
                raise TappError(f"{source.name} unpacks to over 1 GB, the limit: save it as CSV.")
            # These warnings concern saving the workbook, which is only read here.
            warnings.filterwarnings("ignore", module="openpyxl")
            with closing(load_workbook(file, read_only=True, data_only=data_only)) as workbook:
                yield workbook
        except TappError:
            raise
        except Exception as error:  # openpyxl raises arbitrary errors for a corrupt file
            cause = describe_error(error).rstrip(".")
            raise TappError(
                f"{source.name} is corrupt, password-protected or not .xlsx: {cause}."
            ) from error


def _select_sheet(source: SourceFile, workbook: Any) -> str:
    titles: list[str] = [sheet.title for sheet in workbook.worksheets]
    if (requested := source.options.sheet) is not None:
        matches = [title for title in titles if normalize_name(title) == normalize_name(requested)]
    else:
        visible = [title for title in titles if workbook[title].sheet_state == "visible"]
        options = replace(source.options, columns=source.options.columns or [TEXT_COLUMN])
        headers = {title: find_header(_read_grid(workbook[title]), options) for title in visible}
        named = [title for title in visible if headers[title].has_requested_names]
        matches = named or [title for title in visible if headers[title].names] or titles[:1]
    if len(matches) != 1:
        raise TappError(
            f"{source.name} has the sheets {format_names(titles)}: select one with --sheet."
        )
    return matches[0]


def _check_formulas(source: SourceFile, sheet: Any) -> None:
    """Raise if a formula in `sheet` has no saved value, as in a file that a library wrote."""
    with _open_workbook(source, data_only=False) as workbook:
        formula_sheet = workbook[sheet.title]
        formula_sheet.reset_dimensions()
        cells = chain.from_iterable(formula_sheet.iter_rows())
        for cell, saved in zip(cells, chain.from_iterable(sheet.iter_rows()), strict=True):
            # The type "str" with no value is a formula whose result is the empty string.
            if cell.data_type == "f" and saved.value is None and saved.data_type != "str":
                raise TappError(
                    f"{source.name}: the formula in cell {cell.coordinate} has no saved value. "
                    "Open the file in a spreadsheet program and save it."
                )


def _read_grid(sheet: Any) -> Iterator[NumberedRow]:
    """Yield the non-empty rows of `sheet`, without trailing blank cells."""
    sheet.reset_dimensions()  # some programs record a wrong size, which would hide rows
    for line, row in enumerate(sheet.iter_rows(), 1):
        cells = [_read_cell(cell) for cell in row]
        while cells and is_blank(cells[-1]):
            cells.pop()
        if cells:
            yield line, cells


def _read_cell(cell: Any) -> Any:
    value = cell.value
    if isinstance(value, str):
        return unescape(value)
    if value is None or cell.number_format == "General":
        return value
    formatted = FormattedValue(_format_number(value, cell.number_format))
    formatted.value, formatted.number_format = value, cell.number_format
    return formatted


def _format_number(value: Any, number_format: str) -> str:
    """Apply the zero padding of `number_format`, as in 007 and 1.50, without rounding."""
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    pattern = _PLAIN_FORMAT.fullmatch(number_format)
    if not pattern or type(value) not in (int, float):
        return format_cell(value)
    integer, _, decimals = f"{abs(value) * (100 if pattern['percent'] else 1):.15g}".partition(".")
    if "e" in integer + decimals:
        return format_cell(value)
    integer = f"{int(integer):,}" if pattern["group"] else integer.zfill(len(pattern["integer"]))
    number = f"{integer}.{decimals.ljust(len(pattern['decimals'] or ''), '0')}".rstrip(".")
    return f"{'-' * (value < 0)}{number}{pattern['percent'] or ''}"


def _build_cell(sheet: Any, value: Any) -> Any:
    if isinstance(value, FormattedValue):
        cell = WriteOnlyCell(sheet, value.value)
        cell.number_format = value.number_format
        return cell
    if _is_excel_value(value):
        return value
    if not (text := format_cell(value)):
        return None
    cell = WriteOnlyCell(sheet)
    # The `value` setter would turn "=..." into a formula and truncate long text.
    cell._value = _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)
    cell.data_type = "s"
    return cell


def _is_excel_value(value: Any) -> bool:
    if isinstance(value, int | float):
        return abs(value) < 1e15  # Excel keeps 15 digits, which would alter a long ID
    return isinstance(value, date) and not getattr(value, "tzinfo", None)
