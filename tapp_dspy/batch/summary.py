"""The totals of a run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tapp_dspy.batch.row_result import RowResult
from tapp_dspy.data.tables.cells import format_cell
from tapp_dspy.execution.journal import JobResult

PREVIEW_ROWS = 12


@dataclass
class RunSummary:
    """Totals of the whole job, including earlier runs. `seconds` covers only this run.

    Attributes:
        input_count: Rows to send to the model: those that are neither empty nor malformed.
        resumed_count: Rows that an earlier run answered.
        dropped_demos_count: Rows whose prompt lost demonstrations to fit the context window.
        has_large_integer: An answer does not fit in 64 bits.
        scored_outputs: The indices of the outputs that have a confidence in some row.
        models: The number of rows that each model answered.
        probability_sums: For batch calibration, each choice's probability summed over the rows.
        preview: The input and the answer or error of the first rows.
    """

    row_count: int = 0
    empty_count: int = 0
    input_count: int = 0
    resumed_count: int = 0
    failed_count: int = 0
    truncated_count: int = 0
    dropped_demos_count: int = 0
    fallback_count: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0
    seconds: float = 0.0
    has_large_integer: bool = False
    scored_outputs: set[int] = field(default_factory=set)
    models: Counter[str] = field(default_factory=Counter)
    probability_sums: dict[str, float] = field(default_factory=dict)
    first_error: str | None = None
    preview: list[tuple[str, str]] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        return not (self.failed_count or self.truncated_count)

    @property
    def needs_model_column(self) -> bool:
        return self.fallback_count > 0 or len(self.models) > 1

    def add_result(self, outcome: JobResult, is_resumed: bool) -> None:
        result = RowResult(**outcome.result)
        self.resumed_count += is_resumed
        self.failed_count += bool(outcome.error)
        self.truncated_count += result.cut_at is not None
        self.dropped_demos_count += result.shed > 0
        self.fallback_count += bool(result.is_fallback)
        self.input_tokens += result.input_tokens or 0
        self.cached_tokens += result.cached_tokens or 0
        self.output_tokens += result.output_tokens or 0
        self.cost += result.cost or 0
        for index, (value, confidence) in enumerate(result.outputs):
            self.has_large_integer |= isinstance(value, int) and value.bit_length() > 63
            if confidence is not None:
                self.scored_outputs.add(index)
        for choice, probability in (result.odds or {}).items():
            self.probability_sums[choice] = self.probability_sums.get(choice, 0.0) + probability
        if result.model:
            self.models[result.model] += 1

    def add_output_row(
        self, number: int, text: str, outputs: Sequence[Sequence[Any]], error: str | None
    ) -> None:
        if error and self.first_error is None:
            self.first_error = f"Row {number:,}: {error}"
        if len(self.preview) < PREVIEW_ROWS:
            values = [format_cell(value) for value, _ in outputs]
            self.preview.append((text, " | ".join(values) if any(values) else error or ""))
