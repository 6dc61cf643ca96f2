"""Times each engine in turn on the same prompts, weights, precision and cores."""

import json
import sys
from fnmatch import fnmatch
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import typer
from transformers import AutoConfig, AutoTokenizer
from typer import Option

from evals.benchmark.limit import compute_matmul_limit
from evals.benchmark.peers import Setup
from evals.benchmark.tables import format_tables
from evals.benchmark.timing import list_entries, time_in_subprocess
from evals.benchmark.workloads import build_warm_up, load_workloads
from tapp_dspy import Prefix


def main(
    data: Annotated[Path, Option(help="A SuperNI directory.")],
    prefix: Annotated[Path, Option(help="A prefix file.")],
    out: Annotated[Path, Option(help="The JSON file for the results.")],
    model: str = "HuggingFaceTB/SmolLM2-135M",
    dtype: str = "bfloat16",
    split: Annotated[Literal["train", "test"], Option(help="Tune on train only.")] = "test",
    llama_server: Path | None = None,
    llama_gguf: Path | None = None,
    openvino_gguf: Path | None = None,
    only: Annotated[list[str] | None, Option(help="A glob of the table rows to run.")] = None,
    workload: Annotated[list[str] | None, Option(help="The name of a workload to run.")] = None,
    every: Annotated[int, Option(help="Use only every n-th row.")] = 1,
) -> None:
    setup = Setup(model, dtype, torch.get_num_threads(), llama_server, llama_gguf, openvino_gguf)
    demos = Prefix.load(prefix)
    workloads = [w.subsample(every) for w in load_workloads(data, split, demos)]
    workloads = [w for w in workloads if not workload or w.name in workload]
    results: dict[str, Any] = {
        "model": model,
        "dtype": dtype,
        "machine": f"{setup.threads} cores of {torch.cpu.get_capabilities()['cpu_name']}",
        "rows": {w.name: len(w.rows) for w in workloads},
        "contestants": {},
    }
    reference: dict[str, list[str]] = {}
    for entry in list_entries(setup):
        if only and not any(fnmatch(entry.name, pattern) for pattern in only):
            continue
        print(f"Timing {entry.name}", file=sys.stderr)
        timings = time_in_subprocess(entry, setup, build_warm_up(demos), workloads)
        reference = reference or {name: timing.answers for name, timing in timings.items()}
        comparable = {w.name for w in workloads if entry.is_comparable(w)}
        summaries = {
            name: timing.summarize(reference[name][:: entry.step] if name in comparable else [])
            for name, timing in timings.items()
        }
        results["contestants"][entry.name] = {"is_peer": entry.is_peer, "workloads": summaries}
    encode = AutoTokenizer.from_pretrained(model).encode
    texts = [prompt.text for prompt in workloads[0].render_prompts()]
    lengths = [(len(encode(text)), len(encode(text[text.rindex("Input:") :]))) for text in texts]
    config = AutoConfig.from_pretrained(model)
    results["limit"] = compute_matmul_limit(config, lengths, getattr(torch, dtype))
    out.write_text(json.dumps(results, indent=1) + "\n")
    print(format_tables(results))


if __name__ == "__main__":
    typer.run(main)
