"""The columns that a run adds to its input."""

from collections.abc import Sequence
from itertools import compress
from operator import itemgetter
from typing import Any

from tapp_dspy.adapters.calibration import calibrate_with_batch
from tapp_dspy.batch.row_result import RowResult
from tapp_dspy.batch.summary import RunSummary
from tapp_dspy.data.signature_file import ANSWER_FIELD, OutputConfig, SignatureConfig
from tapp_dspy.data.tables.table import Table, normalize_name
from tapp_dspy.data.tables.writers import escape_formula, reserve_name
from tapp_dspy.errors import TappError

_ARROW_TYPES = {"int": "int64", "float": "float64", "bool": "bool"}


def name_answer_columns(table: Table, config: SignatureConfig, option: str | None) -> list[str]:
    """Return a column name per output. `option` names a single output, or prefixes several."""
    names = list(config.outputs)
    if option is not None:
        if not option.strip():
            raise TappError("--answer-column needs a name.")
        names = [option] if len(names) == 1 else [f"{option}_{name}" for name in names]
    if indices := table.find_columns(*names):
        raise TappError(
            f"{table.name} already has a column {table.columns[indices[0]]!r}: "
            "name the new one with --answer-column."
        )
    return names


class AddedColumns:
    """Each output and its confidence, then the model and the error, where `summary` has any.

    Attributes:
        types: The Arrow type name of each column, or None for text.
    """

    def __init__(
        self,
        table: Table,
        config: SignatureConfig,
        answer_column: str | None,
        summary: RunSummary,
        format: str,
    ) -> None:
        self._outputs, self._summary, self._format = list(config.outputs.values()), summary, format
        answer_names = name_answer_columns(table, config, answer_column)
        used_keys = set(map(normalize_name, [*table.columns, *answer_names]))

        def name_column(name: str, prefix: str) -> str:
            candidates = [name] * (prefix == ANSWER_FIELD) + [f"{prefix}_{name}"]
            return reserve_name(candidates, used_keys)

        columns: list[tuple[str, str | None, bool]] = []
        for index, (name, output) in enumerate(zip(answer_names, self._outputs, strict=True)):
            is_scored = index in summary.scored_outputs
            columns.append((name, self._get_arrow_type(output), True))
            columns.append((name_column("confidence", name), "float64", is_scored))
        prefix = answer_column or ANSWER_FIELD
        columns.append((name_column("model", prefix), None, summary.needs_model_column))
        columns.append((name_column("error", prefix), None, not summary.is_complete))
        self._mask = [is_present for _, _, is_present in columns]
        self.names = [name for name, _, is_present in columns if is_present]
        self.types = [arrow_type for _, arrow_type, is_present in columns if is_present]

    def get_outputs(self, result: RowResult | None) -> Sequence[Sequence[Any]]:
        """Return the value and confidence of each output. `result` is None without an answer."""
        if result is None:
            return [("" if _is_text(output) else None, None) for output in self._outputs]
        if result.odds:
            probabilities = calibrate_with_batch(result.odds, self._summary.probability_sums)
            return [max(probabilities.items(), key=itemgetter(1))]
        return result.outputs

    def build_cells(
        self, outputs: Sequence[Sequence[Any]], model: str | None, error: str | None
    ) -> list[Any]:
        cells = []
        for output, (value, confidence) in zip(self._outputs, outputs, strict=True):
            cells.append(value if output.choices else self._escape(value))
            cells.append(confidence and round(confidence, 3))
        return list(compress([*cells, self._escape(model), self._escape(error)], self._mask))

    def _escape(self, value: Any) -> Any:
        return escape_formula(value, self._format) if isinstance(value, str) else value

    def _get_arrow_type(self, output: OutputConfig) -> str | None:
        overflows = output.type == "int" and self._summary.has_large_integer
        return None if output.multiple or overflows else _ARROW_TYPES.get(output.type)


def _is_text(output: OutputConfig) -> bool:
    return output.type == "str" and not (output.multiple or output.optional or output.fields)
