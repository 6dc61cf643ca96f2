"""One parser per output type: how a value is asked for, formatted, constrained and parsed."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from typing import Any, ClassVar

import regex

from tapp_dspy.adapters.lists import JSON_FRAGMENT, parse_json, split_list, split_words
from tapp_dspy.adapters.numbers import parse_number, split_numbers
from tapp_dspy.adapters.replies import find_fenced_block, remove_delimiters, remove_punctuation
from tapp_dspy.adapters.schemas import FORMATS, describe_schema, list_descriptions
from tapp_dspy.adapters.values import format_as_json, format_as_text
from tapp_dspy.utils.formatting import join_names
from tapp_dspy.utils.json_schema import Schema
from tapp_dspy.utils.text import contains_phrase

NONE_LABEL = "none"

_NONE = regex.compile(
    r"none|null|n/a|(?:not|none|(?:there (?:is|are) )?no [\w ]{1,40}?)(?: (?:is|are|was|were))? "
    r"(?:mentioned|given|specified|provided|stated|found|applicable)(?: in the \w+)?"
    r"|there (?:is|are) no [\w ]{1,40} in the (?:text|input|message)"
)
_LEADING_REMARK = regex.compile(
    r"[*_]*(?:[\w ]{1,40}[*_]*[:\uff1a][*_]*\s*"
    r"|(?:the|my) (?:(?!wrong|least)\w+ ){1,3}(?:is|are|would be):? )",
    regex.I,
)
_LIST_MARKUP = regex.compile(r"(?:[-*•] |1\. )?[\[(]?(.*?)[\])]?\.?", regex.S)
_LAST_LINE = regex.compile(r"\n[*_]*(?:final )?answer[*_]*:[*_]* (.+)$", regex.I)
_RETRACTION = regex.compile(r"\b(?:actually|wait|correction|on second thought)\b|^\s*or\b", regex.I)
_NEGATION = regex.compile(r"[\s(\u2013\u2014-]*(?:no|not|false|n/a|does not)\b", regex.I)
_END_OF_LABEL = regex.compile(r"\n|(?<=[.,;:!]) |\)(?= )| [-\u2013\u2014(]|[。\uff0c\uff08]")
_GROUPED_DIGITS = regex.compile(r"\d,\d{3}")


class FieldParser:
    """The base class, which serves free text.

    Attributes:
        form: The key in `Prefix.form_demos` of the demonstrations that show this kind of answer.
    """

    form: ClassVar[str] = ""

    def format_hint(self, instruction: str) -> str:
        """Return the sentence that tells the model the answer's form, unless `instruction` does."""
        return ""

    def format_value(self, value: Any) -> str:
        return format_as_text(value)

    def format_answer(self, value: Any) -> str:
        """Return `value` as an example's output, where `format_value` gives it as an input."""
        return self.format_value(value)

    def parse_value(self, text: str) -> Any:
        """Return the value that `text` states, or raise a ValueError that says why it has none."""
        return text

    def should_constrain(self, input_text: str) -> bool:
        """Return whether the first attempt is constrained, and not only a second one.

        A JSON grammar would end the number "1,250" at its comma, which free text does not.
        """
        return False


class TextParser(FieldParser):
    pass


class ReasoningParser(FieldParser):
    form = "reasoning"


@dataclass(frozen=True)
class NumberParser(FieldParser):
    form = "value"
    number_type: type

    def format_hint(self, instruction: str) -> str:
        return f"Answer with a {'whole ' * (self.number_type is int)}number."

    def parse_value(self, text: str) -> Any:
        text = _unwrap_scalar(text)
        first, _, explanation = text.partition("\n\n")
        if regex.match(r"\W*\p{L}", explanation) and not _RETRACTION.search(explanation):
            text = text if regex.search(r"\p{L}", first) else first
        text = remove_delimiters(text)
        number = parse_number(text, is_integer=self.number_type is int)
        if self.number_type is Decimal and isinstance(number, Fraction):
            return Decimal(number.numerator) / number.denominator
        with suppress(OverflowError):
            if (value := self.number_type(number)) not in (math.inf, -math.inf):
                return value
        raise ValueError("it is too large")


