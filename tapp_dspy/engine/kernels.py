"""Attention kernels that return the log-sum-exp (`lse`), so that partial results can be merged.

Queries are already scaled. Grouped query heads are folded into the query length, so keys are never
repeated.
"""

import torch
from torch import Tensor

# The CUDA kernel requires the rows of a mask to be padded to a multiple of this many keys.
ALIGNMENT = 16
# Few enough scores to stay in the CPU cache between the two matrix products.
_SCORES_PER_TILE = 1 << 20
# With fewer keys or queries, call overhead makes `attend_matmul` slower than the fused kernel.
_MIN_MATMUL_LENGTH = 40
# Beyond this magnitude of `lse`, exponentials may have overflowed or underflowed.
_MAX_SAFE_LSE = 60
_HAS_AMX = torch.cpu.get_capabilities().get("amx_bf16", False)


def align_length(length: int) -> int:
    return -(-length // ALIGNMENT) * ALIGNMENT


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the output and `lse` for tensors of [batch, length, heads, head_dim].

    Only private torch kernels return `lse`. The tests compare them with `attend_reference`.
    """
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if q.is_cpu:
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        out, lse = flash(q, k, v, attn_mask=mask, scale=1.0)
    elif q.is_cuda:
        bias = None if mask is None else mask.expand(-1, q.shape[1], -1, -1)
        efficient = torch.ops.aten._scaled_dot_product_efficient_attention
        out, lse, *_ = efficient(q, k, v, bias, True, scale=1.0)
        lse = lse[..., : q.shape[2]]  # the kernel pads it
    else:
        out, lse = attend_reference(q, k, v, mask)
    return out.transpose(1, 2), lse.transpose(1, 2)


def attend_reference(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    scores = q.float() @ k.float().mT + (0 if mask is None else mask)
    return scores.softmax(-1).to(v.dtype) @ v, scores.logsumexp(-1)


class PrefixKV:
    """The keys and values of a prefix segment, from [layers, length, 2, heads, head_dim]."""

    def __init__(self, kv: Tensor) -> None:
        by_head = kv.permute(0, 2, 3, 1, 4).contiguous().transpose(2, 3)
        self._layers = [(k[None], v[None]) for k, v in by_head]
        self._length = kv.shape[1]

    def __len__(self) -> int:
        return self._length

    def merge_attention(
        self, layer: int, q: Tensor, out: Tensor, lse: Tensor, mask: Tensor | None = None
    ) -> None:
        """Merge the attention of `q` [length, heads, head_dim] into `out` and `lse` in place."""
        prefix_out, prefix_lse = self._attend(layer, q, mask)
        weight = (prefix_lse - lse).sigmoid_()
        out.lerp_(prefix_out, weight[..., None].to(out.dtype))
        torch.logaddexp(lse, prefix_lse, out=lse)

    def _attend(self, layer: int, q: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        out, lse = attend(q[None], *self._layers[layer], mask)
        return out[0], lse[0]


class CenteredPrefixKV(PrefixKV):
    """Subtracts the mean key once, for `attend_matmul`."""

    def __init__(self, kv: Tensor) -> None:
        keys, means = _center_keys(kv[:, :, 0])
        super().__init__(torch.stack((keys, kv[:, :, 1]), 2))
        self._means = means.unbind()

    def _attend(self, layer: int, q: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        out, lse = attend_matmul(q[None], *self._layers[layer], mask)
        return out[0], (q * self._means[layer]).sum(-1).add_(lse[0])


def create_prefix_kv(kv: Tensor) -> PrefixKV:
    return CenteredPrefixKV(kv) if _is_matmul_faster(kv, kv.shape[1]) else PrefixKV(kv)


def attend_suffix(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the result of `attend`, from the faster kernel for these shapes."""
    if not _is_matmul_faster(q, min(q.shape[1], k.shape[1])):
        return attend(q, k, v, mask)
    keys, mean = _center_keys(k)
    out, lse = attend_matmul(q, keys, v, mask)
    return out, (q * mean).sum(-1).add_(lse)


def attend_matmul(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the result of `attend` from two matrix products. `k` must have zero mean.

    Centering leaves softmax unchanged and makes the scores small: bfloat16 rounds them less, and
    the maximum need not be subtracted.
    """
    tile_size = align_length(_SCORES_PER_TILE // k[..., 0].numel() + 1)
    keys, values = k.permute(0, 2, 3, 1), v.transpose(1, 2)
    outs, totals = [], []
    for start in range(0, q.shape[1], tile_size):
        scores = q[:, start : start + tile_size].transpose(1, 2) @ keys
        if mask is not None:
            scores += mask[:, :, start : start + tile_size]
        totals.append(scores.exp_().sum(-1).transpose(1, 2))
        outs.append((scores @ values).transpose(1, 2))
    total = torch.cat(totals, 1)
    lse = total.float().log()
    if lse.abs().max() < _MAX_SAFE_LSE:
        return torch.cat(outs, 1).div_(total[..., None]), lse
    return attend(q, k, v, mask)


def _center_keys(k: Tensor) -> tuple[Tensor, Tensor]:
    mean = k.mean(1, keepdim=True, dtype=torch.float32)
    return (k - mean).to(k.dtype), mean


def _is_matmul_faster(x: Tensor, length: int) -> bool:
    """Without AMX, the fused CPU kernel does not use bfloat16 instructions."""
    return x.is_cpu and x.dtype == torch.bfloat16 and not _HAS_AMX and length >= _MIN_MATMUL_LENGTH
