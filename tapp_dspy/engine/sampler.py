"""Batched sampling and scoring on the device of the logits."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from tapp_dspy.engine.memory import copy_to_device
from tapp_dspy.engine.tokenizer import TokenIds

# The result of sampling from logits that contain NaN or infinity.
INVALID_TOKEN = -1


@dataclass(frozen=True)
class SamplingParams:
    """How to generate.

    Attributes:
        stop: Strings that end the output. Ignored with a `grammar`.
        min_tokens: End tokens are forbidden until this many output tokens have a non-whitespace
            character.
        grammar: An llguidance grammar that the output must match.
        draft_suffix: The tokens that most likely follow the output. It affects only speed.
    """

    max_tokens: int
    stop: Sequence[str] = ()
    temperature: float = 0.0
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    min_tokens: int = 0
    grammar: str | None = None
    draft_suffix: TokenIds = ()


@dataclass(frozen=True)
class RandomSample:
    """A request to sample logits row `row` at the quantile `uniform`, in [0, 1)."""

    row: int
    params: SamplingParams
    uniform: float


def sample_tokens(logits: Tensor, random_samples: Sequence[RandomSample] = ()) -> Tensor:
    """Return a token for each row of `logits`: the argmax, except in `random_samples`."""
    # NumPy's argmax is several times faster than torch's.
    tokens = torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)
    is_finite = logits.gather(1, tokens[:, None])[:, 0].isfinite()
    groups = defaultdict(list)
    for sample in random_samples:
        groups[sample.params.temperature, sample.params.top_k, sample.params.top_p].append(sample)
    for (temperature, top_k, top_p), samples in groups.items():
        rows = copy_to_device([sample.row for sample in samples], logits.device)
        scores = logits[rows] / temperature
        if top_k:
            scores = TopKLogitsWarper(top_k)(None, scores)
        if top_p is not None:
            scores = TopPLogitsWarper(top_p)(None, scores)
        # Inverse transform sampling makes the result of a seed independent of the batch.
        cdf = scores.softmax(-1).cumsum(-1, dtype=torch.float64)
        uniforms = copy_to_device([[sample.uniform] for sample in samples], logits.device)
        tokens[rows] = torch.searchsorted(cdf, uniforms * cdf[:, -1:], right=True)[:, 0]
    return tokens.where(is_finite, INVALID_TOKEN)
