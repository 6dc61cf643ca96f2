"""`tapp run`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from tapp_dspy.cli.common import options, reading
from tapp_dspy.cli.common.console import EXIT_FAILURE, print_stderr, print_stdout
from tapp_dspy.cli.common.progress import show_progress
from tapp_dspy.cli.common.run_summary import format_summary, print_preview
from tapp_dspy.cli.common.workers import Ray, Workers, open_model_and_runner
from tapp_dspy.errors import TappError

if TYPE_CHECKING:
    import dspy

    from tapp_dspy.batch.output_file import OutputFile
    from tapp_dspy.data.signature_file import SignatureConfig
    from tapp_dspy.data.tables.table import ReadOptions

STANDARD_STREAM = "-"


def run(
    file: Annotated[
        str,
        Argument(
            help="CSV, TSV, JSON, JSONL, Parquet, xlsx or plain lines; - for standard input; "
            "a saved data set's directory, or hf:<id>."
        ),
    ],
    output: Annotated[
        str,
        Option(metavar="FILE", help=".csv, .tsv, .json, .jsonl, .parquet or .xlsx; - prints CSV."),
    ],
    instruction: Annotated[
        str | None, Option(metavar="TEXT", help="The instruction for every row.")
    ] = None,
    column: Annotated[
        list[str] | None, Option(metavar="NAME", help="The column to read. Repeat it for several.")
    ] = None,
    choices: options.Choices = None,
    signature: options.SignatureFile = None,
    examples: Annotated[
        str | None, Option(metavar="FILE", help="A table of labelled rows to show the model.")
    ] = None,
    label_column: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="The labels in --examples.  [default: the output's name]"),
    ] = None,
    limit: Annotated[
        int | None, Option(metavar="N", min=1, help="Answer and write only the first N rows.")
    ] = None,
    model: options.Model = None,
    prefix: options.PrefixFile = None,
    template: options.Template = None,
    calibrate: options.Calibrate = True,
    batch_calibrate: Annotated[
        bool,
        Option("--batch-calibrate", help="Assume that the choices are equally common in the file."),
    ] = False,
    max_tokens: options.MaxTokens = None,
    answer_column: Annotated[
        str | None,
        Option(metavar="NAME", help="The column to add, or a prefix for several outputs."),
    ] = None,
    overwrite: Annotated[
        bool,
        Option("--overwrite", help="Replace an existing output, or results from other settings."),
    ] = False,
    ray: Ray = None,
    workers: Workers = None,
    format: reading.Format = None,
    encoding: reading.Encoding = None,
    delimiter: reading.Delimiter = None,
    header_row: reading.HeaderRow = None,
    literal_quotes: reading.LiteralQuotes = None,
    sheet: reading.Sheet = None,
    split: reading.Split = None,
) -> None:
    """Answer every row of a file. If it stops, the same command resumes.

    \b
    tapp run examples/tickets.csv --column ticket --output teams.csv \\
      --instruction "Which team should handle the ticket?" --choices billing,shipping,technical
    """
    from tapp_dspy.adapters.field_request import mute_truncation_warnings
    from tapp_dspy.batch.run import RunOptions, TableRun
    from tapp_dspy.data.tables.readers import open_table
    from tapp_dspy.data.tables.table import ReadOptions

    config = options.read_signature(signature, instruction, choices)
    module = options.build_module(
        config, prefix, template=template, calibrate=calibrate, max_tokens=max_tokens
    )
    columns = column or config.inputs
    if len(config.inputs) > 1 and len(columns) != len(config.inputs):
        raise TappError(f"Pass one --column per input of {signature}: {', '.join(config.inputs)}.")
    if label_column and examples is None:
        raise TappError("--label-column needs --examples.")
    read_options = ReadOptions(
        columns, format, encoding, delimiter, header_row, literal_quotes, sheet, split
    )
    table = open_table(file, read_options)
    run_options = RunOptions(columns, answer_column, batch_calibrate, limit)
    input_paths = ["/dev/stdin" if file == STANDARD_STREAM else file, examples, signature, prefix]
    with (
        _open_output(output, overwrite) as output_file,
        output_file.acquire(filter(None, input_paths)),
    ):
        table_run = TableRun(module, config, table, output_file, run_options)
        if examples is not None:
            names = list(table_run.columns), label_column or list(config.outputs)
            module.demos = _read_examples(examples, config, *names, read_options)
        if table.note:
            print_stderr(f"{table.name}: {table.note}")
        mute_truncation_warnings()
        with (
            open_model_and_runner(model, ray, workers) as (lm, runner),
            _print_resume_hint(output),
            show_progress(table_run.summary.input_count) as on_result,
        ):
            summary = table_run.execute(lm, on_result, runner)
    if sys.stdout.isatty() and output != STANDARD_STREAM:
        print_preview(summary, ", ".join(table_run.columns), " | ".join(table_run.answer_names))
    for line in format_summary(summary, "standard output" if output == STANDARD_STREAM else output):
        print_stderr(line)
    if not summary.is_complete:
        if output != STANDARD_STREAM:
            print_stderr("See the error column. Run the command again to retry only those rows.")
        raise Exit(EXIT_FAILURE)


def _read_examples(
    path: str,
    config: SignatureConfig,
    input_columns: Sequence[str],
    label_columns: Sequence[str],
    input_options: ReadOptions,
) -> list[dspy.Example]:
    from tapp_dspy.data.examples import read_examples
    from tapp_dspy.data.tables.readers import open_table

    if len(label_columns) != len(config.outputs):
        raise TappError(f"Pass one --label-column per output: {', '.join(config.outputs)}.")
    columns = [*input_columns, *label_columns]
    read_options = replace(input_options, columns=columns, format=None, header_row=None)
    table = open_table(path, read_options)
    if missing := [name for name in label_columns if not table.find_columns(name)]:
        hint = f"name the labels with --label-column. {table.describe_columns()}"
        raise TappError(f"{path} has no column {missing[0]!r}: {hint}")
    return read_examples(table, config, input_columns, label_columns)


@contextmanager
def _open_output(output: str, overwrite: bool) -> Iterator[OutputFile]:
    from tapp_dspy.batch.output_file import OutputFile

    if output != STANDARD_STREAM:
        yield OutputFile(Path(output).expanduser(), overwrite)
        return
    if sys.__stdout__ is None:
        raise TappError("--output - needs standard output, which is closed.")
    with TemporaryDirectory() as directory:
        path = Path(directory, "output.csv")
        yield OutputFile(path)
        _print_file(path)


def _print_file(path: Path) -> None:
    with path.open("rb") as lines:
        if not sys.stdout.isatty():
            sys.stdout.buffer.writelines(lines)
            return
        for line in lines:
            print_stdout(line.decode().rstrip("\r\n"))


@contextmanager
def _print_resume_hint(output: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt, OSError:
        if output != STANDARD_STREAM:
            print_stderr("Stopped. Finished rows are kept, and the same command resumes.")
        raise
