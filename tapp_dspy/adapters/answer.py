"""The value of one output field, with its details."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dspy.lm15 import Usage
from dspy.utils.exceptions import AdapterParseError


@dataclass(frozen=True)
class Answer:
    """One output field's value, and how it was produced.

    Attributes:
        text: The answer as the model wrote it, or the labels that scored best.
        model: The model that answered.
        probabilities: Of each label, if the back end scored them.
        truncated: The token limit ended the answer before the model did.
        shed: The number of demonstrations dropped to fit the context window.
        cost: In US dollars, if the back end's prices are known.
        confidence: The probability of the answer, if the back end scored it.
        encoder: The sentence encoder that also scored the labels, if one did.
    """

    value: Any
    text: str
    model: str
    probabilities: Mapping[str, float] = field(default_factory=dict)
    truncated: bool = False
    shed: int = 0
    usage: Usage = field(default_factory=Usage)
    cost: float | None = None
    confidence: float | None = None
    encoder: str | None = None


class CompletionParseError(AdapterParseError):
    """The model's reply is not a value of the field. `answer` has its text and details."""

    answer: Answer
