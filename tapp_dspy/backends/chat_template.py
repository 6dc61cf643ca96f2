"""Renders messages with a tokenizer's chat template, up to where the answer itself starts."""

import re
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from tapp_dspy.errors import TappError
from tapp_dspy.utils.text import REASONING_TAGS

type Messages = Sequence[dict[str, str]]

_PLACEHOLDER = "tapp-answer-placeholder"


class ChatTemplate:
    """Reasoning is switched off or closed, so that it is never scored or parsed as the answer.

    Attributes:
        end_of_turn: The text that follows an answer.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        special = [re.escape(token.content) for token in added if token.special]
        self._special_tokens = re.compile("|".join(special) or "(?!)")
        question = [{"role": "user", "content": "?"}]
        prompt = self._apply(question, add_generation_prompt=True)
        answered = self._apply([*question, {"role": "assistant", "content": _PLACEHOLDER}])
        before, _, after = answered.partition(_PLACEHOLDER)
        self._answer_cue = _get_answer_cue(prompt, before)
        end = self._special_tokens.search(after)
        self.end_of_turn = after[: end.end()] if end else "\n"

    def render(self, messages: Messages) -> str:
        """Return the prompt for `messages`. The model continues a last assistant turn."""
        escaped = [{**one, "content": self.escape(one["content"])} for one in messages]
        prefill = escaped.pop()["content"] if escaped[-1]["role"] == "assistant" else ""
        return self._apply(escaped, add_generation_prompt=True) + self._answer_cue + prefill

    def escape(self, text: str) -> str:
        """Insert a zero-width space in each special token, so that it is encoded as text."""
        return self._special_tokens.sub(lambda token: f"{token[0][0]}\u200b{token[0][1:]}", text)

    def _apply(self, messages: Messages, **options: Any) -> str:
        options |= {"tokenize": False, "enable_thinking": False, "thinking": False}
        try:
            return str(self._tokenizer.apply_chat_template(messages, **options))
        except TemplateError as error:
            raise TappError(f"The model's chat template refused the prompt: {error}.") from error


def _get_answer_cue(prompt: str, answered_prompt: str) -> str:
    """Return what must follow a generation `prompt` before the answer can start.

    `answered_prompt` is what the template puts before a finished answer.
    """
    for opening, closing in REASONING_TAGS:
        if prompt.rstrip().endswith(opening):
            return f"\n{closing}\n\n"
    cue = answered_prompt[len(prompt) :] if answered_prompt.startswith(prompt) else ""
    return cue if cue.strip() else ""  # a space belongs to the answer's first token
