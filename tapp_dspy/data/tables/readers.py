"""`open_table`: selects the reader for a source."""

import atexit
import hashlib
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import BinaryIO, TextIO

from tapp_dspy.data.tables.delimited import read_delimited
from tapp_dspy.data.tables.json_rows import read_json, read_jsonl
from tapp_dspy.data.tables.table import HUB_PREFIX, ReadOptions, Table
from tapp_dspy.data.tables.text import SourceFile, read_plain_lines
from tapp_dspy.errors import TappError

STDIN = "-"
TABLE_FORMATS = ("csv", "tsv", "json", "jsonl", "parquet", "xlsx")

_FORMAT_ALIASES = {"ndjson": "jsonl", "tab": "tsv", "pq": "parquet", "xlsm": "xlsx", "lines": "txt"}
_JSON_START = re.compile(r'\s*(?:\[\s*[{"]|\{\s*")')


def open_table(source: str | Path, options: ReadOptions | None = None) -> Table:
    """Open `source`: a file, `-` for stdin, a data set directory or `hf:<id>[:<config>]`."""
    name, options = str(source), options or ReadOptions()
    if name.startswith(HUB_PREFIX) or Path(name).is_dir():
        from tapp_dspy.data.tables.arrow import read_dataset

        return read_dataset(name, options.split)
    file = _open_source(name, options)
    digest = hash_file(file.path)
    return replace(_read_file(file), has_changed=lambda: hash_file(file.path) != digest)


def get_stdin() -> TextIO:
    if sys.stdin is None:
        raise TappError("Standard input is closed.")
    return sys.stdin


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_file(file: SourceFile) -> Table:
    match normalize_format(file.options.format or _infer_format(file)):
        case "csv":
            return read_delimited(file, ",")
        case "tsv":
            return read_delimited(file, "\t")
        case "json":
            return read_json(file)
        case "jsonl":
            return read_jsonl(file)
        case "txt":
            return read_plain_lines(file)
        case "parquet":
            from tapp_dspy.data.tables.arrow import read_parquet

            return read_parquet(file)
        case "xlsx":
            from tapp_dspy.data.tables.xlsx import read_xlsx

            return read_xlsx(file)
        case format:
            raise TappError(
                f"{file.name}: {format} is not a supported format. Save the file as one of "
                f"{', '.join(TABLE_FORMATS)} or txt, or pass --format if it is one already."
            )


def normalize_format(suffix: str) -> str:
    name = suffix.lower().removeprefix(".")
    return _FORMAT_ALIASES.get(name, name)


def _open_source(name: str, options: ReadOptions) -> SourceFile:
    if name == STDIN:
        return SourceFile("Standard input", _spool_pipe(get_stdin().buffer), options)
    path = Path(name)
    if path.is_file():
        return SourceFile(name, path, options)
    with path.open("rb") as pipe:
        return SourceFile(name, _spool_pipe(pipe), options)


def _spool_pipe(pipe: BinaryIO) -> Path:
    """Copy `pipe` to a temporary file, because a run reads its input several times."""
    with NamedTemporaryFile(prefix="tapp-", delete=False) as copy:
        atexit.register(Path(copy.name).unlink, missing_ok=True)
        shutil.copyfileobj(pipe, copy)
    return Path(copy.name)


def _infer_format(source: SourceFile) -> str:
    suffix = Path(source.name).suffix
    if suffix.lower() not in ("", ".txt"):
        return suffix
    with source.open() as file:
        if _JSON_START.match(file.read(1000)):
            return "json"
    options = source.options
    return "csv" if options.columns or options.delimiter or options.header_row else "txt"
