"""Computes the log-probability of each choice from completions that echo their prompt."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

ECHO_PARAMS = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0.0}


@dataclass(frozen=True)
class Echo:
    """The tokens of a prompt and a choice, each with its log-probability."""

    tokens: Sequence[str]
    logprobs: Sequence[Any]

    @classmethod
    def from_response(cls, body: dict[str, Any]) -> Self | None:
        """Return None if `body` scores only the generated token."""
        try:
            if body.get("prompt"):  # Together returns the prompt's tokens separately
                scored, end = body["prompt"][0]["logprobs"], None
            else:
                scored, end = body["choices"][0]["logprobs"], -1
            echo = cls([*map(str, scored["tokens"][:end])], scored["token_logprobs"][:end])
        except LookupError, TypeError:
            return None
        return echo if len(echo.tokens) == len(echo.logprobs) > 1 else None


def compute_choice_scores(echoes: Sequence[Echo], prompt: str) -> list[float] | None:
    """Return None unless every choice has a finite score and the scores are not all equal.

    The tokens of `prompt` are excluded from the sums, as they would only add rounding error.
    """
    start = _count_prompt_tokens(echoes, prompt[-1])
    suffixes = [echo.logprobs[start:] for echo in echoes]
    values = [value for suffix in suffixes for value in suffix]
    if not (start and all(suffixes) and all(isinstance(value, int | float) for value in values)):
        return None
    scores = [math.fsum(suffix) for suffix in suffixes]
    return scores if all(map(math.isfinite, scores)) and len(set(scores)) > 1 else None


def _count_prompt_tokens(echoes: Sequence[Echo], last_character: str) -> int:
    """Compare tokens, since servers' character offsets are missing or wrong for non-ASCII text."""
    end = 0
    for count, column in enumerate(zip(*(echo.tokens for echo in echoes), strict=False), 1):
        if len(set(column)) > 1:
            break
        if column[0].endswith(last_character):
            end = count
    return end
