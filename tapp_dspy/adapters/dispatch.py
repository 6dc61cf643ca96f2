"""Decides, from a field's type and what the back end can do, whether to score or to generate."""

from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter

from tapp_dspy.adapters import scoring
from tapp_dspy.adapters.answer import Answer
from tapp_dspy.adapters.choice_inference import meets_probability_threshold
from tapp_dspy.adapters.config import AdapterConfig
from tapp_dspy.adapters.decisions import DecisionParser
from tapp_dspy.adapters.field_parsers import (
    ChoiceParser,
    JsonParser,
    MultiLabelParser,
    OptionalParser,
)
from tapp_dspy.adapters.field_request import FieldRequest
from tapp_dspy.adapters.generation import Parse, generate_answer, read_response
from tapp_dspy.adapters.lm_calls import CallGenerator, format_continuations
from tapp_dspy.adapters.schemas import build_schema
from tapp_dspy.backends.base import get_scores
from tapp_dspy.utils.dspy_compat import decode_decision, evidence_type
from tapp_dspy.utils.text import normalize_labels


def answer_field(
    request: FieldRequest, config: AdapterConfig, parse: Parse
) -> CallGenerator[Answer]:
    """Return the answer for the field of `request`. `parse` is the adapter's."""
    answer = None
    match request.spec.parser:
        case DecisionParser() as parser:
            return (yield from _decide(request, parser, config, parse))
        case ChoiceParser() as parser:
            return (yield from _choose(request, parser, config, parse))
        case _ if not request.always_scores:
            pass
        case MultiLabelParser() as parser:
            answer = yield from scoring.select_labels(request, parser, config)
        case OptionalParser() as parser:
            return (yield from _extract_optional(request, parser, parse))
        case _ if config.read_choices:
            answer = yield from _choose_inferred(request, config)
    return _validate(request, answer) if answer else (yield from generate_answer(request, parse))


def _choose(
    request: FieldRequest, parser: ChoiceParser, config: AdapterConfig, parse: Parse
) -> CallGenerator[Answer]:
    call, response = yield from request.send(format_continuations(parser.values))
    if not (scores := get_scores(response)):
        return read_response(request, parse, call, response)
    return _validate(request, (yield from scoring.select_label(request, parser, scores, config)))


def _choose_inferred(request: FieldRequest, config: AdapterConfig) -> CallGenerator[Answer | None]:
    """Return None unless the model would answer with a choice that the instruction offers."""
    choices = request.spec.inferred_choices
    shown = normalize_labels(answer for _, answer in request.prompt.shots)
    if not choices or not shown <= normalize_labels(choices):
        return None
    scores = yield from request.score(format_continuations(choices))
    parser = ChoiceParser({choice: choice for choice in choices})
    answer = yield from scoring.select_label(request, parser, scores, config)
    return answer if meets_probability_threshold(scores, choices.index(answer.text)) else None


def _extract_optional(
    request: FieldRequest, parser: OptionalParser, parse: Parse
) -> CallGenerator[Answer]:
    """Make the model give its best value, and then score that value against None."""
    request.spec = replace(request.spec, schema=parser.build_schema(nullable=False))
    answer = yield from generate_answer(request, parse)
    if answer.value is None:
        return answer
    return (yield from scoring.select_value_or_none(request, parser, answer))


def _decide(
    request: FieldRequest, parser: DecisionParser, config: AdapterConfig, parse: Parse
) -> CallGenerator[Answer]:
    """DSPy applies the field's threshold, cuts or weights to the probabilities."""
    answer = yield from _choose(request, parser, config, parse)
    if answer.probabilities:
        evidence = parser.build_evidence(answer.probabilities)
    elif parser.needs_evidence:
        evidence = yield from _generate_evidence(request, parser, parse)
    else:
        return answer
    value = decode_decision(parser.state, request.spec.name, evidence)
    text, probabilities = parser.format_value(value), answer.probabilities
    return request.build_answer(
        value, text, probabilities=probabilities, confidence=probabilities.get(text)
    )


def _generate_evidence(
    request: FieldRequest, parser: DecisionParser, parse: Parse
) -> CallGenerator[Any]:
    """Where probabilities cannot be measured, the model writes them, as it does for DSPy."""
    validator: TypeAdapter[Any] = TypeAdapter(evidence_type(parser.decision_type))
    json_parser = JsonParser(schema := build_schema(validator))
    request.spec = replace(request.spec, parser=json_parser, validator=validator, schema=schema)
    options = ", ".join(f'"{value}" is "{label}"' for label, value in parser.values.items())
    hint = f"Do not pick one, but give probabilities ({options}). {json_parser.format_hint('')}"
    definition = f"{request.prompt.definition} {hint}"
    request.prompt = replace(request.prompt, demos=(), shots=(), definition=definition, choices=())
    return (yield from generate_answer(request, parse)).value


def _validate(request: FieldRequest, answer: Answer) -> Answer:
    try:
        return replace(answer, value=request.spec.validate(answer.value))
    except ValueError as error:
        raise request.build_parse_error(answer.text, answer, error) from error
