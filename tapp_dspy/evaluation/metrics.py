"""SuperNI's two metrics, for any DSPy program.

    dspy.Evaluate(devset=examples, metric=rouge_l)(program)

Each compares the prediction's last output field with the example's `references`, or else with the
example's field of the same name, and returns the best match as a number from 0 to 1.
"""

import string
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from functools import lru_cache
from itertools import chain
from typing import Any

import dspy
import regex
from nltk.stem.porter import PorterStemmer
from rouge_score.tokenize import tokenize

from tapp_dspy.adapters.values import format_as_text
from tapp_dspy.errors import TappError
from tapp_dspy.utils.text import normalize_label

Metric = Callable[[dspy.Example, dspy.Prediction], float]

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_LETTER = regex.compile(r"\p{L}")
_NON_LATIN_LETTER = regex.compile(r"[\p{L}--\p{Latin}]", regex.V1)
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_WORD = regex.compile(rf"{_UNSPACED}\p{{M}}*|[[\p{{L}}\p{{M}}\p{{N}}]--{_UNSPACED}]+", regex.V1)


def exact_match(example: dspy.Example, prediction: dspy.Prediction, trace: Any = None) -> float:
    """Return 1 if `prediction` equals a reference, ignoring case, punctuation and whitespace.

    An `int` or `float` output is compared by value, as its sign and point are not punctuation.
    """
    answer, references = _extract_texts(example, prediction)
    if type(prediction[prediction.keys()[-1]]) in (int, float):
        return label_match(example, prediction)
    return float(normalize(answer) in map(normalize, references))


def label_match(example: dspy.Example, prediction: dspy.Prediction, trace: Any = None) -> float:
    """Like `exact_match`, but A+ differs from A-, and numbers are compared by value."""
    answer, references = _extract_texts(example, prediction)
    if (number := parse_decimal(answer)) is not None:
        return float(number in map(parse_decimal, references))
    return float(normalize_label(answer) in map(normalize_label, references))


def rouge_l(example: dspy.Example, prediction: dspy.Prediction, trace: Any = None) -> float:
    """Return ROUGE-L F1 with stemming. It equals the official score on English references."""
    answer, references = _extract_texts(example, prediction)
    return max(_compute_f1(_select_tokenizer(text), answer, text) for text in references)


def official_rouge_l(
    example: dspy.Example, prediction: dspy.Prediction, trace: Any = None
) -> float:
    """Return ROUGE-L as the benchmark's script computes it, on ASCII letters and digits only."""
    answer, references = _extract_texts(example, prediction)
    return max(_compute_f1(_tokenize_english, answer, reference) for reference in references)


def normalize(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).lower().translate(_PUNCTUATION).split())


def _extract_texts(example: dspy.Example, prediction: dspy.Prediction) -> tuple[str, list[str]]:
    field = prediction.keys()[-1]
    references = example.get("references", example.get(field))
    if references is None:
        raise TappError(f"The example has neither `references` nor `{field}` to compare with.")
    if "references" not in example or not isinstance(references, list | tuple):
        references = [references]
    return format_as_text(prediction[field]), list(map(format_as_text, references))


def parse_decimal(text: str) -> Decimal | None:
    with suppress(InvalidOperation):
        if (number := Decimal(text)).is_finite():
            return number
    return None


class _Stemmer:
    """Caches stems, as stemming dominates ROUGE's run time."""

    stem = staticmethod(lru_cache(maxsize=2**17)(PorterStemmer().stem))


@lru_cache(maxsize=2**15)
def _tokenize_english(text: str) -> Sequence[str]:
    return tuple(tokenize(text, _Stemmer))


def _tokenize_multilingual(text: str) -> Sequence[str]:
    """Split `text` into words. In a script without spaces, each character is a token."""
    words = _WORD.findall(unicodedata.normalize("NFKC", text).casefold())
    stems = (_tokenize_english(word) if word.isascii() else [word] for word in words)
    return list(chain.from_iterable(stems))


def _select_tokenizer(reference: str) -> Callable[[str], Sequence[str]]:
    # English references may contain a few Greek letters, and must keep their official score.
    is_english = reference.isascii() or (
        10 * len(_NON_LATIN_LETTER.findall(reference)) <= len(_LETTER.findall(reference))
    )
    return (
        _tokenize_english if is_english and _tokenize_english(reference) else _tokenize_multilingual
    )


def _compute_f1(tokenizer: Callable[[str], Sequence[str]], answer: str, reference: str) -> float:
    actual, expected = tokenizer(answer), tokenizer(reference)
    lcs_length = _compute_lcs_length(actual, expected)
    return 2 * lcs_length / (len(actual) + len(expected)) if lcs_length else 0.0


def _compute_lcs_length(left: Sequence[str], right: Sequence[str]) -> int:
    """Bit-parallel LCS. `row` encodes a row of the DP table, with a 0 bit at each increment."""
    masks: dict[str, int] = {}
    for index, word in enumerate(right):
        masks[word] = masks.get(word, 0) | 1 << index
    row = ones = (1 << len(right)) - 1
    for word in left:
        matched = row & masks.get(word, 0)
        row = ((row + matched) | (row - matched)) & ones
    return len(right) - row.bit_count()
