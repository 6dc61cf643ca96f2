"""The model calls that one output field of one row makes."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import dspy
from dspy.lm15 import Response, Usage
from dspy.utils.exceptions import ContextWindowExceededError

from tapp_dspy.adapters.answer import Answer, CompletionParseError
from tapp_dspy.adapters.calibration import CONTENT_FREE_INPUTS
from tapp_dspy.adapters.field_specs import OutputFieldSpec
from tapp_dspy.adapters.lm_calls import Call, CallGenerator, build_call, get_shared_call
from tapp_dspy.adapters.prompt import Prompt
from tapp_dspy.backends.base import Backend, PromptTooLongError, get_scores, has_exact_scores
from tapp_dspy.data.inputs import format_input_fields
from tapp_dspy.utils.dspy_compat import get_cost

logger = logging.getLogger(__name__)

_USAGE_FIELDS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")


@dataclass
class FieldRequest:
    """Sends `prompt`, with as many demonstrations as fit, and adds up what the calls used.

    Attributes:
        backend: That of `lm`, or None for a stock `dspy.LM`.
    """

    lm: dspy.BaseLM
    backend: Backend | None
    config: Mapping[str, Any]
    signature: type[dspy.Signature]
    spec: OutputFieldSpec
    prompt: Prompt
    _dropped_count: int = 0
    _responses: list[Response] = field(default_factory=list)

    @property
    def always_scores(self) -> bool:
        return self.backend is not None and self.backend.always_scores

    def send(self, *args: Any, **options: Any) -> CallGenerator[tuple[Call, Response]]:
        """Make one call. The arguments are those of `build_call` after the prompt."""
        initial_count = self.prompt.example_count
        while True:
            call = build_call(self.lm, self.config, self.prompt, *args, **options)
            try:
                self._responses.append((yield call))
                break
            except ContextWindowExceededError as error:
                if not self.prompt.example_count:
                    message = f"The instruction and input alone do not fit. {error.message}"
                    raise ContextWindowExceededError(message=message) from error
                excess = error.excess if isinstance(error, PromptTooLongError) else 0
                self.prompt = self.prompt.truncate_demos(excess)
        if count := initial_count - self.prompt.example_count:
            self._dropped_count += count
            message = "Dropped %d of %d demonstrations to fit the context window."
            logger.warning(message, count, initial_count)
        return call, self._responses[-1]

    def score(self, choices: Sequence[str]) -> CallGenerator[list[float]]:
        """Return the log-probability of each of `choices`, on a back end that `always_scores`."""
        _, response = yield from self.send(choices)
        scores = get_scores(response)
        assert scores is not None
        return scores

    def score_content_free(self, choices: tuple[str, ...]) -> CallGenerator[list[list[float]]]:
        """Return the scores of `choices` for each content-free input, which all rows share."""
        # Dividing by an estimate from a server's top few tokens would flip confident answers.
        if self.backend is None or not has_exact_scores(self._responses[-1]):
            return []
        names = self.spec.input_parsers
        texts = (format_input_fields(dict.fromkeys(names, x)) for x in CONTENT_FREE_INPUTS)
        prompts = [replace(self.prompt, input=text) for text in texts]
        all_scores = []
        try:
            for call in [get_shared_call(self.lm, self.backend, one, choices) for one in prompts]:
                response = yield call
                # A fallback model's bias is not that of the model that scored this row.
                if response.model == self._responses[-1].model and has_exact_scores(response):
                    all_scores.append(get_scores(response) or [])
        except ContextWindowExceededError:
            pass  # the row's own input is shorter still, and only just fits
        return all_scores

    def build_answer(self, value: Any, text: str, **details: Any) -> Answer:
        usage = self._responses[-1].usage
        if len(self._responses) > 1:
            usages = [response.usage for response in self._responses]
            totals = {name: _add([getattr(one, name) for one in usages]) for name in _USAGE_FIELDS}
            usage = Usage(**totals)
        cost, model = _add([*map(get_cost, self._responses)]), self._responses[-1].model
        details |= {"shed": self._dropped_count, "usage": usage, "cost": cost}
        return Answer(value, text, model, **details)

    def build_parse_error(self, reply: str, answer: Answer, cause: Exception) -> Exception:
        message = f"The reply {reply!r} cannot be parsed as `{self.spec.name}`: {cause}."
        error = CompletionParseError("TAPPAdapter", self.signature, reply, message)
        error.answer = replace(answer, value=None)
        return error


def mute_truncation_warnings() -> None:
    """Silence the per-call warning about dropped demonstrations, for callers that count them."""
    logger.setLevel(logging.ERROR)


def _add(values: Sequence[Any]) -> Any:
    known = [value for value in values if value is not None]
    return sum(known) if known else None
