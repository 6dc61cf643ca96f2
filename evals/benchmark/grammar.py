"""CPU time of constrained generation, against unconstrained generation of the same lengths.

python -m evals.benchmark.grammar [ROWS] [MODEL]

Exits 1 if a grammar takes more than 1.2x the time.
"""

import json
import sys
from dataclasses import replace
from time import process_time

from tapp_dspy.engine.config import EngineConfig
from tapp_dspy.engine.engine import Engine
from tapp_dspy.engine.generation import GenerationSequence
from tapp_dspy.engine.model_loader import load_model
from tapp_dspy.engine.sampler import SamplingParams
from tapp_dspy.engine.tokenizer import PrefixTokenizer

MAX_RATIO = 1.2
FIELDS = {"customer": {"type": "string"}, "order": {"type": "integer"}, "late": {"type": "boolean"}}
RECORD = {
    "type": "object",
    "properties": FIELDS,
    "required": [*FIELDS],
    "additionalProperties": False,
}
RECORD_GRAMMAR = f'start: " " %json {json.dumps(RECORD)}'
# Each case has an example output and a grammar.
CASES = {
    "JSON record": ('{"customer": "Ann", "order": 17, "late": true}', RECORD_GRAMMAR),
    "JSON record, against a prose example": ("Ann says that order 17 is late.", RECORD_GRAMMAR),
    "Sentence, with no forced tokens": ("Ann says that order 17 is late.", r"start: /[^.\n]+\./"),
}
NAMES = ("Omar", "Mei", "Lucia", "Tom", "Priya")


def main(row_count: str = "16", model: str = "HuggingFaceTB/SmolLM2-135M") -> None:
    config = EngineConfig(name=model)
    loaded = load_model(config)
    engine = Engine(loaded, config)
    tokenizer = PrefixTokenizer(loaded.tokenizer.backend_tokenizer, templated=False)

    def generate(example: str, params: list[SamplingParams]) -> tuple[float, list[int]]:
        """Return the CPU seconds and output lengths. End tokens do not stop generation."""
        prefix = f"Input: This is Ann. Order 17 has not arrived.\nOutput: {example}\n\n"
        start, futures = process_time(), []
        for index, row_params in enumerate(params):
            name = NAMES[index % len(NAMES)]
            text = f"{prefix}Input: {name} here. Where is order {1000 + 37 * index}?\nOutput:"
            prompt = tokenizer.split(text, [len(prefix)])
            sequence = GenerationSequence(*prompt, row_params, frozenset(), tokenizer.decode)
            futures.append(engine.add_request(sequence))
        lengths = [future.result().num_output_tokens for future in futures]
        return process_time() - start, lengths

    print("| Grammar | Tokens per row | CPU ms per row | Unconstrained | Ratio |")
    print("|---|--:|--:|--:|--:|")
    ratios = []
    for name, (example, grammar) in CASES.items():
        params = [SamplingParams(32, grammar=grammar)] * int(row_count)
        generate(example, params[:4])  # warm up the prefix cache, weight packing and the grammar
        seconds, lengths = generate(example, params)
        free_params = [replace(params[0], max_tokens=length, grammar=None) for length in lengths]
        free_seconds, _ = generate(example, free_params)
        ratios.append(seconds / free_seconds)
        means = (total / len(params) for total in (sum(lengths), 1e3 * seconds, 1e3 * free_seconds))
        print(f"| {name} | {' | '.join(f'{mean:.0f}' for mean in means)} | {ratios[-1]:.2f}x |")
    sys.exit(max(ratios) > MAX_RATIO)


if __name__ == "__main__":
    main(*sys.argv[1:])
