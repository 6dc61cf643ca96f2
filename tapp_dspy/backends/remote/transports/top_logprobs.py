"""Estimates the log-probability of each choice from the `top_logprobs` of one completion."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dspy.lm15 import TokenLogprob

# A shorter start of a choice, such as "a" or "in", is usually the start of another word.
_MIN_PREFIX_BYTES = 3
_MIN_PROBABILITY = 1e-30
# Text that may precede the choice: the JSON of a constraint, a field name, quotes or Markdown.
_PREAMBLE = re.compile(r'\s*(\{\s*"answer"\s*:\s*|\**(Output|Answer)\**:\**)?(\s*["*`]+)?')


@dataclass(frozen=True)
class ScoreEstimate:
    """`is_exact` is true if the completion listed every token of every choice."""

    scores: list[float]
    is_exact: bool


def estimate_scores(tokens: Sequence[TokenLogprob], choices: Sequence[str]) -> ScoreEstimate | None:
    """Return a score for each of `choices`, or None if `tokens` do not show which is the best.

    A choice gets the probability of every listed text that completes or starts it, in any letter
    case. An unlisted choice gets an upper bound: the probability of the least probable text.
    """
    if not tokens or len(tokens[0].top) < 2:
        return None
    labels = [choice.strip() for choice in choices]
    ignore_case = len({label.casefold() for label in labels}) == len(labels)
    labels = [label.casefold() if ignore_case else label for label in labels]
    totals, reliable_totals = dict.fromkeys(labels, 0.0), dict.fromkeys(labels, 0.0)
    completed, floor = set(), 1.0
    for text, probability in _list_branches(tokens, labels, ignore_case):
        floor = min(floor, probability)
        matches, is_complete = _match_labels(text, labels)
        for label in matches:
            totals[label] += probability / len(matches)
            if is_complete or len(text.encode(errors="replace")) >= _MIN_PREFIX_BYTES:
                reliable_totals[label] += probability / len(matches)
        completed |= {*matches} if is_complete else set()
    if (best := _find_unique_max(totals)) is None or best != _find_unique_max(reliable_totals):
        return None
    scores = [math.log(max(totals[label] or floor / 2, _MIN_PROBABILITY)) for label in labels]
    return ScoreEstimate(scores, len(completed) == len(labels))


def _list_branches(
    tokens: Sequence[TokenLogprob], labels: Sequence[str], ignore_case: bool
) -> Iterator[tuple[str, float]]:
    """Yield disjoint starts of the answer, with their probabilities.

    These are each alternative to a generated token, and then the generated text itself.
    """
    match = _PREAMBLE.match("".join(token.token for token in tokens))
    preamble = match[0] if match and match[0].strip() else ""

    def normalize(text: str) -> str:
        text = text.removeprefix(preamble).lstrip() if text.startswith(preamble) else ""
        return text.casefold() if ignore_case else text

    text, logprob = "", 0.0
    for token in tokens:
        if len(text + token.token) > len(preamble):
            for other in token.top:
                if other.token != token.token:
                    yield normalize(text + other.token), math.exp(logprob + other.logprob)
            logprob += token.logprob
        text += token.token
        start = normalize(text)
        if not any(label.startswith(start) and label != start for label in labels):
            break
    yield normalize(text), math.exp(logprob)


def _match_labels(text: str, labels: Sequence[str]) -> tuple[list[str], bool]:
    """Return the `labels` that `text` starts or completes, and whether it completes one."""
    if text in labels:
        return [text], True
    if text and (started := [label for label in labels if label.startswith(text)]):
        return started, False
    ended = [label for label in labels if text.startswith(label) and not text[len(label)].isalnum()]
    return ([max(ended, key=len)], True) if ended else ([], False)


def _find_unique_max(totals: dict[str, float]) -> str | None:
    maximum = max(totals.values())
    best = [label for label, total in totals.items() if total == maximum]
    return best[0] if maximum > 0 and len(best) == 1 else None
