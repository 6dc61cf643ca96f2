"""The paper's four selection rules."""

from collections.abc import Iterable
from typing import Literal, get_args

from tapp_dspy.prefix.demo import Demo
from tapp_dspy.prefix.tokens import count_tokens
from tapp_dspy.utils.text import contains_phrase, normalize_label, normalize_labels

Rule = Literal["classification", "overlap", "length", "order"]

MAX_TOKENS = 256


def names_its_choices(demo: Demo) -> bool:
    """Rule 1: return whether `demo` is a classification whose instruction names every choice."""
    choices = normalize_labels(demo.choices)
    is_categorical = len(choices) > 1 and normalize_label(demo.output) in choices
    return is_categorical and not find_unnamed_choices(demo.instruction, demo.choices)


def get_shared_choices(first: Demo, second: Demo) -> frozenset[str]:
    """Rule 2: return the choices that `first` and `second` share. There must be none."""
    return normalize_labels(first.choices) & normalize_labels(second.choices)


def fits_length_cap(demo: Demo, max_tokens: int = MAX_TOKENS) -> bool:
    """Rule 3: return whether the text of `demo` has at most `max_tokens` tokens."""
    text = demo.text
    # A word is at least one token, so most long texts are rejected without tokenizing.
    return len(text.split(maxsplit=max_tokens)) <= max_tokens and count_tokens(text) <= max_tokens


def get_sort_key(demo: Demo) -> tuple[int, int]:
    """Rule 4: return the choice count and token count of `demo`, by which a prefix is sorted."""
    return len(normalize_labels(demo.choices)), count_tokens(demo.text)


def find_unnamed_choices(instruction: str, choices: Iterable[str]) -> list[str]:
    """Return the `choices` that do not occur in `instruction` as whole words."""
    pairs = ((choice, normalize_label(choice)) for choice in choices)
    return [choice for choice, text in pairs if not (text and contains_phrase(instruction, text))]


def get_rule_title(rule: Rule) -> str:
    return f"Rule {get_args(Rule).index(rule) + 1} ({rule})"
