"""Reduces the logits of a forward pass to sampled tokens and scores, without leaving the device."""

from typing import Any

import torch
from torch import Tensor

from tapp_dspy.engine.memory import copy_to_device
from tapp_dspy.engine.sampler import RandomSample, sample_tokens
from tapp_dspy.engine.sequence import ScoringSequence, Sequence, StepOutput


class LogitsProcessor:
    """Processes one forward pass. On CUDA, only `get_outputs` waits for the device."""

    def __init__(self, chunks: list[tuple[Sequence, int]]) -> None:
        """`chunks` holds each sequence with the token index at which its chunk ends."""
        self._targets: list[tuple[int, int]] = []
        self._random_samples: list[RandomSample] = []
        self._row_starts, self._target_starts = [0], [0]
        for sequence, end in chunks:
            first_row = self._row_starts[-1]
            self._targets += sequence.get_targets(end, first_row)
            self._random_samples += sequence.get_random_samples(end, first_row)
            self._row_starts.append(first_row + len(sequence.get_logits_indices(end)))
            self._target_starts.append(len(self._targets))
        self._needs_tokens = not all(isinstance(chunk[0], ScoringSequence) for chunk in chunks)
        self._logits = self._token_ids = self._logprobs = torch.empty(0)
        self._copied: torch.cuda.Event | None = None

    def process(
        self, logits: Tensor, hidden: Tensor | None = None, lm_head: Any = None, divisor: float = 1
    ) -> None:
        """Sample and score `logits / divisor`. If given, `lm_head(hidden)` equals `logits`."""
        self._logits = logits.float() if divisor == 1 else logits.float() / divisor
        # A non-blocking copy is safe only where an event can mark its end.
        options: dict[str, Any] = {"device": "cpu", "non_blocking": logits.is_cuda}
        if self._needs_tokens:
            self._token_ids = sample_tokens(self._logits, self._random_samples).to(**options)
        if self._targets:
            rows, tokens = copy_to_device([*zip(*self._targets, strict=True)], logits.device)
            if hidden is not None and logits.dtype != torch.float32:
                # Half-precision logits can tie two choices, so recompute the targets in float32.
                exact = (hidden[rows].float() * lm_head.weight[tokens]).sum(-1)
                bias = 0 if lm_head.bias is None else lm_head.bias[tokens]
                self._logits[rows, tokens] = (exact + bias) / divisor
            self._logprobs = self._logits.log_softmax(-1)[rows, tokens].to(**options)
        if logits.is_cuda:
            self._copied = torch.cuda.current_stream(logits.device).record_event()

    def get_outputs(self) -> list[StepOutput]:
        """Return the output of each sequence, in the order of `chunks`."""
        if self._copied:
            self._copied.synchronize()
        token_ids, logprobs = self._token_ids.tolist(), self._logprobs.tolist()
        rows = map(slice, self._row_starts, self._row_starts[1:])
        targets = map(slice, self._target_starts, self._target_starts[1:])
        return [
            StepOutput(self._logits, row.start, token_ids[row], logprobs[target])
            for row, target in zip(rows, targets, strict=True)
        ]
