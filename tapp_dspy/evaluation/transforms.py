"""The paper's corruptions of a prefix, and the shuffle."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from random import Random

from tapp_dspy.data.download import fetch_news
from tapp_dspy.errors import TappError
from tapp_dspy.evaluation.conditions import Transform
from tapp_dspy.prefix.demo import Demo
from tapp_dspy.utils.text import contains_phrase, normalize_label
from tapp_dspy.utils.validation import read_text

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[A-Z])|\n+")


class NoiseCorpus:
    """Text unrelated to any task. Without a `words` file, words are taken from `news`."""

    def __init__(self, news: Path | None, words: Path | None) -> None:
        self._news, self._words = news, words

    @cached_property
    def sentences(self) -> list[str]:
        return _read_lines(self._news or fetch_news())

    @cached_property
    def words(self) -> list[str]:
        tokens = _read_lines(self._words) if self._words else " ".join(self.sentences).split()
        words = sorted({word for word in tokens if word.isalpha() and word.islower()})
        if not words:
            raise TappError(f"{self._words or self._news} has no lower-case word to sample.")
        return words

    def sample_like(self, text: str, rng: Random) -> str:
        """Return news text with as many words as `text`."""
        length = max(len(text.split()), 1)
        words: list[str] = []
        while len(words) < length:
            words += rng.choice(self.sentences).split()
        return " ".join(words[:length]).rstrip(".,;:") + "."


def apply_transforms(
    demos: Sequence[Demo], transforms: Sequence[Transform], corpus: NoiseCorpus, seed: int
) -> tuple[Demo, ...]:
    """Apply `transforms` to `demos` in order, with replacement text from `corpus`."""
    for name in transforms:
        # Both corruptions of the instruction sample the same news, so only the choices differ.
        rng = Random(f"{seed}/{name.removesuffix('-choices')}")
        if name == "shuffle":
            demos = _shuffle_demos(list(demos), rng)
        else:
            demos = [_corrupt_demo(demo, name, corpus, rng) for demo in demos]
    return tuple(demos)


def _shuffle_demos(demos: list[Demo], rng: Random) -> list[Demo]:
    """Return `demos` in a different order, if one exists."""
    shuffled = demos.copy()
    while shuffled == demos and len(set(demos)) > 1:
        rng.shuffle(shuffled)
    return shuffled


def _find_choice_sentence(demo: Demo) -> str:
    """Return the last of the instruction's sentences that name the most choices."""
    choices = [normalize_label(choice) for choice in demo.choices or [demo.output]]
    sentences = reversed(_SENTENCE_END.split(demo.instruction))
    return max(sentences, key=lambda text: sum(contains_phrase(text, choice) for choice in choices))


def _corrupt_demo(demo: Demo, transform: Transform, corpus: NoiseCorpus, rng: Random) -> Demo:
    if transform == "random-output":
        return demo.model_copy(update={"output": rng.choice(corpus.words)})
    if transform == "random-input":
        return demo.model_copy(update={"input": corpus.sample_like(demo.input, rng)})
    instruction = corpus.sample_like(demo.instruction, rng)
    if transform == "random-instruction-choices":
        instruction += f" {_find_choice_sentence(demo)}"
    return demo.model_copy(update={"instruction": instruction})


def _read_lines(path: Path) -> list[str]:
    lines = [line.strip() for line in read_text(path).splitlines() if line.strip()]
    if not lines:
        raise TappError(f"{path} is empty.")
    return lines
