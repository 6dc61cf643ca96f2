"""The job that answers one row, and its record in the journal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dspy
from pydantic_core import to_jsonable_python

from tapp_dspy.backends.bridge import get_backend
from tapp_dspy.execution.call_result import CallResult
from tapp_dspy.module import TAPP

TRUNCATION_ERROR = "The token limit truncated this answer: raise --max-tokens."


@dataclass(frozen=True, kw_only=True)
class RowResult(CallResult):
    """The journal's record of one row. The field names are journal keys.

    Attributes:
        answer: The value of the last output, to which `confidence` and `odds` also refer.
        earlier_outputs: The value and confidence of each other output, in order.
        odds: The choice probabilities, for batch calibration.
        cut_at: The token limit, if it truncated an output.
        is_fallback: True if a model other than the first choice answered.
    """

    answer: Any = None
    earlier_outputs: Sequence[Sequence[Any]] | None = None
    odds: Mapping[str, float] | None = None
    cut_at: int | None = None
    is_fallback: bool | None = None

    @property
    def outputs(self) -> list[Sequence[Any]]:
        """The value and confidence of every output."""
        return [*(self.earlier_outputs or ()), (self.answer, self.confidence)]


@dataclass(frozen=True)
class RowWorker:
    """Answers rows with `module` and the LM of the DSPy context. It is picklable, for Ray."""

    module: TAPP
    output_fields: Sequence[str]
    max_tokens: int
    keep_probabilities: bool

    async def answer_row(self, inputs: Mapping[str, str | None]) -> dict[str, Any]:
        prediction = await self.module.acall(**inputs)
        answers = [prediction.get_details(name) for name in self.output_fields]
        *earlier, last = answers
        if self.keep_probabilities and not last.probabilities:
            raise dspy.LMUnsupportedFeatureError("--batch-calibrate needs a back end that scores.")
        backend = get_backend(dspy.settings.lm)
        return RowResult.from_answer(
            last,
            *earlier,
            answer=to_jsonable_python(last.value),
            earlier_outputs=[(to_jsonable_python(a.value), a.confidence) for a in earlier] or None,
            odds=last.probabilities if self.keep_probabilities else None,
            cut_at=self.max_tokens if any(answer.truncated for answer in answers) else None,
            is_fallback=any(backend and backend.is_fallback(a.model) for a in answers) or None,
        ).to_dict()
