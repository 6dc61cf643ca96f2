"""Tokenizes, packs and pads training examples."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tapp_dspy.engine.tokenizer import PrefixTokenizer
from tapp_dspy.errors import TappError
from tapp_dspy.tuning.config import TrainingConfig

IGNORE_INDEX = -100
# With this many examples to choose from, first-fit packing leaves almost no gaps.
PACKING_BUFFER_SIZE = 512

type TokenizedRow = dict[str, list[int]]


class ExampleEncoder:
    """Tokenizes as the engine does. An example that is too long is skipped, never truncated."""

    def __init__(self, tokenizer: Any, config: TrainingConfig, *, seq2seq: bool) -> None:
        if tokenizer.eos_token_id is None:
            raise TappError(f"{config.model} has no EOS token, so it cannot learn to stop.")
        self._tokenizer = PrefixTokenizer(tokenizer.backend_tokenizer, templated=False)
        self._eos_id, self._config, self._seq2seq = tokenizer.eos_token_id, config, seq2seq
        self.counts: Counter[str] = Counter()

    def encode(self, examples: Iterable[Mapping[str, str]]) -> Iterator[TokenizedRow]:
        """Yield the tokenized `examples`, until there are enough tokens for all steps."""
        config = self._config
        for example in examples:
            prompt = [*self._tokenizer.encode(example["prompt"])]
            (answer,) = self._tokenizer.encode_continuations(
                example["prompt"], [example["completion"]]
            )
            target = [*answer, self._eos_id]
            if len(prompt) > config.max_input_tokens or len(target) > config.max_target_tokens:
                self.counts["too_long"] += 1
                continue
            self.counts.update(examples=1, tokens=len(prompt) + len(target))
            if self._seq2seq:
                yield {"input_ids": [*prompt, self._eos_id], "labels": target}
            else:
                labels = [IGNORE_INDEX] * len(prompt) + target
                yield {"input_ids": prompt + target, "labels": labels}
            if self.counts["tokens"] >= config.steps * config.batch_tokens:
                return


def pack_examples(examples: Iterator[TokenizedRow], length: int) -> Iterator[TokenizedRow]:
    """Pack `examples` into rows of at most `length` tokens. Each restarts its position ids."""
    for buffer in batched(examples, PACKING_BUFFER_SIZE):
        rows: list[TokenizedRow] = []
        for example in sorted(buffer, key=lambda example: -len(example["input_ids"])):
            size = len(example["input_ids"])
            row = next((row for row in rows if len(row["input_ids"]) + size <= length), None)
            if row is None:
                row = {"input_ids": [], "labels": [], "position_ids": []}
                rows.append(row)
            for name, values in {**example, "position_ids": [*range(size)]}.items():
                row[name] += values
        yield from rows


@dataclass(frozen=True)
class Collator:
    """Pads rows on the right.

    Attributes:
        targets_only: Compute logits only at target positions. On a small model the other
            positions take a quarter of the time and most of the memory.
        with_lengths: Add the example lengths of a single packed row, for `PER_EXAMPLE_ATTENTION`.
    """

    targets_only: bool
    with_lengths: bool = False

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        def pad_column(name: str, padding: int) -> Tensor:
            values = [torch.tensor(row[name], dtype=torch.long) for row in rows]
            return pad_sequence(values, batch_first=True, padding_value=padding)

        batch: dict[str, Any] = {"input_ids": pad_column("input_ids", 0)}
        batch["labels"] = pad_column("labels", IGNORE_INDEX)
        if "position_ids" in rows[0]:  # with an attention mask, transformers would ignore restarts
            batch["position_ids"] = pad_column("position_ids", 0)
        else:
            batch["attention_mask"] = (pad_column("input_ids", -1) >= 0).long()
        if self.targets_only:
            shifted = batch["labels"][:, 1:]
            indices = (shifted != IGNORE_INDEX).any(0).nonzero()[:, 0]
            batch |= {"logits_to_keep": indices, "shift_labels": shifted[:, indices].contiguous()}
        if self.with_lengths:
            (positions,) = batch["position_ids"]
            batch["lengths"] = (positions[positions.roll(-1) == 0] + 1).tolist()
        return batch


@torch.no_grad()
def supports_packing(model: Any) -> bool:
    """Return whether `model` blocks attention across a restart of the position ids."""
    tokens = torch.tensor([[5, 6, 7, 8], [9, 10, 7, 8]], device=model.device)
    positions = torch.tensor([[0, 1, 0, 1]] * 2, device=model.device)
    logits = model(input_ids=tokens, position_ids=positions, use_cache=False).logits
    return torch.allclose(logits[0, 2:], logits[1, 2:], atol=1e-4)
