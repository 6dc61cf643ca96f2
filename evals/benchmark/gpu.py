"""Rows/s on a CUDA device, with random weights and tokens. It needs no download and no DSPy.

python -m evals.benchmark.gpu --out RESULTS.json
"""

import gc
import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from timeit import timeit
from typing import Annotated, Any
from uuid import uuid4

import torch
import transformers
import typer
from tokenizers import Tokenizer, models
from typer import Option

from evals.benchmark import gpu_baselines
from evals.benchmark.gpu_baselines import CHOICES, PREFIX, VOCAB_SIZE, Workload, build_workloads
from evals.benchmark.limit import compute_matmul_limit
from tapp_dspy.engine.config import EngineConfig
from tapp_dspy.engine.engine import Engine
from tapp_dspy.engine.generation import GenerationSequence
from tapp_dspy.engine.model_loader import LoadedModel
from tapp_dspy.engine.sampler import SamplingParams
from tapp_dspy.engine.sequence import RequestOutput, ScoringSequence, Sequence

OURS = "tapp-dspy"
_SIZE_NAMES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_key_value_heads")
# The shapes of SmolLM2-1.7B and Mistral-7B.
SHAPES = {"1.7B": (24, 2048, 8192, 32), "7B": (32, 4096, 14336, 8)}
TOKENIZER = Tokenizer(models.WordLevel({f"w{token}": token for token in range(VOCAB_SIZE)}))


def build_model(shape: str, dtype: torch.dtype) -> Any:
    sizes = dict(zip(_SIZE_NAMES, SHAPES[shape], strict=True))
    config = transformers.LlamaConfig(
        vocab_size=VOCAB_SIZE, num_attention_heads=32, eos_token_id=None, **sizes
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    return model.eval().requires_grad_(False)


def start_engine(model: Any) -> Callable[[Workload], list[RequestOutput]]:
    engine = Engine(LoadedModel(model, None, uuid4().hex), EngineConfig(name="random"))

    def build_sequence(row: tuple[int, ...], max_tokens: int) -> Sequence:
        if not max_tokens:
            return ScoringSequence(PREFIX, row, CHOICES)
        params = SamplingParams(max_tokens, stop=["\n\n"], temperature=1.0)
        return GenerationSequence(PREFIX, row, params, frozenset(), TOKENIZER.decode)

    def run(workload: Workload) -> list[RequestOutput]:
        futures = [
            engine.add_request(build_sequence(r, workload.max_tokens)) for r in workload.rows
        ]
        return [future.result() for future in futures]

    return run


# Each engine's start function, and the step between the rows that it runs.
ENGINES: dict[str, tuple[Callable[[Any], Callable[[Workload], object]], int]] = {
    OURS: (start_engine, 1),
    "padded batches": (gpu_baselines.start_padded_batches, 4),
    "generate_batch": (gpu_baselines.start_generate_batch, 16),
}


def time_engine(name: str, model: Any, workloads: dict[str, Workload]) -> dict[str, float]:
    """Return the rows/s of each workload: the median of three runs, after a warm-up."""
    start, step = ENGINES[name]
    run, rates = start(model), {}
    for workload_name, workload in workloads.items():
        # Each run has different rows, so that only the prefix can be cached.
        samples = [workload.resample(step, seed) for seed in range(4)]
        seconds = [timeit(partial(run, sample), gc.enable, number=1) for sample in samples]
        rates[workload_name] = round(len(samples[0].rows) / median(seconds[1:]), 1)
    return rates


@torch.inference_mode()
def measure_float32_error(workload: Workload) -> float:
    """Return the largest difference from the log-probabilities of a plain forward pass."""
    model, sample = build_model("1.7B", torch.float32), workload.resample(128, 0)
    prompts = (torch.tensor([[*sum(PREFIX, ()), *row]], device="cuda") for row in sample.rows)
    expected = torch.cat(
        [model(ids, logits_to_keep=1).logits[0].log_softmax(-1) for ids in prompts]
    )
    scores = torch.tensor([output.scores for output in start_engine(model)(sample)])
    return float((scores - expected[:, [token for (token,) in CHOICES]].cpu()).abs().max())


def main(
    out: Annotated[Path, Option(help="The JSON file for the results.")],
    shape: Annotated[list[str] | None, Option(help="1.7B or 7B. By default, both.")] = None,
    only: Annotated[list[str] | None, Option(help="The name of an engine to run.")] = None,
) -> None:
    workloads = build_workloads()
    results: dict[str, Any] = {
        "device": torch.cuda.get_device_name(),
        "versions": {module.__name__: module.__version__ for module in (torch, transformers)},
        "float32_max_error": measure_float32_error(workloads["classification"]),
    }
    print(results, flush=True)
    lengths = [(sum(map(len, PREFIX)) + len(r), len(r)) for r in workloads["classification"].rows]
    for shape_name in shape or SHAPES:
        rates = results[shape_name] = {}
        for name in only or ENGINES:
            gc.collect()
            model = build_model(shape_name, torch.bfloat16)
            if not rates:
                rates["limit"] = compute_matmul_limit(model.config, lengths, model.dtype, "cuda")
                print(shape_name, "limit", rates["limit"])
            rates[name] = time_engine(name, model, workloads)
            print(shape_name, name, rates[name], flush=True)
            out.write_text(json.dumps(results, indent=1) + "\n")  # keep results if an engine fails


if __name__ == "__main__":
    with TemporaryDirectory() as cache_directory:
        os.environ["XDG_CACHE_HOME"] = cache_directory  # do not evict the user's cached prefixes
        typer.run(main)