@dataclass(frozen=True)
class ScalarParser(FieldParser):
    """Text in a fixed format, such as a date or a URL, which pydantic converts."""

    form = "value"
    format_name: str

    def format_hint(self, instruction: str) -> str:
        return f"Answer with {FORMATS.get(self.format_name, f'a {self.format_name}')}."

    def format_value(self, value: Any) -> str:
        return format_as_json(value).strip('"')

    def parse_value(self, text: str) -> str:
        text = remove_punctuation(_unwrap_scalar(text))
        if regex.fullmatch(r"[-+.\d]+(?<!\d-\d\d-\d\d)", text):  # pydantic would read a timestamp
            raise ValueError(f"it is not a {self.format_name}")
        return text


@dataclass(frozen=True)
class ChoiceParser(FieldParser):
    """A categorical type. `values` maps each label, as the model sees it, to its value."""

    values: Mapping[str, Any]
    synonyms: Mapping[str, Any] = field(default_factory=dict)
    descriptions: Mapping[str, str] = field(default_factory=dict)

    def format_hint(self, instruction: str) -> str:
        sentences = _describe(self.descriptions.items())
        if not all(contains_phrase(instruction, label) for label in self.values):
            sentences.append(f"Answer with {_join_labels(self.values)}.")
        return " ".join(sentences)

    def format_value(self, value: Any) -> str:
        # A saved demonstration holds an Enum's value, not its member.
        text = format_as_text(value)
        labels = (label for label, known in self.values.items() if format_as_text(known) == text)
        return next(labels, text)

    def parse_value(self, text: str) -> Any:
        texts = [text, _unwrap_scalar(text)]
        if remark := _LEADING_REMARK.match(text):
            texts.append(text[remark.end() :])
        texts += [
            match[1] for match in (_LAST_LINE.search(text), _LIST_MARKUP.fullmatch(text)) if match
        ]
        for candidate in texts:
            if matches := self._match(candidate):
                return matches[0]
        for candidate in texts:  # a chat model may go on to give its reasons
            ends = _END_OF_LABEL.finditer(candidate[:1000])
            for end in sorted((end.start() for end in ends), reverse=True):
                matches = self._match(candidate[:end])
                if matches and not self._offers_other(candidate[end:], matches[0]):
                    return matches[0]
        raise ValueError(f"it is not {_join_labels(self.values)}")

    def _match(self, text: str) -> list[Any]:
        """Return the one value that `text` is the label of, in a list, or else an empty list."""
        if text in self.values:
            return [self.values[text]]
        bare = _normalize(text)
        for known in (self.values, self.synonyms):
            matches = [value for label, value in known.items() if _normalize(label) == bare]
            if len(matches) == 1 and bare:
                return matches
        return []

    def _offers_other(self, rest: str, value: Any) -> bool:
        """Return whether `rest`, which follows a label, takes it back or offers another too."""
        if isinstance(value, str | Enum) and not rest.startswith("\n") and _NEGATION.match(rest):
            return True
        paragraph = rest if _RETRACTION.search(rest) else rest.partition("\n\n")[0]
        others = (label for label, other in self.values.items() if other != value)
        return any(contains_phrase(paragraph, label) for label in others)


@dataclass(frozen=True)
class OptionalParser(FieldParser):
    """A scalar or None, as the one property `key` of a JSON object.

    A base model decides much better between a value and `null` right after the field's name.
    """

    form = "optional"
    inner: FieldParser
    key: str = "value"
    value_schema: Schema = field(default_factory=dict)

    def build_schema(self, *, nullable: bool) -> Schema:
        value = {"anyOf": [self.value_schema, {"type": "null"}]} if nullable else self.value_schema
        closed = {"required": [self.key], "additionalProperties": False}
        return {"type": "object", "properties": {self.key: value}, **closed}

    def format_hint(self, instruction: str) -> str:
        return f"Answer in JSON as {describe_schema(self.build_schema(nullable=True))}"

    def format_answer(self, value: Any) -> str:
        return format_as_json({self.key: value})

    def parse_value(self, text: str) -> Any:
        if JSON_FRAGMENT.search(text := find_fenced_block(text)):
            wrapper = parse_json(text, str)
            is_record = isinstance(wrapper, dict) and (self.key in wrapper or len(wrapper) == 1)
            value = wrapper.get(self.key, next(iter(wrapper.values()))) if is_record else wrapper
            if isinstance(value, list | dict):
                raise ValueError("it is not one value")
            text = value if isinstance(value, str) else format_as_json(value)
        return None if is_none(text) or not text.strip() else self.inner.parse_value(text)

    def should_constrain(self, input_text: str) -> bool:
        return not (isinstance(self.inner, NumberParser) and _GROUPED_DIGITS.search(input_text))


