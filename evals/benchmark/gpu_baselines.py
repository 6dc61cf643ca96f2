"""The workloads of the GPU benchmark, and two ways to run them with transformers alone.

Generation samples at temperature 1. Greedy output from random weights repeats itself, which would
inflate the gain from speculative decoding.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import batched
from random import Random
from typing import Any, Self

import torch
from transformers import ContinuousBatchingConfig, DynamicCache, GenerationConfig

VOCAB_SIZE = 49_152
PADDED_BATCH_SIZE = 128


def sample_tokens(rng: Random, count: int) -> tuple[int, ...]:
    return tuple(rng.choices(range(VOCAB_SIZE), k=count))


# The lengths of the paper's prefix and of a task definition.
PREFIX = sample_tokens(Random("prefix"), 1076), sample_tokens(Random("definition"), 64)
CHOICES = [(10,), (20,), (30,)]


@dataclass(frozen=True)
class Workload:
    """`max_tokens` is 0 for classification."""

    rows: list[tuple[int, ...]]
    max_tokens: int

    def resample(self, step: int, seed: int) -> Self:
        """Return every `step`-th row, with new tokens."""
        rng = Random(f"{self.max_tokens}-{seed}")
        return replace(self, rows=[sample_tokens(rng, len(row)) for row in self.rows[::step]])


def build_workloads() -> dict[str, Workload]:
    rng = Random(0)
    return {
        "classification": Workload(
            [sample_tokens(rng, rng.randint(30, 70)) for _ in range(2048)], 0
        ),
        "generation": Workload([sample_tokens(rng, rng.randint(20, 40)) for _ in range(1024)], 32),
    }


def start_padded_batches(model: Any) -> Callable[[Workload], object]:
    """Run batches of similar length on a cached prefix, with a minimal decoding loop."""
    prefix = torch.tensor([sum(PREFIX, ())], device=model.device)
    prefix_cache = DynamicCache()
    # The cache is passed by position, since its keyword depends on the version of transformers.
    model(prefix, None, None, prefix_cache, use_cache=True, logits_to_keep=1)

    @torch.inference_mode()
    def run_batch(rows: tuple[tuple[int, ...], ...], max_tokens: int) -> object:
        width = max(map(len, rows))
        ids = torch.tensor(
            [[-1] * (width - len(row)) + [*row] for row in rows], device=model.device
        )
        mask = torch.nn.functional.pad(ids >= 0, (prefix.shape[1], 0), value=True)
        cache = DynamicCache()
        for layer, cached in enumerate(prefix_cache.layers):
            cache.update(
                *(x.expand(len(rows), -1, -1, -1) for x in (cached.keys, cached.values)), layer
            )
        outputs = []
        for _ in range(max_tokens or 1):
            positions = mask.cumsum(1)[:, -ids.shape[1] :] - 1
            output = model(
                ids.clamp(min=0), mask, positions, cache, use_cache=True, logits_to_keep=1
            )
            probabilities = output.logits[:, -1].float().softmax(-1)
            if not max_tokens:
                return probabilities[:, [token for (token,) in CHOICES]].tolist()
            outputs.append(ids := torch.multinomial(probabilities, 1))
            mask = torch.nn.functional.pad(mask, (0, 1), value=True)
        return torch.cat(outputs, 1).tolist()

    return lambda workload: [
        run_batch(rows, workload.max_tokens)
        for rows in batched(sorted(workload.rows, key=len), PADDED_BATCH_SIZE)
    ]


def start_generate_batch(model: Any) -> Callable[[Workload], object]:
    """Run continuous batching with prefix sharing. For classification, it generates one token."""
    batching = ContinuousBatchingConfig(block_size=32, num_blocks=2048, max_batch_tokens=1024)

    def run(workload: Workload) -> object:
        config = GenerationConfig(
            max_new_tokens=workload.max_tokens or 1, do_sample=True, top_k=0, eos_token_id=-1
        )
        inputs = [[*sum(PREFIX, ()), *row] for row in workload.rows]
        outputs = model.generate_batch(
            inputs, config, batching, progress_bar=False, persistent_manager=True
        )
        if {len(output.generated_tokens) for output in outputs.values()} != {config.max_new_tokens}:
            raise RuntimeError("generate_batch did not complete every request.")
        return outputs

    run(Workload([(1,)], 0))  # caches the prefix
    return run
