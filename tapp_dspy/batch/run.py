"""Runs a module on each row of a table, then writes the table with the answers."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import dspy

from tapp_dspy.adapters.lm_calls import MAX_ANSWER_TOKENS
from tapp_dspy.batch.columns import AddedColumns, name_answer_columns
from tapp_dspy.batch.output_file import OutputFile
from tapp_dspy.batch.row_result import TRUNCATION_ERROR, RowResult, RowWorker
from tapp_dspy.batch.settings import get_changed_flags, get_run_settings
from tapp_dspy.batch.summary import RunSummary
from tapp_dspy.data.inputs import InputRow, read_inputs, select_input_columns
from tapp_dspy.data.signature_file import SignatureConfig
from tapp_dspy.data.tables.table import OutputTable, Table
from tapp_dspy.data.tables.writers import check_row_limits
from tapp_dspy.errors import TappError
from tapp_dspy.execution.journal import JobResult, Journal, open_journal
from tapp_dspy.execution.output_directory import SettingsChangedError
from tapp_dspy.execution.runner import (
    Job,
    ProgressCallback,
    Runner,
    check_connection,
    get_concurrency,
)
from tapp_dspy.module import TAPP


@dataclass(frozen=True)
class RunOptions:
    """Each field corresponds to the flag of the same name."""

    columns: Sequence[str] = ()
    answer_column: str | None = None
    batch_calibrate: bool = False
    limit: int | None = None


class TableRun:
    """Applies `module`, whose signature is that of `config`, to every row of `table`.

    The constructor reads the whole table, so that errors are raised before a model is loaded.
    The caller must hold `output_file.acquire()`.
    """

    def __init__(
        self,
        module: TAPP,
        config: SignatureConfig,
        table: Table,
        output_file: OutputFile,
        options: RunOptions,
    ) -> None:
        self.module, self.config, self.options = module, config, options
        self.table = table if options.limit is None else table.limit_rows(options.limit)
        self.output_file = output_file
        self.answer_names = name_answer_columns(table, config, options.answer_column)
        self.columns = select_input_columns(table, options.columns)
        first, *others = config.outputs.values()
        is_categorical = first.choices and not (others or first.multiple or first.optional)
        if options.batch_calibrate and not is_categorical:
            raise TappError("--batch-calibrate needs --choices, or one output with one label.")
        self.summary = self._validate_rows()

    def execute(self, lm: dspy.BaseLM, on_result: ProgressCallback, runner: Runner) -> RunSummary:
        """Answer the rows that have no stored result with `lm`, and write the output."""

        def record_result(outcome: JobResult, is_resumed: bool) -> None:
            self.summary.add_result(outcome, is_resumed)
            on_result(outcome, is_resumed)

        options, journal_path = self.options, self.output_file.journal_path
        max_tokens = {**lm.kwargs, **self.module.config}.get("max_tokens") or MAX_ANSWER_TOKENS
        worker = RowWorker(
            self.module, self.config.output_fields, max_tokens, options.batch_calibrate
        )
        settings = get_run_settings(self.module, self.config, lm, options.batch_calibrate)
        settings |= {"columns": list(self.columns), "limit": options.limit}
        on_change = partial(self._check_restart, lm)
        with dspy.context(lm=lm), open_journal(journal_path, settings, on_change) as journal:
            start_time = time.perf_counter()
            runner(self._build_jobs(worker, journal), journal, get_concurrency(lm), record_result)
            self.summary.seconds = time.perf_counter() - start_time
            self.table.check_unchanged()
            self.output_file.write(self._build_output(journal, max_tokens))
        if self.summary.is_complete:
            journal_path.unlink()
        return self.summary

    def _validate_rows(self) -> RunSummary:
        summary = RunSummary()
        for row in read_inputs(self.table, self.columns):
            check_row_limits(self.output_file.format, row.number, [*row.cells, row.error])
            summary.row_count += 1
            summary.input_count += bool(row.text)
            summary.failed_count += bool(row.error)
        summary.empty_count = summary.row_count - summary.input_count - summary.failed_count
        if not summary.row_count:
            raise TappError(f"{self.table.name} has no rows. {self.table.describe_columns()}")
        return summary

    def _check_restart(self, lm: dspy.BaseLM, changed: Sequence[str]) -> None:
        """Raise unless the results for the previous values of `changed` may be discarded."""
        check_connection(lm)
        if not self.output_file.overwrite:
            remedy = "restore them, choose another --output, or pass --overwrite to start again"
            directory = self.output_file.work_directory
            raise SettingsChangedError(directory, get_changed_flags(changed), remedy)

    def _build_jobs(self, worker: RowWorker, journal: Journal) -> Iterator[Job]:
        input_fields = self.config.input_fields
        for row in read_inputs(self.table, self.columns):
            if row.text:
                key, _ = _find_result(row, journal, worker.max_tokens)
                yield Job(key, partial(worker.answer_row, row.to_fields(input_fields)))

    def _build_output(self, journal: Journal, max_tokens: int) -> OutputTable:
        table, format = self.table, self.output_file.format
        added = AddedColumns(table, self.config, self.options.answer_column, self.summary, format)

        def build_row(row: InputRow) -> list[Any]:
            outcome = _find_result(row, journal, max_tokens)[1] if row.text else None
            if row.text and outcome is None:
                raise TappError(f"Row {row.number:,} has no result: run the command again.")
            result = RowResult(**outcome.result) if outcome and not outcome.error else None
            error = outcome.error if outcome else row.error
            error = TRUNCATION_ERROR if result and result.cut_at else error
            outputs = added.get_outputs(result)
            self.summary.add_output_row(row.number, row.text, outputs, error)
            model = result.model if result else None
            return [*row.cells, *added.build_cells(outputs, model, error)]

        rows = map(build_row, read_inputs(table, self.columns))
        types = dict(enumerate(added.types, len(table.columns)))
        return OutputTable([*table.columns, *added.names], rows, types, table)


def _find_result(row: InputRow, journal: Journal, max_tokens: int) -> tuple[str, JobResult | None]:
    """Return the job key of `row` and its result, skipping any truncated below `max_tokens`."""
    key = row.key
    while (stored := journal.get(key)) and stored.result.get("cut_at", max_tokens) < max_tokens:
        key += "+"
    return key, stored
