"""DSPy's decision types (`Choice`, `Noul` and `Score`) as categorical outputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dspy.experimental import Noul, Score

from tapp_dspy.adapters.field_parsers import ChoiceParser
from tapp_dspy.adapters.field_types import add_descriptions, get_field_parser
from tapp_dspy.adapters.values import format_as_text

_MAX_WORDS_IN_LEVEL = 3


@dataclass(frozen=True)
class DecisionParser(ChoiceParser):
    """`values` are a Noul's bools, a Choice's options, or a Score's level indices.

    Attributes:
        state: DSPy's `DecisionState` for the signature, which has the thresholds.
        needs_evidence: The value cannot be built from a label alone.
    """

    decision_type: Any = None
    state: Any = None
    needs_evidence: bool = False

    def format_value(self, value: Any) -> str:
        """`value` may be a plain value, a decision, or the dict that a decision is saved as."""
        fields = dict(value) if isinstance(value, dict | self.decision_type) else {"value": value}
        value = fields["value"] if fields.get("level") is None else fields["level"]
        return super().format_value(round(value) if isinstance(value, float) else value)

    def build_evidence(self, probabilities: Mapping[str, float]) -> dict[str, Any]:
        """Return the `probabilities` of the labels in the form that DSPy decodes."""
        by_value = {str(self.values[label]): min(p, 1.0) for label, p in probabilities.items()}
        if issubclass(self.decision_type, Noul):
            return {"noul": by_value["True"]}
        return {"probabilities": by_value, "confidence": max(by_value.values())}


def build_decision_parser(
    state: Any, name: str, instruction: str, *, is_configured: bool
) -> DecisionParser:
    """Return the parser for the output `name` of `state`. `is_configured`: it has overrides."""
    decision_type, criteria = state.types[name], state.get_criteria(name)
    if issubclass(decision_type, Score):
        parser = _build_level_parser([" ".join(format_as_text(one).split()) for one in criteria])
    else:
        plain = get_field_parser(decision_type.model_fields["value"].annotation, instruction)
        assert isinstance(plain, ChoiceParser)  # the value is a bool or a Literal
        parser = add_descriptions(plain, criteria or {})
    needs_evidence = is_configured or state.signature.fields[name].annotation is decision_type
    labels = parser.values, parser.synonyms, parser.descriptions
    return DecisionParser(*labels, decision_type, state, needs_evidence)


def _build_level_parser(levels: list[str]) -> ChoiceParser:
    """Short `levels` are their own labels. Others are numbered, and described."""
    are_short = all(0 < len(level.split()) <= _MAX_WORDS_IN_LEVEL for level in levels)
    if are_short and len(set(levels)) == len(levels):
        return ChoiceParser({level: index for index, level in enumerate(levels)})
    values = {str(index): index for index in range(len(levels))}
    return ChoiceParser(values, descriptions=dict(zip(values, levels, strict=True)))
