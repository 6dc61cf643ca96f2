"""Answers that are picked by the model's probabilities: one label, several labels, or none."""

import math
import random
from collections.abc import Mapping, Sequence

from tapp_dspy.adapters.answer import Answer
from tapp_dspy.adapters.calibration import calibrate_scores, softmax
from tapp_dspy.adapters.config import AdapterConfig
from tapp_dspy.adapters.encoder import submit_similarities
from tapp_dspy.adapters.field_parsers import (
    NONE_LABEL,
    ChoiceParser,
    MultiLabelParser,
    OptionalParser,
)
from tapp_dspy.adapters.field_request import FieldRequest
from tapp_dspy.adapters.lm_calls import CallGenerator, SharedCall, format_continuations
from tapp_dspy.utils.json_schema import Schema

_MIN_PROBABILITY = 1e-9
_SCORED_WORD_COUNT, _MIN_VALUE_SHARE = 3, 0.1
# Fitted on the tuning half of evals/quality/jobs.py.
_ENCODER_WEIGHT, _NEUTRAL_SIMILARITY = 8.0, 0.25
_LABEL_THRESHOLD, _MIN_NEXT_SHARE = 0.27, 0.7


def select_label(
    request: FieldRequest, parser: ChoiceParser, scores: list[float], config: AdapterConfig
) -> CallGenerator[Answer]:
    """Return the label of `parser` with the best of `scores`, or above temperature 0 a sample."""
    labels = tuple(parser.values)
    if config.calibrate:
        # None is the right answer to an input with no content, which so measures no bias.
        values = [*parser.values.values()]
        none_index = values.index(None) if None in values and len(values) > 1 else None
        scores = yield from _calibrate(request, format_continuations(labels), scores, none_index)
    temperature, seed = request.config.get("temperature"), request.config.get("seed")
    label = labels[_select_index(scores, temperature or 0.0, seed)]
    probabilities = dict(zip(labels, softmax(scores), strict=True))
    details = {"probabilities": probabilities, "confidence": probabilities[label]}
    return request.build_answer(parser.values[label], label, **details)


def select_labels(
    request: FieldRequest, parser: MultiLabelParser, config: AdapterConfig
) -> CallGenerator[Answer]:
    """Return every label of `parser` that applies, in their declared order.

    The labels compete with each other and with "none" to be listed first. A capable model is sure
    of the first, so a label also gains the probability with which it clearly follows the winner.
    """
    labels = tuple(parser.item.values)
    continuations = tuple(f" {label}" for label in (*labels, NONE_LABEL))
    raw_scores = scores = yield from request.score(continuations)
    if config.calibrate:
        scores = yield from _calibrate(request, continuations, raw_scores, len(labels))
    corrections = {label: scores[i] - raw_scores[i] for i, label in enumerate(labels)}
    bonuses = yield from _compute_bonuses(request.prompt.input, parser.item, config.encoder)
    probabilities = _compute_shares(dict(zip(labels, scores, strict=False)), scores[-1], bonuses)
    listed = [max(labels, key=probabilities.__getitem__)]
    path_probability = probabilities[listed[0]]
    while path_probability >= _LABEL_THRESHOLD and len(listed) < len(labels):
        shares = _compute_shares(*(yield from _score_next(request, listed, corrections)), bonuses)
        winner = max(shares, key=shares.__getitem__)
        if shares[winner] < _MIN_NEXT_SHARE:
            break
        path_probability *= shares[winner]
        probabilities[winner] += path_probability
        listed.append(winner)
    selected = _apply_threshold(probabilities, request.spec.schema or {})
    probabilities = {label: _rescale(probability) for label, probability in probabilities.items()}
    return request.build_answer(
        [parser.item.values[label] for label in selected],
        ", ".join(selected) or NONE_LABEL,
        probabilities=probabilities,
        confidence=min(p if label in selected else 1 - p for label, p in probabilities.items()),
        encoder=config.encoder,
    )


