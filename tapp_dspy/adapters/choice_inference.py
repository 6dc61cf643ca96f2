"""Whether a plain instruction asks for a label, and which, where the signature does not say."""

import math
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from tapp_dspy.utils.text import contains_phrase, normalize_label, normalize_labels

_MAX_CHOICES = 20
_MAX_INSTRUCTION_LENGTH = 5000
_MIN_TOTAL_PROBABILITY, _MIN_ANSWER_PROBABILITY = 0.5, 0.01

_SENTENCE_END = re.compile(r"(?:(?<=[.?!])|(?<=[.?!][\"']))\s+(?=[A-Z])|\n")
_PARENTHETICAL = re.compile(r"\((?:e\.g|such as|like|for (?:example|instance))[^)]*\)?", re.I)
_EXAMPLE = re.compile(r"\b(?:for (?:example|instance)|e\.g\.|such as|separat|placeholder)", re.I)
_ASKS_FOR_TEXT = re.compile(
    r"^(?:(?:re)?write an?|rewrite|translate|summari[sz]e|paraphrase|fix|correct|suggest|extract)\b"
    r"|(?<!not )\b(?:explain|justify|(?:and|then) (?:say|give|write|tell|add|quote|list|describe)"
    r"|(?:give|with) (?:a|your) (?:short )?(?:reason|explanation)|why(?=\?)|json"
    r"|all that apply|one or more|list (?:all|every)|for each|each of the)\b",
    re.I,
)
_HAS_UNLISTED_CHOICES = re.compile(
    r"\betc\b|\bscale\b|\b(?:from|between) \W?\d+\W? (?:to|and) ", re.I
)
_EXTRA_CHOICE = re.compile(
    r"^(?:if|otherwise)\b.*\b(?:answer|say|output|return|write) (\w+)\W*$", re.I
)
_FALLBACK_CLAUSE = re.compile(r"if\b(?!.*\b(?:otherwise|else|if)\b).* or ", re.I)
_ASKS_FOR_A_LABEL = re.compile(
    r"\b(?:answer|output|label|class|respond|response via|reply|indicat|return|generate|write"
    r"|choose|select|mark|categor|option|say|print|predict|types?\b|whether|decide|determine"
    r"|judge|identify|possible|use\b)",
    re.I,
)
_CLASSIFICATION_CUE = re.compile(
    r"\b(?:classif|categori[sz]e|categories|classes|whether|options?\b|choices?\b|judge\b"
    r"|(?:choose|pick) (?:the|one|from|between)\b|(?:decide|determine|check|identify|predict) if\b"
    r"|(?:otherwise|else),? (?:\w+ ){0,2}\W?(?:\d|no\b|false)|(?:\d|no|false)\W? otherwise"
    r"|or \w+\?)|^(?:(?:is|are|was|were|does)\b|sentiment:)",
    re.I,
)
_OFFERS_A_SET = re.compile(r"\b(?:class|categor|label|choose|select|option|types|possible)", re.I)
_IS_A_QUESTION = re.compile(r"^(?:is|are|was|were|does|do)\b|\b(?:whether|if)\b", re.I)

_ITEM = r"(?:not |non |very )?[\w/-]+"
_ENDS = r"(?=[.?!)]|$|,? (?:based|depending|corresponding|according|in the output))"
_QUOTED = re.compile(
    r"(?<!\w)(?:[\"\u201c]([^\s\"\u201d][^\"\u201d]{0,59}?)[.,]?[\"\u201d]"
    r"|['`\u2018]([\w+-](?:[^'`\u2019]|(?<=\w)'(?=\w)){0,59}?)[.,]?['`\u2019])(?!\w)"
)
_NUMBERED = re.compile(rf"\d\) ?({_ITEM})(?:{_ENDS}|(?=[,;]| (?:and|or|if|\(?\d+\))))", re.I)
_NUMBER = re.compile(r"\d\)")
_BRACKETED = re.compile(r"\(([A-J])\)")
_LISTED = re.compile(
    r"(?:: |\b(?:as|into|either|with|among|from|between|are|be|output|answer|indicating) )"
    rf"((?:{_ITEM}, ){{0,19}}{_ITEM}(?:,? (?:or|and) |, ){_ITEM}){_ENDS}",
    re.I,
)
_EITHER = re.compile(rf"^[^,]*?(?<![\w/-])((?:{_ITEM}, ){{0,19}}{_ITEM},? or {_ITEM})[.?]?$", re.I)


def is_classification(instruction: str) -> bool:
    """Return whether `instruction` asks for a label. This only selects the demonstrations."""
    has_cue = _CLASSIFICATION_CUE.search(instruction) and not _ASKS_FOR_TEXT.search(instruction)
    return bool(has_cue or infer_choices(instruction))


@lru_cache(maxsize=1024)
def infer_choices(instruction: str) -> tuple[str, ...]:
    """Return the choices that `instruction` seems to offer. The scores must confirm them."""
    if len(instruction) > _MAX_INSTRUCTION_LENGTH or _ASKS_FOR_TEXT.search(instruction):
        return ()
    if _HAS_UNLISTED_CHOICES.search(instruction):
        return ()
    sentences = [s.strip() for s in _SENTENCE_END.split(_PARENTHETICAL.sub("", instruction))]
    sentences = [s for s in sentences if not (_EXAMPLE.search(s) or _FALLBACK_CLAUSE.match(s))]
    requests = [s for s in sentences if _ASKS_FOR_A_LABEL.search(s) or s.endswith("?")]
    lists = [(s, listed) for s in requests for listed in _LISTED.findall(s)]
    candidates = (
        [double or single for s in requests for double, single in _QUOTED.findall(s)],
        *(found for s in requests if len(found := _NUMBERED.findall(s)) == len(_NUMBER.findall(s))),
        [label for s in requests for label in _BRACKETED.findall(s)],
        *(
            _split_items(listed)
            for s, listed in lists
            if " or " in listed or _OFFERS_A_SET.search(s)
        ),
        ["yes", "no"] * all(contains_phrase(instruction, word) for word in ("yes", "no")),
        *(
            _split_items(one)
            for s in requests
            if _IS_A_QUESTION.search(s)
            for one in _EITHER.findall(s)
        ),
    )
    choices = next(filter(None, map(_to_choices, candidates)), ())
    added = [label for s in sentences for label in _EXTRA_CHOICE.findall(s)]
    return choices if normalize_labels(added) <= normalize_labels(choices) else ()


def meets_probability_threshold(scores: Sequence[float], index: int) -> bool:
    """Return whether an unconstrained model would likely answer with the choice at `index`."""
    probabilities = [*map(math.exp, scores)]
    return (
        sum(probabilities) >= _MIN_TOTAL_PROBABILITY
        and probabilities[index] >= _MIN_ANSWER_PROBABILITY
    )


def _split_items(listed: str) -> list[str]:
    return re.split(r",? (?:or|and) |, ", listed)


def _to_choices(labels: Iterable[str]) -> tuple[str, ...]:
    spellings: dict[str, str] = {}
    for label in labels:
        spellings.setdefault(normalize_label(label), label.strip())
    is_plausible = 2 <= len(spellings) <= _MAX_CHOICES and "not" not in spellings
    return tuple(spellings.values()) if is_plausible else ()
