"""Batched reading and writing of Parquet files and `datasets` data sets."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tapp_dspy.data.tables.cells import MISSING, format_cell
from tapp_dspy.data.tables.table import HUB_PREFIX, OutputTable, Table, TableRow, format_names
from tapp_dspy.data.tables.text import SourceFile
from tapp_dspy.errors import TappError, describe_error

BATCH_ROWS = 4096


def read_parquet(source: SourceFile) -> Table:
    def read_batches() -> Iterator[Any]:
        with _open_parquet(source) as file:
            yield from file.iter_batches(BATCH_ROWS, use_threads=False)

    with _open_parquet(source) as file:
        return _build_table(source.name, file.schema_arrow, read_batches)


def read_dataset(name: str, split: str | None) -> Table:
    """Read `split` of `name`: `hf:<id>[:<config>]`, or a directory from `save_to_disk`."""
    from datasets import ClassLabel

    dataset = _select_split(name, _load_dataset(name), split)
    schema, labels = dataset.features.arrow_schema.remove_metadata(), {}
    for index, (column, feature) in enumerate(dataset.features.items()):
        if isinstance(feature, ClassLabel):
            labels[index] = dict(enumerate(feature.names))
            schema = schema.set(index, pa.field(column, pa.string()))

    def read_batches() -> Iterator[Any]:
        for batch in dataset.with_format("arrow").iter(BATCH_ROWS):
            arrays = batch.select(schema.names).columns
            for index, names in labels.items():
                arrays[index] = pa.array(map(names.get, arrays[index].to_pylist()), pa.string())
            yield from pa.table(arrays, schema=schema).to_batches()

    return _build_table(name, schema, read_batches)


def write_parquet(path: Path, names: Sequence[str], table: OutputTable) -> None:
    """Write `table` with the column `names`. The columns of an Arrow source are copied as is."""
    source = table.source
    chunks: Iterator[tuple[Sequence[Any], Sequence[Sequence[Any]]]]  # copied arrays, and rows
    if source is None or source.read_batches is None:
        schema = pa.schema([])
        chunks = (([], rows) for rows in batched(table.rows, BATCH_ROWS))
    else:
        schema, remaining = source.schema, iter(table.rows)
        chunks = ((b.columns, tuple(islice(remaining, b.num_rows))) for b in source.read_batches())
    copied_count = len(schema)
    fields = [field.with_name(name) for field, name in zip(schema, names, strict=False)]
    types = [table.types.get(index) for index in range(copied_count, len(names))]
    fields += map(pa.field, names[copied_count:], [type or pa.string() for type in types])
    schema = pa.schema(fields, metadata=schema.metadata)
    with pq.ParquetWriter(path, schema) as writer:
        for copied, rows in chunks:
            added = (
                _build_array([row[index] for row in rows], arrow_type)
                for index, arrow_type in enumerate(types, copied_count)
            )
            writer.write_batch(pa.record_batch([*copied, *added], schema=schema))


def _build_table(name: str, schema: Any, read_batches: Callable[[], Iterator[Any]]) -> Table:
    def read_rows() -> Iterator[TableRow]:
        for batch in read_batches():
            try:
                columns = [column.to_pylist() for column in batch.columns]
            except (pa.ArrowException, OverflowError, ValueError) as error:
                cause = describe_error(error)
                raise TappError(f"{name} has a value that cannot be read: {cause}") from error
            yield from (TableRow(list(cells)) for cells in zip(*columns, strict=True))

    return Table(name, schema.names, read_rows, schema=schema, read_batches=read_batches)


def _build_array(cells: Sequence[Any], arrow_type: Any) -> Any:
    if arrow_type is not None:
        return pa.array(cells, arrow_type)
    texts = [
        None
        if cell is None or cell is MISSING
        else format_cell(cell).encode(errors="backslashreplace")
        for cell in cells
    ]
    return pa.array(texts, pa.string())


@contextmanager
def _open_parquet(source: SourceFile) -> Iterator[Any]:
    with source.path.open("rb") as file:
        try:
            # Without a buffer size, a whole row group is read at once.
            yield pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        except (pa.ArrowException, OSError, OverflowError) as error:
            raise TappError(
                f"{source.name} cannot be read as Parquet: {describe_error(error)}"
            ) from error


def _load_dataset(name: str) -> Any:
    import datasets

    try:
        if not name.startswith(HUB_PREFIX):
            return datasets.load_from_disk(name)
        path, _, config = name.removeprefix(HUB_PREFIX).partition(":")
        return datasets.load_dataset(path, config or None)
    except Exception as error:  # each `datasets` loader raises its own error types
        raise TappError(f"{name} cannot be read as a data set: {describe_error(error)}") from error


def _select_split(name: str, loaded: Any, split: str | None) -> Any:
    if not isinstance(loaded, dict):
        return loaded
    if split is None and len(loaded) == 1:
        (split,) = loaded
    if split not in loaded:
        splits = format_names(map(str, loaded))
        raise TappError(f"{name} has the splits {splits}: select one with --split.")
    return loaded[split]
