"""Explains why a prefix passes or fails each rule.

The paper's files declare no choices, so the output is the only known choice. That can prove a
violation of rule 1 or 2, but not compliance.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from textwrap import shorten
from typing import Literal

from tapp_dspy.prefix import rules
from tapp_dspy.prefix.demo import Demo
from tapp_dspy.prefix.prefix import Prefix
from tapp_dspy.prefix.sensitive import contains_profanity, is_sensitive_topic
from tapp_dspy.prefix.tokens import count_tokens
from tapp_dspy.utils.formatting import join_names
from tapp_dspy.utils.text import normalize_labels

type DemosByNumber = Mapping[int, Demo]


@dataclass(frozen=True)
class RuleResult:
    rule: rules.Rule
    status: Literal["pass", "fail", "unknown"]
    reasons: tuple[str, ...]


def check_prefix(prefix: Prefix, max_tokens: int = rules.MAX_TOKENS) -> list[RuleResult]:
    """Return the result of each rule for `prefix.demos`. `max_tokens` is rule 3's limit."""
    demos = dict(enumerate(prefix.demos, 1))
    return [
        _check_classification(demos),
        _check_overlap(demos),
        _check_length(demos, max_tokens),
        _check_order(demos),
    ]


def find_sensitive_demos(prefix: Prefix) -> list[int]:
    """Return the 1-based numbers of the sensitive demos. `open_demos` count after `demos`."""
    return [
        number
        for number, demo in enumerate((*prefix.demos, *prefix.open_demos), 1)
        if is_sensitive_topic(demo.task, demo.instruction) or contains_profanity(demo.text)
    ]


def _check_classification(demos: DemosByNumber) -> RuleResult:
    violations = [
        f"Demonstration {number} {reason}."
        for number, demo in demos.items()
        if (reason := _describe_classification_violation(demo))
    ]
    unknown = "Each instruction names its output, but the other choices are not declared."
    passed = "Each instruction names all of its choices."
    return _build_result("classification", demos, violations, passed, unknown)


def _describe_classification_violation(demo: Demo) -> str:
    if not _declares_choices(demo):
        unnamed = rules.find_unnamed_choices(demo.instruction, [demo.output])
        return f"does not name its output, {_quote_all(unnamed)}" if unnamed else ""
    if rules.names_its_choices(demo):
        return ""
    if len(normalize_labels(demo.choices)) < 2:
        return "is not a classification task: it has fewer than two choices"
    if unnamed := rules.find_unnamed_choices(demo.instruction, demo.choices):
        return f"does not name {_quote_all(unnamed)} in its instruction"
    return f"has the output {_quote_all([demo.output])}, which is not one of its choices"


def _check_overlap(demos: DemosByNumber) -> RuleResult:
    numbers_by_choice: defaultdict[str, list[str]] = defaultdict(list)
    for number, demo in demos.items():
        for choice in normalize_labels(demo.choices if _declares_choices(demo) else [demo.output]):
            numbers_by_choice[choice].append(str(number))
    shared: defaultdict[str, list[str]] = defaultdict(list)
    for choice, numbers in sorted(numbers_by_choice.items()):
        if len(numbers) > 1:
            shared[join_names(numbers)].append(choice)
    violations = [f"Demonstrations {group} share {_quote_all(shared[group])}." for group in shared]
    unknown = "No two outputs are the same, but the other choices are not declared."
    passed = f"No two demonstrations share any of their {len(numbers_by_choice)} choices."
    return _build_result("overlap", demos, violations, passed, unknown)


def _check_length(demos: DemosByNumber, max_tokens: int) -> RuleResult:
    lengths = {number: count_tokens(demo.text) for number, demo in demos.items()}
    violations = [
        f"Demonstration {number} has {length} tokens, and the limit is {max_tokens}."
        for number, length in lengths.items()
        if length > max_tokens
    ]
    passed = f"The longest has {max(lengths.values(), default=0)} of at most {max_tokens} tokens."
    return _build_result("length", demos, violations, passed)


def _check_order(demos: DemosByNumber) -> RuleResult:
    keys = {n: rules.get_sort_key(demo) for n, demo in demos.items() if _declares_choices(demo)}
    labels = {n: f"{n} ({choices} choices, {size} tokens)" for n, (choices, size) in keys.items()}
    violations = [
        f"Demonstration {labels[later]} belongs before {labels[earlier]}."
        for earlier, later in pairwise(keys)
        if keys[later] < keys[earlier]
    ]
    unknown = "The order depends on the number of choices, which is not declared."
    passed = "The demonstrations are sorted by number of choices, then by length."
    return _build_result("order", demos, violations, passed, unknown)


def _build_result(
    rule: rules.Rule, demos: DemosByNumber, violations: list[str], passed: str, unknown: str = ""
) -> RuleResult:
    """`unknown` is the reason to report if the rule needs choices that a demo does not declare."""
    if violations:
        return RuleResult(rule, "fail", tuple(violations))
    if unknown and not all(map(_declares_choices, demos.values())):
        return RuleResult(rule, "unknown", (unknown,))
    return RuleResult(rule, "pass", (passed,))


def _declares_choices(demo: Demo) -> bool:
    return bool(demo.choices) or demo.verbatim is None


def _quote_all(texts: Sequence[str]) -> str:
    return join_names(repr(shorten(text, 40, placeholder="...")) for text in texts)
