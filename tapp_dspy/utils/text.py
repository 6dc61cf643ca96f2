"""Comparison of labels, stop strings and text digests."""

import hashlib
import re
from collections.abc import Iterable, Sequence

# What opens and closes the reasoning of each family of models, when a reply has it inline.
REASONING_TAGS = (
    *((f"<{name}>", f"</{name}>") for name in ("think", "thinking", "thought", "reasoning")),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis", "<|channel|>final<|message|>"),
)


def contains_phrase(text: str, phrase: str) -> bool:
    """Return whether `phrase` occurs in `text` as whole words: "no" is not in "not"."""
    return re.search(rf"(?<!\w){re.escape(phrase)}(?!\w)", text, re.IGNORECASE) is not None


def normalize_label(label: str) -> str:
    """Return the form in which `label` is compared: "Yes." becomes "yes"."""
    label = label.strip().lower()
    return label.removesuffix(".") or label


def normalize_labels(labels: Iterable[str]) -> frozenset[str]:
    return frozenset(map(normalize_label, labels))


def truncate_at_stop(text: str, stops: Sequence[str]) -> tuple[str, bool]:
    """Return `text` up to the first of `stops`, and whether one was found.

    A whitespace-only stop string does not match the whitespace before an answer.
    """
    start = len(text) - len(text.lstrip())
    ends = [end for stop in stops if (end := text.find(stop, 0 if stop.strip() else start)) >= 0]
    return text[: min(ends, default=None)], bool(ends)


def hash_text(text: str) -> str:
    """Return a digest of `text`. Journals store these, so the algorithm must not change."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:24]
