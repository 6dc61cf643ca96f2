"""Attention for a forward pass over the packed tokens of many sequences.

Each token attends to its own sequence, then to each prefix segment. All sequences that share a
segment attend to it in one matrix product (Hydragen; Juravsky et al., arXiv:2402.05099).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AttentionInterface

from tapp_dspy.engine.kernels import PrefixKV, align_length, attend_suffix

BACKEND_NAME = "tapp_packed"
PADDING_SLOT = 0
# The overhead of one kernel call, in query-key pairs.
_KERNEL_CALL_COST = 1024
# The cost of gathering one key, in queries that attend to it.
_GATHER_COST = 4


@dataclass(frozen=True)
class SequenceChunk:
    """The tokens of one sequence in a forward pass.

    Attributes:
        prefix_kv: The keys and values of each prefix segment, in order.
        slots: The KV cache slot of each token after the prefix. The chunk's tokens are last.
        positions: The position id of each token in `slots`.
        num_tokens: The number of tokens in the chunk.
        tree_start: The index in `slots` of the first token that has one of `subtree_ends`.
        subtree_ends: A token is visible only to the tokens before `tree_start - 1 + subtree_end`.
    """

    prefix_kv: tuple[PrefixKV, ...]
    slots: Sequence[int]
    positions: Sequence[int]
    num_tokens: int
    tree_start: int
    subtree_ends: Sequence[int]


@dataclass(frozen=True)
class _Bucket:
    """Chunks of similar size, padded for one kernel call."""

    query_indices: Tensor  # [chunks * length], into the packed tokens
    kv_indices: Tensor  # [2 * chunks * kv_heads * keys], into the vectors of a layer's KV cache
    is_visible: NDArray[np.bool_]  # [chunks, length, keys]
    key_positions: NDArray[np.int64]  # [chunks, 1, keys]
    query_positions: NDArray[np.int64]  # [chunks, length, 1]


class PrefixSpan(NamedTuple):
    """The packed tokens `start:end` attend to `segment`, which starts at `position`."""

    segment: PrefixKV
    position: int
    start: int
    end: int


class AttentionMetadata:
    """The layout of a forward pass, computed once for all layers.

    Args:
        chunks: Chunks that share a prefix segment must be adjacent.
        kv_cache: [layers, slots, 2, kv_heads, head_dim].
        group_size: Query heads per key-value head.
    """

    def __init__(self, chunks: Sequence[SequenceChunk], kv_cache: Tensor, group_size: int) -> None:
        self._kv_cache, self._group_size = kv_cache, group_size
        starts = [0, *accumulate(chunk.num_tokens for chunk in chunks)]
        self._slots = self._to_tensor([s for c in chunks for s in c.slots[-c.num_tokens :]])
        self._positions = np.array([p for c in chunks for p in c.positions[-c.num_tokens :]])
        self._prefix_spans = list(_find_prefix_spans(chunks))
        self._masks: dict[int | None, tuple[list[Tensor], list[Tensor | None]]] = {}
        self._buckets: list[_Bucket] = []
        unpad_indices, offset = np.empty(starts[-1], dtype=np.int64), 0
        for indices in _group_by_size(chunks):
            length = max(chunks[i].num_tokens for i in indices)
            self._add_bucket([(chunks[i], starts[i]) for i in indices], length)
            for i in indices:
                start, end = starts[i : i + 2]
                unpad_indices[start:end] = offset + np.arange(end - start)
                offset += length
        self._unpad_indices = self._to_tensor(unpad_indices)

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Cache `k` and `v`, and return the attention output. All are [tokens, heads, head_dim].

        With a sliding `window`, a token attends only to that many positions, including its own.
        """
        if window not in self._masks:
            self._masks[window] = self._build_masks(window)
        bucket_masks, prefix_masks = self._masks[window]
        num_tokens, heads, dim = k.shape
        cache = self._kv_cache[layer]
        cache.index_copy_(0, self._slots, torch.stack((k, v), 1))
        grouped = q.unflatten(1, (heads, self._group_size)).transpose(1, 2)
        q = torch.mul(grouped, scale, out=q.new_empty(grouped.shape))
        outs, lses = [], []
        for bucket, mask in zip(self._buckets, bucket_masks, strict=True):
            size = len(mask)
            kv = cache.view(-1, dim).index_select(0, bucket.kv_indices)
            keys, values = kv.view(2, size, heads, -1, dim).transpose(2, 3).unbind()
            queries = q.index_select(0, bucket.query_indices).view(size, -1, heads, dim)
            out, lse = attend_suffix(queries, keys, values, mask)
            outs.append(out.reshape(-1, self._group_size, heads, dim))
            lses.append(lse.reshape(-1, self._group_size, heads))
        out, lse = (torch.cat(x).index_select(0, self._unpad_indices) for x in (outs, lses))
        flat = q.flatten(0, 1), out.flatten(0, 1), lse.flatten(0, 1)
        for span, prefix_mask in zip(self._prefix_spans, prefix_masks, strict=True):
            rows = slice(span.start * self._group_size, span.end * self._group_size)
            span_q, span_out, span_lse = (x[rows] for x in flat)
            span.segment.merge_attention(layer, span_q, span_out, span_lse, prefix_mask)
        return out.transpose(1, 2).reshape(num_tokens, -1, dim)

    def _add_bucket(self, members: Sequence[tuple[SequenceChunk, int]], length: int) -> None:
        keys = np.arange(align_length(max(len(chunk.slots) for chunk, _ in members)))
        slots = np.full((len(members), 1, len(keys)), PADDING_SLOT)
        key_positions, queries, visible = np.zeros_like(slots), [], []
        for row, (chunk, start) in enumerate(members):
            slots[row, 0, : len(chunk.slots)] = chunk.slots
            key_positions[row, 0, : len(chunk.slots)] = chunk.positions
            offsets = np.minimum(np.arange(length), chunk.num_tokens - 1)  # pad with the last
            index = (len(chunk.slots) - chunk.num_tokens + offsets)[:, None]
            ends = np.full(len(keys), len(keys))
            tree_ends = chunk.subtree_ends[: max(len(chunk.slots) - chunk.tree_start, 0)]
            ends[chunk.tree_start :][: len(tree_ends)] = np.add(tree_ends, chunk.tree_start - 1)
            visible.append((keys <= index) & (index < ends))
            queries.append(start + offsets)
        # Gather by head: kernels read contiguous keys up to three times as fast.
        vectors = np.arange(2 * self._kv_cache.shape[3]).reshape(2, 1, -1, 1)
        kv_indices = self._to_tensor((slots * vectors.size + vectors).ravel())
        positions = key_positions, self._positions[np.array(queries)][..., None]
        query_indices = self._to_tensor(np.concatenate(queries))
        self._buckets.append(_Bucket(query_indices, kv_indices, np.array(visible), *positions))

    def _build_masks(self, window: int | None) -> tuple[list[Tensor], list[Tensor | None]]:
        """Return the mask of each bucket, and of each prefix span that needs one."""
        limit = window or np.inf
        bucket_masks = [
            self._to_mask(b.is_visible & (b.key_positions > b.query_positions - limit))
            for b in self._buckets
        ]
        prefix_masks: list[Tensor | None] = []
        for segment, position, start, end in self._prefix_spans:
            cutoffs = self._positions[None, start:end, None] - limit - position
            keys = np.arange(align_length(len(segment)))
            is_cut = cutoffs.max() >= 0
            prefix_masks.append(
                self._to_mask(keys > cutoffs)[..., : len(segment)] if is_cut else None
            )
        return bucket_masks, prefix_masks

    def _to_mask(self, is_visible: NDArray[np.bool_]) -> Tensor:
        """Return an additive mask. It is finite, since a window can exclude a whole segment."""
        masked = self._to_tensor(~is_visible.repeat(self._group_size, axis=1)[:, None])
        mask = torch.zeros_like(masked, dtype=self._kv_cache.dtype)
        return mask.masked_fill_(masked, torch.finfo(mask.dtype).min / 2)

    def _to_tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self._kv_cache.device)


