"""The state of a generation request: sampling, constraints, draft tokens and stop conditions."""

from collections import abc
from random import Random

import numpy as np
import torch
from torch import Tensor

from tapp_dspy.engine.grammar import GrammarMatcher
from tapp_dspy.engine.memory import copy_to_device
from tapp_dspy.engine.ngram_proposer import encode_prefix, propose_draft_tokens
from tapp_dspy.engine.sampler import INVALID_TOKEN, RandomSample, SamplingParams, sample_tokens
from tapp_dspy.engine.sequence import OVERFLOW_MESSAGE, Sequence, StepOutput
from tapp_dspy.engine.tokenizer import PrefixSegments, TokenIds
from tapp_dspy.errors import TappError
from tapp_dspy.utils.text import truncate_at_stop


class GenerationSequence(Sequence):
    """Generates until a stop string, an end token, the end of the grammar or `max_tokens`."""

    def __init__(
        self,
        prefix: PrefixSegments,
        token_ids: TokenIds,
        params: SamplingParams,
        eos_token_ids: frozenset[int],
        decode: abc.Callable[[abc.Sequence[int]], str],
    ) -> None:
        super().__init__(prefix, token_ids)
        self._first_logits_index -= 1
        self.max_num_tokens += params.max_tokens
        self.params = params
        self._eos_token_ids = eos_token_ids
        self._decode = decode
        self._prefix_text = encode_prefix(prefix)
        self._matcher: GrammarMatcher | None = None
        self._output_ids: list[int] = []
        self._num_missing_tokens = params.min_tokens
        # One per output position, so that rejected draft tokens do not change a seeded sample.
        self._uniforms: list[float] = []
        if params.temperature:
            rng = Random(params.seed)
            self._uniforms = [rng.random() for _ in range(params.max_tokens)]

    def start_grammar(self, matcher: GrammarMatcher) -> None:
        """Constrain the output with `matcher`, and append the tokens that it starts with."""
        self._matcher, self._decode = matcher, matcher.decode
        self.token_ids += self._extend_output([])
        self._first_logits_index = len(self.token_ids) - 1

    def append_draft_tokens(self, budget: int) -> None:
        """Append tokens for the next forward pass to verify. `budget` tokens are almost free."""
        has_draft = len(self.token_ids) > self._first_logits_index + 1
        if self.num_computed_tokens >= self.num_prompt_tokens and not has_draft:
            suffix = () if self._matcher else self.params.draft_suffix
            draft = propose_draft_tokens(self._prefix_text, self.token_ids, suffix, budget)
            if self._matcher:
                del draft[self._matcher.count_valid_tokens(draft) :]
            self.token_ids += draft[: self.max_num_tokens - len(self.token_ids) - 1]

    def get_random_samples(self, end: int, first_row: int) -> list[RandomSample]:
        uniforms = self._uniforms[len(self._output_ids) : max(end + 1 - self.num_prompt_tokens, 0)]
        return [RandomSample(row, self.params, u) for row, u in enumerate(uniforms, first_row)]

    def update_from_output(self, end: int, output: StepOutput) -> None:
        indices, self.num_computed_tokens = self.get_logits_indices(end), end
        while (index := self._first_logits_index) < self.num_computed_tokens:
            row = index - indices.start
            token: int | None = output.token_ids[row]
            if self._needs_mask(output.token_ids[row]):
                token = self._sample_with_mask(output.logits[output.first_row + row])
            if token == INVALID_TOKEN:
                raise TappError(OVERFLOW_MESSAGE)
            if token is None or token in self._eos_token_ids:
                self._finish(num_end_tokens=int(token is not None))
                return
            tokens = self._extend_output([token])
            if self.future.done():
                return
            self._first_logits_index += len(tokens)
            if self.token_ids[index + 1 : index + 1 + len(tokens)] != tokens:
                self.token_ids[index + 1 :] = tokens  # reject the rest of the draft
                self.num_computed_tokens = index + 1

    @property
    def _can_end(self) -> bool:
        return self._num_missing_tokens <= 0 and (not self._matcher or self._matcher.can_end)

    def _needs_mask(self, token: int) -> bool:
        """An allowed argmax is also the argmax under the mask, which then need not be computed."""
        if token == INVALID_TOKEN or not (self._matcher or self._num_missing_tokens > 0):
            return False
        if self.params.temperature:
            return True
        if token in self._eos_token_ids:
            return not self._can_end
        return self._matcher is not None and not self._matcher.count_valid_tokens([token])

    def _sample_with_mask(self, logits: Tensor) -> int | None:
        """Return an allowed token, or None if the grammar has ended."""
        size = len(logits)
        allowed = self._matcher.compute_mask(size) if self._matcher else np.ones(size, np.bool_)
        if self._matcher and self._matcher.must_end:
            return None
        allowed[[*self._eos_token_ids]] = self._can_end
        masked = logits.where(copy_to_device(allowed, logits.device), -torch.inf)
        uniforms = self._uniforms[len(self._output_ids) :][:1]
        return int(sample_tokens(masked[None], [RandomSample(0, self.params, u) for u in uniforms]))

    def _extend_output(self, tokens: list[int]) -> list[int]:
        """Append `tokens` and those that the grammar then forces, and check the stop conditions."""
        if self._matcher:
            tokens = self._matcher.consume_tokens(tokens)
        self._output_ids += tokens
        if self._num_missing_tokens > 0:
            self._num_missing_tokens -= sum(bool(self._decode([t]).strip()) for t in tokens)
        num_remaining = self.params.max_tokens - len(self._output_ids)
        is_complete = self._matcher.must_end if self._matcher else self._decode_output()[1]
        if is_complete or num_remaining <= 0:
            del self._output_ids[self.params.max_tokens :]
            self._finish(truncated=not is_complete or num_remaining < 0)
        return tokens

    def _decode_output(self) -> tuple[str, bool]:
        stop = () if self._matcher else self.params.stop
        return truncate_at_stop(self._decode(self._output_ids), stop)

    def _finish(self, *, truncated: bool = False, num_end_tokens: int = 0) -> None:
        text, num_tokens = self._decode_output()[0], len(self._output_ids) + num_end_tokens
        self._set_result(text=text, num_output_tokens=num_tokens, truncated=truncated)
