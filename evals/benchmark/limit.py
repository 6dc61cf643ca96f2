"""The upper bound on rows/s that the model's matrix products impose."""

from collections.abc import Sequence
from functools import partial
from timeit import repeat
from typing import Any

import torch
from transformers import AutoModel

from tapp_dspy.engine.linear import PackedLinear


def compute_matmul_limit(
    config: Any, lengths: Sequence[tuple[int, int]], dtype: torch.dtype, device: str = "cpu"
) -> dict[str, float]:
    """Count the FLOPs of the linear layers and attention for the tokens after the prefix.

    `lengths` holds the length of each prompt, and the number of its tokens after the prefix.
    """
    with torch.device("meta"):
        layers = AutoModel.from_config(config).modules()
    num_weights = sum(m.weight.numel() for m in layers if isinstance(m, torch.nn.Linear))
    flops = 0
    for length, uncached in lengths:
        attention = 2 * config.num_hidden_layers * config.hidden_size * (length - uncached // 2)
        flops += 2 * uncached * (num_weights + attention)
    peak = _measure_peak_flops(dtype, device)
    return {"gflops": round(peak / 1e9), "rows_per_second": len(lengths) * peak / flops}


@torch.inference_mode()
def _measure_peak_flops(dtype: torch.dtype, device: str) -> float:
    size, count = (2048, 1) if device == "cpu" else (8192, 10)
    x = torch.randn(size, size, device=device).to(dtype)
    multiply = PackedLinear(x, None) if x.is_cpu else partial(torch.nn.functional.linear, weight=x)

    def run() -> None:
        [multiply(x) for _ in range(count)][-1][0, 0].item()  # waits for the device

    return 2 * size**3 * count / min(repeat(run, number=1, repeat=30))
