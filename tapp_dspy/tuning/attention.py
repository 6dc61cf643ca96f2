"""Attention for CPU training, computed per example with plain matrix products.

In bfloat16, torch's fused kernel is over twice as slow, and computes the masked-out blocks too.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

PER_EXAMPLE_ATTENTION = "tapp_by_example"


def _attend_per_example(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: None,
    *,
    lengths: Sequence[int] = (),
    dropout: float = 0.0,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """`lengths` splits a packed row into examples. Right padding needs no mask, as it is last."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    q = q * (scaling or q.shape[-1] ** -0.5)
    examples = zip(*(x.split(lengths or q.shape[2], 2) for x in (q, k, v)), strict=True)
    outputs = [_attend_causally(q, k, v, dropout).transpose(1, 2) for q, k, v in examples]
    return torch.cat(outputs, 1), None


def _attend_causally(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
    scores = q @ k.mT
    causal_mask = scores.new_full(scores.shape[-2:], -torch.inf).triu_(1)
    return torch.nn.functional.dropout(scores.add_(causal_mask).softmax(-1), dropout) @ v


AttentionInterface.register(PER_EXAMPLE_ATTENTION, _attend_per_example)
