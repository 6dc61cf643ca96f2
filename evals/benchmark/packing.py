"""Non-padding tokens per second in tuning, packed against padded, with the laptop preset.

python -m evals.benchmark.packing SUPERNI_DIRECTORY [STEPS]
"""

import sys
from tempfile import TemporaryDirectory
from time import process_time
from typing import Any

from tapp_dspy.tuning.config import TrainingConfig
from tapp_dspy.tuning.trainer import Training


def measure_throughput(data: str, steps: int, packing: bool) -> float:
    """Return tokens per CPU second, excluding the first step, which includes initialization."""
    with TemporaryDirectory() as directory:
        # Use the mixture of a full run, so that the batches are representative.
        config = TrainingConfig.from_preset("laptop", data=data, packing=packing)
        training = Training(config, directory)
        samples: list[tuple[float, int]] = []
        trainer = training.build_trainer(lambda *_: samples.append((process_time(), sum(counts))))
        trainer.args.max_steps, trainer.args.save_strategy = steps + 1, "no"
        counts: list[int] = []
        step = trainer.training_step

        def count_and_step(model: Any, batch: Any, *rest: Any) -> Any:
            # On a CPU a packed batch is one row, so it has no padding.
            mask = batch.get("attention_mask")
            counts.append(batch["input_ids"].numel() if mask is None else int(mask.sum()))
            return step(model, batch, *rest)

        trainer.training_step = count_and_step
        trainer.train()
    (start, before), (end, after) = samples[0], samples[-1]
    return (after - before) / (end - start)


def main(data: str, steps: str = "6") -> None:
    packed, padded = (measure_throughput(data, int(steps), packing) for packing in (True, False))
    print(f"Packed: {packed:.0f}. Padded: {padded:.0f}. Ratio: {packed / padded:.2f}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
