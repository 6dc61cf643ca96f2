"""Detects reasoning in a response, and separates it from the answer."""

import re
from typing import Any, Literal

from dspy.lm15 import Response

from tapp_dspy.utils.text import REASONING_TAGS

# Added to `max_tokens`, which counts reasoning tokens too.
REASONING_TOKENS = 16_000
# With any of these in `options`, the user controls reasoning.
REASONING_OPTIONS = frozenset({"reasoning_effort", "reasoning", "thinking", "think"})
# OpenAI's reasoning models reject these fields, whatever their deployment is called.
REJECTED_FIELD = re.compile(r"Unsupported (parameter|value): '(max_tokens|stop|temperature)'")

_OPENING_TAG = re.compile("|".join(re.escape(opening) for opening, _ in REASONING_TAGS))
_CLOSING_TAG = re.compile("|".join(re.escape(closing) for _, closing in REASONING_TAGS))

# "field": the server returns reasoning separately, and applies a constraint only after it.
type ReasoningFormat = Literal["field", "inline"]


class ReasoningDetectedError(Exception):
    """The response shows reasoning, which the request did not allow for."""


def split_reasoning(
    response: Response, body: dict[str, Any], *, starts_in_reasoning: bool
) -> tuple[ReasoningFormat | None, str]:
    """Return the format of the reasoning in `response`, or None, and the answer's text.

    Args:
        body: The request body. Tags that occur in its prompt may be part of the answer.
        starts_in_reasoning: The chat template opens a reasoning block.
    """
    parts = response.message.parts
    text = "".join(part.text for part in parts if part.type == "text")
    if any(part.type == "thinking" and part.text.strip() for part in parts):
        return "field", text
    opening, closing = _OPENING_TAG.match(text.lstrip()), _CLOSING_TAG.search(text)
    tag = opening or closing
    prompt = body.get("messages") or body.get("prompt")
    if starts_in_reasoning or (tag and tag[0] not in str(prompt)):
        return "inline", text[closing.end() :].lstrip() if closing else ""
    # Some providers hide the reasoning, and report no count of its tokens.
    is_exhausted = "messages" in body and response.finish_reason == "length" and not text.strip()
    return "field" if response.usage.reasoning_tokens or is_exhausted else None, text
