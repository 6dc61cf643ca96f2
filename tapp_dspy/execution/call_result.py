"""The journal's record of one answered call."""

from dataclasses import dataclass
from typing import Any, Self

from tapp_dspy.adapters.answer import Answer


@dataclass(frozen=True, kw_only=True)
class CallResult:
    """What every job stores of an `Answer`. The field names are journal keys, and cannot change.

    A subclass adds the answer itself, under the keys that its journal uses.

    Attributes:
        shed: The number of demonstrations dropped to fit the context window.
    """

    confidence: float | None = None
    model: str | None = None
    shed: int = 0
    input_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None

    @classmethod
    def from_answer(cls, answer: Answer, /, *others: Answer, **fields: Any) -> Self:
        """Copy the details of `answer`, and add the usage of `others` from the same prediction.

        `fields` are those of the subclass.
        """
        answers = (answer, *others)
        return cls(
            confidence=answer.confidence,
            model=" + ".join(dict.fromkeys([one.model for one in answers])),
            shed=max([one.shed for one in answers]),
            input_tokens=_sum_known([one.usage.input_tokens for one in answers]),
            cached_tokens=_sum_known([one.usage.cache_read_tokens for one in answers]),
            output_tokens=_sum_known([one.usage.output_tokens for one in answers]),
            cost=_sum_known([one.cost for one in answers]),
            **fields,
        )

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


def _sum_known[T: (int, float)](values: list[T | None]) -> T | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None
