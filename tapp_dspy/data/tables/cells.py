"""Cell values, which keep the type that they have in the source file, and their text forms."""

import json
import math
from decimal import Decimal
from typing import Any

# The cell for a key that this JSON object does not have, as opposed to null.
MISSING: Any = object()


class NumberLiteral(str):
    """A JSON number that does not round-trip through `float`, such as 1.50."""


class FormattedValue(str):
    """The display text of a spreadsheet number or date, with its raw value and number format."""

    value: Any
    number_format: str


def format_cell(cell: Any) -> str:
    if isinstance(cell, str):
        return str(cell)
    if cell is None or cell is MISSING or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, bool | dict | list | tuple):
        return format_json(cell)
    return f"{cell:f}" if isinstance(cell, Decimal) else str(cell)


def format_json(cell: Any) -> str:
    if isinstance(cell, NumberLiteral | Decimal):
        return format_cell(cell)
    if isinstance(cell, dict):
        pairs = (f"{format_json(k)}: {format_json(v)}" for k, v in cell.items() if v is not MISSING)
        return "{" + ", ".join(pairs) + "}"
    if isinstance(cell, list | tuple):
        return "[" + ", ".join(map(format_json, cell)) + "]"
    return _encode_json(cell)


def is_blank(cell: Any) -> bool:
    return not format_cell(cell).strip()


_encode_json = json.JSONEncoder(ensure_ascii=False, default=str).encode