@dataclass(frozen=True)
class ListParser(FieldParser):
    """A list, set or tuple of texts, numbers or labels."""

    form = "list"
    item: FieldParser

    def format_hint(self, instruction: str) -> str:
        if isinstance(self.item, ChoiceParser):
            return f"Answer with a JSON list of {_join_labels(self.item.values)}."
        return f"Answer with a JSON list of {'numbers' if self._is_numeric else 'strings'}."

    def format_value(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        items = [*value] if self._is_numeric else [*map(self.item.format_value, value)]
        return format_as_json(sorted(items) if isinstance(value, set | frozenset) else items)

    def parse_value(self, text: str) -> list[Any]:
        labels = self.item.values if isinstance(self.item, ChoiceParser) else {}
        if is_none(text) and _normalize(text) not in map(_normalize, labels):
            return []
        return [self.item.parse_value(item) for item in split_list(text, self._split_line)]

    def should_constrain(self, input_text: str) -> bool:
        return not self._is_numeric

    @property
    def _is_numeric(self) -> bool:
        return isinstance(self.item, NumberParser)

    def _split_line(self, line: str) -> list[str]:
        remark = _LEADING_REMARK.match(line)
        # "key: value" items have a colon each, and a lone text item may have one of its own.
        is_list = not isinstance(self.item, TextParser) or ("," in line and line.count(":") == 1)
        if remark and is_list and not regex.search(r"\d", remark[0]):
            line = line[remark.end() :]
        if isinstance(self.item, ChoiceParser) and " and " not in " ".join(self.item.values):
            line = regex.sub(r",? and ", ", ", line)
        if isinstance(self.item, NumberParser):
            return split_numbers(line, is_integer=self.item.number_type is int)
        return split_words(line)


@dataclass(frozen=True)
class MultiLabelParser(ListParser):
    """Any subset of a categorical type's labels."""

    form = "labels"
    item: ChoiceParser

    def format_hint(self, instruction: str) -> str:
        hint = f'Answer with all that apply of {_join_labels(self.item.values)}, or with "none".'
        return " ".join([*_describe(self.item.descriptions.items()), hint])

    def format_value(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        labels = [*map(self.item.format_value, value)]
        return ", ".join(sorted(labels) if isinstance(value, set) else labels) or NONE_LABEL


@dataclass(frozen=True)
class JsonParser(FieldParser):
    """Any other type, as JSON that pydantic converts."""

    form = "record"
    schema: Schema

    def format_hint(self, instruction: str) -> str:
        described = _describe(list_descriptions(self.schema))
        return " ".join([*described, f"Answer in JSON as {describe_schema(self.schema)}"])

    def format_value(self, value: Any) -> str:
        return format_as_json(value)

    def parse_value(self, text: str) -> Any:
        try:
            return parse_json(text)
        except ValueError:
            if text.lstrip("`json\n")[:1] in ("{", "["):
                raise
            return None if is_none(text) else text  # valid only if the type allows it

    def should_constrain(self, input_text: str) -> bool:
        return not _GROUPED_DIGITS.search(input_text)


class ToolCallParser(JsonParser):
    """One call to one of the tools in the input."""

    form = "tool_call"

    def format_hint(self, instruction: str) -> str:
        return 'Answer in JSON as {"name": tool, "args": arguments}'

    def format_value(self, value: Any) -> str:
        return format_as_text(value)


def is_none(text: str) -> bool:
    """Return whether `text` says that there is no value."""
    first_line = _unwrap_scalar(text).partition("\n")[0]
    return bool(_NONE.fullmatch(_normalize(first_line).strip("()")))


def _unwrap_scalar(text: str) -> str:
    """Return the value inside a fence or a one-key JSON object, or else `text`."""
    text = find_fenced_block(text)
    with suppress(ValueError):
        if text.startswith("{") and isinstance(wrapper := parse_json(text, str), dict):
            (value,) = wrapper.values()
            return value if isinstance(value, str) else format_as_json(value)
    return text


def _describe(descriptions: Iterable[tuple[str, str]]) -> list[str]:
    return [f'"{name}": {" ".join(text.split()).rstrip(".")}.' for name, text in descriptions]


def _join_labels(labels: Iterable[str]) -> str:
    return join_names((f'"{label}"' for label in labels), "or")


def _normalize(text: str) -> str:
    return " ".join(remove_punctuation(text.strip(" \n\t,;:")).strip("*`\"'").casefold().split())
