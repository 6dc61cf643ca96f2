"""CPU time per row of each feature through each interface, on one row and on many.

python -m evals.benchmark.features 2000           # a scripted model: overhead only
python -m evals.benchmark.features 200 local/HuggingFaceTB/SmolLM2-135M
"""

import asyncio
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass, field
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time
from typing import Any
from unittest.mock import patch

import dspy

from evals.scale import InstantBackend
from tapp_dspy import TAPP, load_lm
from tapp_dspy.adapters.field_specs import build_text_signature
from tapp_dspy.backends.bridge import build_lm
from tapp_dspy.cli import app

INSTRUCTION = "Is the ticket about billing or shipping?"
CHOICES = ("billing", "shipping")


@dataclass(frozen=True)
class Feature:
    instruction: str
    choices: Sequence[str] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    flags: Sequence[str] = ()

    def build_module(self) -> TAPP:
        return TAPP(build_text_signature(self.instruction, self.choices), **self.settings)


FEATURES = {
    "Choices, raw": Feature(INSTRUCTION, CHOICES, {"calibrate": False}, ["--no-calibrate"]),
    "Choices, calibrated": Feature(INSTRUCTION, CHOICES),
    "Choices, inferred from the instruction": Feature(INSTRUCTION),
    "Choices, in a FLAN template": Feature(
        INSTRUCTION, CHOICES, {"template": "flan"}, ["--template=flan"]
    ),
    "Free text": Feature("Copy out the number of the order."),
}


def run_sequentially(feature: Feature, texts: Sequence[str]) -> None:
    module = feature.build_module()
    for text in texts:
        module(input=text)


def run_batch(feature: Feature, texts: Sequence[str]) -> None:
    examples = [dspy.Example(input=text).with_inputs("input") for text in texts]
    feature.build_module().batch(examples, disable_progress_bar=True)


def run_async(feature: Feature, texts: Sequence[str]) -> None:
    async def call_all(module: TAPP) -> None:
        await asyncio.gather(*(module.acall(input=text) for text in texts))

    asyncio.run(call_all(feature.build_module()))


def run_cli(feature: Feature, texts: Sequence[str]) -> None:
    """Run `tapp run` from file to file, reusing the loaded model."""
    reuse_lm = patch("tapp_dspy.backends.bridge.load_lm", return_value=dspy.settings.lm)
    with TemporaryDirectory() as directory, reuse_lm, redirect_stderr(StringIO()):
        Path(directory, "in.txt").write_text("\n".join(texts))
        args = ["run", f"{directory}/in.txt", "--output", f"{directory}/out.csv", *feature.flags]
        args += ["--choices", ",".join(feature.choices)] if feature.choices else []
        if app([*args, "--instruction", feature.instruction], standalone_mode=False):
            sys.exit("A row failed.")


INTERFACES: dict[str, Callable[[Feature, Sequence[str]], None]] = {
    "Module": run_sequentially,
    "`batch`": run_batch,
    "async": run_async,
    "`tapp run`": run_cli,
}


def main(row_count: str, model: str | None = None) -> None:
    texts = [f"I was charged twice for order {number}." for number in range(int(row_count))]
    lm = load_lm(model, cache=False) if model else build_lm(InstantBackend(), cache=False)
    dspy.configure(lm=lm)
    print(f"| CPU ms per row, for 1 and for {len(texts):,} | {' | '.join(INTERFACES)} |")
    print("|---" * (len(INTERFACES) + 1) + "|")
    for name, feature in FEATURES.items():
        run_cli(feature, texts[:32])  # warm up imports, caches and weight packing
        cells = []
        for interface in INTERFACES.values():
            times = []
            # Sequential calls to a real model are slow, and their time per row is constant.
            max_rows = 16 if model and interface is run_sequentially else None
            for subset in (texts[:1], texts[:max_rows]):
                start = process_time()
                interface(feature, subset)
                times.append(1000 * (process_time() - start) / len(subset))
            cells.append(", ".join(f"{time:.{1 if time >= 10 else 2}f}" for time in times))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