def _find_prefix_spans(chunks: Sequence[SequenceChunk]) -> Iterator[PrefixSpan]:
    """Yield the span of each prefix segment of `chunks`, last level first."""
    for level in reversed(range(max(len(chunk.prefix_kv) for chunk in chunks))):
        keys, end = [[*map(id, chunk.prefix_kv[: level + 1])] for chunk in chunks], 0
        for _, indices in groupby(range(len(chunks)), keys.__getitem__):
            first, *others = (chunks[index] for index in indices)
            start, end = end, end + first.num_tokens + sum(chunk.num_tokens for chunk in others)
            if level < len(first.prefix_kv):
                position = sum(map(len, first.prefix_kv[:level]))
                yield PrefixSpan(first.prefix_kv[level], position, start, end)


def _group_by_size(chunks: Sequence[SequenceChunk]) -> list[list[int]]:
    """Group the indices of `chunks` wherever padding costs less than another kernel call."""
    sizes = [(chunk.num_tokens + _GATHER_COST, len(chunk.slots)) for chunk in chunks]
    groups: list[list[int]] = []
    max_keys = useful = 0
    for index in sorted(range(len(chunks)), key=sizes.__getitem__):
        length, num_keys = sizes[index]
        max_keys, useful = max(max_keys, num_keys), useful + length * num_keys
        if groups and (len(groups[-1]) + 1) * length * max_keys - useful <= _KERNEL_CALL_COST:
            groups[-1].append(index)
        else:
            groups.append([index])
            max_keys, useful = num_keys, length * num_keys
    return groups


def _forward_attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **options: Any
) -> tuple[Tensor, None]:
    scale = options.get("scaling") or q.shape[-1] ** -0.5
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    metadata, window = options["tapp_metadata"], options.get("sliding_window")
    return metadata.attend(module.layer_idx, q, k, v, scale, window)[None], None


AttentionInterface.register(BACKEND_NAME, _forward_attention)