def select_value_or_none(
    request: FieldRequest, parser: OptionalParser, candidate: Answer
) -> CallGenerator[Answer]:
    """Return `candidate`, or None if the model finds that more likely.

    A long or freely worded value is improbable however sure the model is that there is one. So only
    its first words are scored, and it gets at least a share of all that is not None.
    """
    texts = candidate.text, parser.format_answer(None)
    key = texts[1].removesuffix(" null}")
    value_start = " ".join(candidate.text.split(" ")[: 1 + _SCORED_WORD_COUNT])
    scores = yield from request.score([f" {text}" for text in (key, value_start, texts[1])])
    value_probability, none_probability = (math.exp(score - scores[0]) for score in scores[1:])
    value_probability = max(value_probability, _MIN_VALUE_SHARE * (1 - none_probability))
    none_share = none_probability / (value_probability + none_probability)
    answer = candidate if none_share <= 0.5 else Answer(None, texts[1], candidate.model)
    return request.build_answer(
        answer.value,
        answer.text,
        truncated=answer.truncated,
        probabilities={
            parser.format_value(candidate.value): 1 - none_share,
            NONE_LABEL: none_share,
        },
        confidence=max(none_share, 1 - none_share),
    )


def _compute_bonuses(
    text: str, parser: ChoiceParser, encoder: str | None
) -> CallGenerator[dict[str, float]]:
    if encoder is None:
        return dict.fromkeys(parser.values, 0.0)
    labels = tuple(f"{one} {parser.descriptions.get(one, '')}".strip() for one in parser.values)
    similarities = yield SharedCall(submit_similarities(encoder, text, labels))
    bonuses = (_ENCODER_WEIGHT * (similarity - _NEUTRAL_SIMILARITY) for similarity in similarities)
    return dict(zip(parser.values, bonuses, strict=True))


def _compute_shares(
    scores: Mapping[str, float], end_score: float, bonuses: Mapping[str, float]
) -> dict[str, float]:
    shares = softmax([*(score + bonuses[label] for label, score in scores.items()), end_score])
    return dict(zip(scores, shares, strict=False))


def _score_next(
    request: FieldRequest, listed: Sequence[str], corrections: Mapping[str, float]
) -> CallGenerator[tuple[dict[str, float], float]]:
    """Return the log-probability of each other label after `listed`, and of none following."""
    head, rest = f" {', '.join(listed)}", [label for label in corrections if label not in listed]
    head_score, *scores = yield from request.score([head, *(f"{head}, {one}" for one in rest)])
    total = _logsumexp(scores) - head_score
    corrected = [score + corrections[label] for label, score in zip(rest, scores, strict=True)]
    shift = total - _logsumexp(corrected)
    end_score = math.log(max(-math.expm1(total), _MIN_PROBABILITY))
    return {label: score + shift for label, score in zip(rest, corrected, strict=True)}, end_score


def _apply_threshold(probabilities: Mapping[str, float], schema: Schema) -> list[str]:
    count = sum(probability >= _LABEL_THRESHOLD for probability in probabilities.values())
    count = min(max(count, schema.get("minItems", 0)), schema.get("maxItems", len(probabilities)))
    best = sorted(probabilities, key=probabilities.__getitem__, reverse=True)[:count]
    return [label for label in probabilities if label in best]


def _rescale(probability: float) -> float:
    """Shift the odds of `probability` so that the threshold is one half."""
    positive = min(probability, 1.0) * (1 - _LABEL_THRESHOLD)
    return positive / (positive + max(1 - probability, 0.0) * _LABEL_THRESHOLD)


def _calibrate(
    request: FieldRequest, choices: tuple[str, ...], scores: list[float], none_index: int | None
) -> CallGenerator[list[float]]:
    """The label at `none_index` keeps its probability, and the others share the rest anew."""
    if not (content_free := (yield from request.score_content_free(choices))):
        return scores
    if none_index is None:
        return calibrate_scores(scores, content_free)
    others, *content_free = (
        [*x[:none_index], *x[none_index + 1 :]] for x in (scores, *content_free)
    )
    calibrated = calibrate_scores(others, content_free)
    shift = _logsumexp(others) - _logsumexp(calibrated)
    calibrated = [score + shift for score in calibrated]
    calibrated.insert(none_index, scores[none_index])
    return calibrated


def _logsumexp(scores: Sequence[float]) -> float:
    return max(scores) - math.log(max(softmax(scores)))


def _select_index(scores: Sequence[float], temperature: float, seed: int | None) -> int:
    indices = range(len(scores))
    if not temperature:
        return max(indices, key=scores.__getitem__)
    return random.Random(seed).choices(indices, softmax([s / temperature for s in scores]))[0]
