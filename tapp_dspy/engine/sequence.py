"""The state of one request: the tokens left to compute, and how their logits are used.

A prompt is the shared `prefix` followed by `token_ids`. All indices refer to `token_ids`.
"""

import math
from bisect import bisect_left
from collections import abc
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tapp_dspy.engine.choice_trie import build_choice_trie
from tapp_dspy.engine.sampler import RandomSample
from tapp_dspy.engine.tokenizer import PrefixSegments, TokenIds
from tapp_dspy.errors import TappError

OVERFLOW_MESSAGE = "The model's logits overflowed: load it with dtype='float32'."


@dataclass(frozen=True)
class RequestOutput:
    num_prompt_tokens: int
    num_cached_tokens: int
    text: str = ""
    num_output_tokens: int = 0
    truncated: bool = False
    scores: tuple[float, ...] | None = None


@dataclass(slots=True)
class StepOutput:
    """The result of a forward pass for one sequence.

    Attributes:
        logits: Of the whole batch, on the device. The sequence's rows start at `first_row`.
        token_ids: The token sampled from each of the sequence's rows.
        logprobs: The log-probability of each of the sequence's targets.
    """

    logits: Tensor
    first_row: int
    token_ids: list[int]
    logprobs: list[float]


class Sequence:
    """The base class needs no logits: it only computes keys and values."""

    # For each token after the prompt, where its subtree ends, counted from the last prompt token.
    # Empty if the tokens form a chain.
    subtree_ends: abc.Sequence[int] = ()

    def __init__(self, prefix: PrefixSegments, token_ids: TokenIds) -> None:
        self.prefix = prefix
        self.token_ids = list(token_ids)
        self.num_prefix_tokens = sum(map(len, prefix))
        self.num_prompt_tokens = len(token_ids)
        self.max_num_tokens = len(token_ids)  # the upper bound of len(self.token_ids)
        self.num_computed_tokens = self.num_cached_tokens = 0
        self._first_logits_index = len(token_ids)
        self.future: Future[RequestOutput] = Future()

    @property
    def positions(self) -> abc.Sequence[int]:
        """The position id of each current or future token."""
        return range(self.num_prefix_tokens, self.num_prefix_tokens + self.max_num_tokens)

    @property
    def max_context_length(self) -> int:
        return self.num_prefix_tokens + self.max_num_tokens

    @property
    def max_num_slots(self) -> int:
        """The peak KV cache usage. An uncached prefix uses slots too, one segment at a time."""
        return max([self.max_num_tokens, *map(len, self.prefix)])

    def get_logits_indices(self, end: int) -> range:
        """Return the indices of the uncomputed tokens before `end` whose logits are needed."""
        return range(max(self.num_computed_tokens, self._first_logits_index), end)

    def get_targets(self, end: int, first_row: int) -> list[tuple[int, int]]:
        """Return each (logits row, token id) to score, if the logits start at `first_row`."""
        return []

    def get_random_samples(self, end: int, first_row: int) -> list[RandomSample]:
        """Return the logits rows not to decode greedily, if the logits start at `first_row`."""
        return []

    def update_from_output(self, end: int, output: StepOutput) -> None:
        """Mark the tokens before `end` as computed, and use their `output`."""
        self.num_computed_tokens = end

    def set_exception(self, error: BaseException) -> None:
        with suppress(InvalidStateError):  # the caller has cancelled
            self.future.set_exception(error)

    @contextmanager
    def capture_exception(self) -> abc.Iterator[None]:
        """Fail only this sequence if the block raises."""
        try:
            yield
        except Exception as error:
            self.set_exception(error)

    def _set_result(self, **fields: Any) -> None:
        counts = self.num_prefix_tokens + self.num_prompt_tokens, self.num_cached_tokens
        with suppress(InvalidStateError):
            self.future.set_result(RequestOutput(*counts, **fields))


class ScoringSequence(Sequence):
    """Scores all `choices` at once. Each trie node attends to the prompt and to its ancestors."""

    def __init__(
        self, prefix: PrefixSegments, token_ids: TokenIds, choices: abc.Sequence[TokenIds]
    ) -> None:
        super().__init__(prefix, token_ids)
        self.trie = build_choice_trie(tuple(choices))
        self.subtree_ends = self.trie.subtree_ends[1:]
        self._root = self._first_logits_index = len(token_ids) - 1
        self.token_ids += [node[-1] for node in self.trie.nodes[1:]]
        self.max_num_tokens = len(self.token_ids)
        root_position = self.num_prefix_tokens + self._root
        self._positions: list[int] = [*range(self.num_prefix_tokens, root_position)]
        self._positions += [root_position + len(node) for node in self.trie.nodes]
        self._logprobs: list[float] = []  # of the trie's edges

    @property
    def positions(self) -> abc.Sequence[int]:
        return self._positions

    @property
    def max_context_length(self) -> int:
        return max(self._positions[self._root :]) + 1

    def get_targets(self, end: int, first_row: int) -> list[tuple[int, int]]:
        edges = self.trie.edges
        edges = edges[len(self._logprobs) : bisect_left(edges, (end - self._root,))]
        offset = first_row + self._root - self.get_logits_indices(end).start
        return [(offset + node, token) for node, token in edges]

    def update_from_output(self, end: int, output: StepOutput) -> None:
        if not math.isfinite(sum(output.logprobs)):  # NaN would be selected as the best choice
            raise TappError(OVERFLOW_MESSAGE)
        self._logprobs += output.logprobs
        self.num_computed_tokens = end
        if end == len(self.token_ids):
            scores = (sum(self._logprobs[edge] for edge in path) for path in self.trie.paths)
            self._set_result(scores=tuple(scores))
