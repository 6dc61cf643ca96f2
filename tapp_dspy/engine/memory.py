"""Tensor allocation and transfer."""

from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MMAP_THRESHOLD_BYTES = 31 << 20  # glibc's maximum is 32 MiB


def raise_mmap_threshold() -> None:
    """Free one large block, after which glibc reuses smaller ones and does not unmap them.

    This keeps page faults out of a forward pass. docs/speed.md has its effect.
    """
    bytes(_MMAP_THRESHOLD_BYTES)


def allocate_tensor(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an uninitialized tensor. On the CPU, NumPy requests huge pages, to avoid faults."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    buffer = np.empty(prod(shape) * dtype.itemsize, np.uint8)
    return torch.from_numpy(buffer).view(dtype).view(shape)


def copy_to_device(values: Any, device: torch.device) -> Tensor:
    """Return `values` as a tensor on `device`, without waiting for queued CUDA kernels."""
    tensor = torch.from_numpy(np.asarray(values))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
