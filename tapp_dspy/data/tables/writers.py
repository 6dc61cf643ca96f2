"""Table writers, selected by file extension."""

import csv
import re
from collections.abc import Iterable, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any, TextIO

from tapp_dspy.data.tables.cells import format_cell, format_json
from tapp_dspy.data.tables.readers import TABLE_FORMATS, normalize_format
from tapp_dspy.data.tables.table import OutputTable, normalize_name
from tapp_dspy.errors import TappError

MAX_XLSX_ROWS = 1_048_575  # excluding the header
MAX_XLSX_CELL_CHARS = 32_767

_FORMULA = re.compile(r"\s*[=+\-@]")
_NUMBER = re.compile(r"[-+](?:\d[\d,]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?%?")


def get_output_format(path: Path) -> str:
    format = normalize_format(path.suffix)
    if format not in TABLE_FORMATS:
        extensions = ", ".join(f".{name}" for name in TABLE_FORMATS)
        raise TappError(f"The output file name {path.name} must end in one of {extensions}.")
    return format


def write_table(path: Path, format: str, table: OutputTable) -> None:
    if format == "parquet":
        from tapp_dspy.data.tables.arrow import write_parquet

        write_parquet(path, _deduplicate_names(table.columns), table)
    elif format == "xlsx":
        from tapp_dspy.data.tables.xlsx import write_xlsx

        write_xlsx(path, table.columns, table.rows)
    else:
        # JSON input can contain lone surrogates, which UTF-8 cannot encode.
        with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            _write_text(file, format, table)


def check_row_limits(format: str, row_number: int, cells: Iterable[Any]) -> None:
    """Raise if row `row_number` or one of its `cells` exceeds the limits of `format`."""
    if format != "xlsx":
        return
    if row_number > MAX_XLSX_ROWS or any(
        len(format_cell(cell)) > MAX_XLSX_CELL_CHARS for cell in cells
    ):
        raise TappError(
            f"Row {row_number:,} does not fit in .xlsx, which holds {MAX_XLSX_ROWS:,} rows and "
            f"{MAX_XLSX_CELL_CHARS:,} characters in a cell: write .csv instead."
        )


def escape_formula(text: str, format: str) -> str:
    """Escape `text` if a spreadsheet would evaluate it. Only CSV and TSV have no string type."""
    is_formula = format in ("csv", "tsv") and _FORMULA.match(text) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text


def reserve_name(candidates: Sequence[str], used_keys: set[str]) -> str:
    """Return the first unused of `candidates`, or else the last with a number.

    `used_keys` holds normalized names, and the result is added to it.
    """
    numbered = (f"{candidates[-1]}_{number}" for number in count(2))
    name = next(n for n in chain(candidates, numbered) if normalize_name(n) not in used_keys)
    used_keys.add(normalize_name(name))
    return name


def _deduplicate_names(columns: Sequence[str]) -> list[str]:
    """Rename duplicate `columns`, which JSON and Parquet do not allow."""
    used_keys = set(map(normalize_name, columns))
    names: dict[str, None] = {}
    for index, name in enumerate(columns, 1):
        names[reserve_name([f"{name}_{index}"], used_keys) if name in names else name] = None
    return list(names)


def _write_text(file: TextIO, format: str, table: OutputTable) -> None:
    if format in ("csv", "tsv"):
        writer = csv.writer(file, delimiter="," if format == "csv" else "\t")
        writer.writerow(table.columns)
        writer.writerows(map(format_cell, row) for row in table.rows)
        return
    keys = _deduplicate_names(table.columns)
    objects = (format_json(dict(zip(keys, row, strict=True))) for row in table.rows)
    if format == "jsonl":
        file.writelines(f"{text}\n" for text in objects)
    else:
        file.write("[")
        file.writelines(f"{',' * (index > 0)}\n  {text}" for index, text in enumerate(objects))
        file.write("\n]\n")
