"""Streaming readers for JSON and JSON Lines, which preserve number literals."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, TextIO

from tapp_dspy.data.tables.cells import MISSING, NumberLiteral, format_json
from tapp_dspy.data.tables.table import (
    DEFAULT_COLUMNS,
    MAX_COLUMNS,
    TEXT_COLUMN,
    Table,
    TableRow,
    normalize_name,
)
from tapp_dspy.data.tables.text import MAX_RECORD_CHARS, SourceFile
from tapp_dspy.errors import TappError

MAX_DEPTH = 100

_DEPTH_ERROR = f"it nests deeper than the limit of {MAX_DEPTH} levels"
_MULTILINE_JSON = re.compile(r"\s*(?:\[\s*\{|\{[\r\n])")  # an array, or an indented object
_ROWS_KEY = "data"
_NOT_SPACE = re.compile(r"\S")

ParsedRow = tuple[dict[str, Any], str | None]  # a row's fields, or its error


def read_jsonl(source: SourceFile) -> Table:
    with source.open() as file:
        if _MULTILINE_JSON.match(file.read(1000)):
            return read_json(source)

    def parse_rows() -> Iterator[ParsedRow]:
        for number, line in enumerate(map(str.strip, source.read_lines()), 1):
            try:
                if line:
                    yield _get_fields(_DECODER.decode(line)), None
            except (ValueError, RecursionError) as error:
                cause = _describe_json_error(error)
                yield {}, f"Line {number:,} is not a JSON row ({cause}): {line}"

    return _build_table(source, parse_rows)


def read_json(source: SourceFile) -> Table:
    def parse_rows() -> Iterator[ParsedRow]:
        with source.open() as file:
            for number, value in enumerate(_JsonStream(source, file).read_items(), 1):
                try:
                    yield _get_fields(value), None
                except ValueError as error:
                    if str(error) == _DEPTH_ERROR:
                        raise TappError(f"{source.name}, item {number:,}: {error}.") from error
                    yield {}, f"Item {number:,} is not a row ({error}): {format_json(value)}"

    return _build_table(source, parse_rows)


def _build_table(source: SourceFile, parse_rows: Callable[[], Iterator[ParsedRow]]) -> Table:
    """Collect the columns in a first pass, because any row can add a key."""
    columns: dict[str, None] = {}
    first_error = None
    for fields, error in parse_rows():
        columns.update(dict.fromkeys(fields))
        first_error = first_error or error
        if len(columns) > MAX_COLUMNS:
            break
    if first_error and not columns:
        raise TappError(f"{source.name} has no valid row. {first_error[:200]}")

    def read_rows() -> Iterator[TableRow]:
        for fields, error in parse_rows():
            yield TableRow([fields.get(name, MISSING) for name in columns], error)

    return Table(source.name, list(columns), read_rows)


class _JsonStream:
    """Decodes one value at a time from a buffer that slides over the file."""

    def __init__(self, source: SourceFile, file: TextIO) -> None:
        self.source, self.file = source, file
        self.buffer, self.offset, self.lines_before = "", 0, 0

    def read_items(self) -> Iterator[Any]:
        if self._consume("["):
            return self._read_array()
        values = self._read_values()
        first = list(islice(values, 2))
        if len(first) == 1 and isinstance(first[0], dict):
            return iter(_unwrap_rows(self.source, first[0]))
        return chain(first, values)

    def _read_values(self) -> Iterator[Any]:
        while self._peek():
            yield self._read_value()

    def _read_array(self) -> Iterator[Any]:
        while not self._consume("]"):
            yield self._read_value()
            if not self._consume(",") and self._peek() != "]":
                raise self._build_error("expecting ',' or ']'", self.offset)
        if self._peek():
            raise self._build_error("extra data after the list", self.offset)

    def _read_value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.offset)
            except json.JSONDecodeError as error:
                # The value may continue past the end of the buffer.
                if self._fill_buffer():
                    continue
                cause = _describe_json_error(error)
                if len(self.buffer) >= MAX_RECORD_CHARS:
                    cause += f", or one value has {MAX_RECORD_CHARS:,} characters"
                raise self._build_error(cause, error.pos) from error
            except (ValueError, RecursionError) as error:
                raise self._build_error(_describe_json_error(error), self.offset) from error
            self.offset = end
            return value

    def _consume(self, token: str) -> bool:
        is_next = self._peek() == token
        self.offset += is_next
        return is_next

    def _peek(self) -> str:
        while not (match := _NOT_SPACE.search(self.buffer, self.offset)):
            self.offset = len(self.buffer)
            if not self._fill_buffer():
                return ""
        self.offset = match.start()
        return match[0]

    def _fill_buffer(self) -> bool:
        remaining = len(self.buffer) - self.offset
        chunk = self.file.read(min(max(remaining, 1 << 16), MAX_RECORD_CHARS - remaining))
        if chunk:
            self.lines_before += self.buffer.count("\n", 0, self.offset)
            self.buffer, self.offset = self.buffer[self.offset :] + chunk, 0
        return bool(chunk)

    def _build_error(self, cause: str, position: int) -> TappError:
        line = self.lines_before + self.buffer.count("\n", 0, position) + 1
        message = f"{self.source.name} cannot be read as JSON at line {line:,}: {cause}."
        is_inferred = not (self.source.options.format or "json" in self.source.name.lower())
        return TappError(message + " For plain lines, pass --format txt." * is_inferred)


def _unwrap_rows(source: SourceFile, document: dict[str, Any]) -> list[Any]:
    """Return the rows of a file that is one object: `document` itself, or a list inside it."""
    scalars = [value for value in document.values() if not isinstance(value, list | dict)]
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    tables = {
        key: rows
        for key, rows in lists.items()
        if isinstance(rows[0], dict) or key == _ROWS_KEY or len(document) == 1
    }
    has_input = _has_input_columns(source, document)
    if scalars and has_input:
        if _ROWS_KEY in tables and _has_input_columns(source, tables[_ROWS_KEY][0]):
            raise TappError(
                f"{source.name} may be one row, or hold its rows in `{_ROWS_KEY}`: save it as a "
                "list of rows, or pass --format jsonl if its line is one row."
            )
        return [document]
    if _ROWS_KEY in tables:
        return tables[_ROWS_KEY]
    # Text beside the list may be the input, unless --column names something else.
    if not source.options.columns and any(type(value) is str for value in scalars):
        return [document]
    if len(tables) == 1 and (len(document) == 1 or not has_input):
        return next(iter(tables.values()))
    if tables or not scalars:
        raise TappError(
            f"{source.name} is not one list of rows: save it as [{{...}}, {{...}}], "
            "which pandas calls orient='records'."
        )
    return [document]


def _has_input_columns(source: SourceFile, row: Any) -> bool:
    names = set(map(normalize_name, row)) if isinstance(row, dict) else set()
    requested = set(map(normalize_name, source.options.columns))
    return requested <= names if requested else not names.isdisjoint(DEFAULT_COLUMNS)


def _get_fields(value: Any) -> dict[str, Any]:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [part for part in level if isinstance(part, dict | list)]
        if not nested:
            break
        level = [x for part in nested for x in (part.values() if isinstance(part, dict) else part)]
    else:
        raise ValueError(_DEPTH_ERROR)
    if type(value) is str:
        return {TEXT_COLUMN: value}
    if not isinstance(value, dict):
        raise ValueError("it is neither an object nor a string")
    return value


def _describe_json_error(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return error.msg.removesuffix(" at").removesuffix(" starting").lower()
    return _DEPTH_ERROR if isinstance(error, RecursionError) else str(error)


def _parse_float(text: str) -> float | NumberLiteral:
    return float(text) if repr(float(text)) == text else NumberLiteral(text)


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("an object has the same key twice")
    return fields


_DECODER = json.JSONDecoder(parse_float=_parse_float, object_pairs_hook=_build_object, strict=False)
