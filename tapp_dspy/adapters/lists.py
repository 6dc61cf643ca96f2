"""Reads JSON and lists out of a reply, in the notations that models use."""

import ast
import csv
import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import regex

from tapp_dspy.adapters.replies import find_fenced_block, remove_delimiters

_BULLET = regex.compile(r"^\s*(?:[-*•]|\d+[.)])\s+|^\s*\d+、(?=\D)")
_STRING = regex.compile(r"""("(?:[^"\\]|\\.)*"|(?<!\w)'(?:[^'\\]|\\.)*'(?!\w))""")
_GROUPED_NUMBER = regex.compile(r"(?<![\d.,])\p{Sc}?([1-9]\d{0,2}(?:,\d{3})+)(?![\d]|,\d)")
_SENTENCE = regex.compile(r"!$|^[^,]*(?: [^ ,]+){2,}(?<!\b(?:Inc|Ltd|Co|Jr))[.?:]$")
_ABBREVIATION = regex.compile(r"(?:\p{L}\.\p{L}|\b(?:Inc|Ltd|Co|Corp|Jr|Sr|St|etc))\.$")
# JSON on its own lines or after a colon, or anywhere if it starts with a string.
_EMBEDDED_JSON = regex.compile(
    r"""(?<=^|\n|: )[\[{].*[\]}](?=\.?(?:\n|$))|[\[{]\s*["'].*[\]}]""", regex.S
)
JSON_FRAGMENT = regex.compile(r"""[\[{]\s*["']|^\{|^"\w+": """)


def parse_json(text: str, parse_float: Callable[[str], Any] = float) -> Any:
    """Return the JSON or Python literal in `text`, which may have remarks around it."""
    text = find_fenced_block(text)
    embedded = _EMBEDDED_JSON.search(text)
    for candidate in (text, *((embedded[0],) if embedded else ())):
        ungrouped = _remove_grouping(candidate)
        # Beside ", " a comma with no space groups thousands. Compact JSON has no such pair.
        is_spaced = ", " in _STRING.sub("", candidate)
        sources = (ungrouped,) if is_spaced else (candidate, ungrouped)
        for load in (partial(json.loads, parse_float=parse_float), ast.literal_eval):
            for source in sources:
                with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                    return load(source)
    raise ValueError("it is not valid JSON")


def split_list(text: str, split_line: Callable[[str], list[str]]) -> list[str]:
    """Return the items of a list in brackets, in lines, or on one line for `split_line`."""
    text = find_fenced_block(text)
    if (items := _parse_json_list(text)) is not None:
        return items
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    if text.startswith("1. ") and "\n" not in text and " 2. " in text:
        text = regex.sub(r",? (?=\d+\. )", "\n", text)
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if lines and lines[0].rstrip("*").endswith((":", "\uff1a")) and not (lines := lines[1:]):
        raise ValueError("it introduces a list and has no items")
    if bullets := [index for index, line in enumerate(lines) if _BULLET.match(line)]:
        is_lead_in = all(map(_SENTENCE.search, lines[: bullets[0]]))
        if not is_lead_in or bullets[-1] - bullets[0] >= len(bullets):
            raise ValueError("it is not clear which lines are items")
        items = [_BULLET.sub("", lines[index]) for index in bullets]
    else:
        lines = _remove_remarks(lines, text)
        items = split_line(lines[0]) if len(lines) == 1 else [line.rstrip(",") for line in lines]
    return [remove_delimiters(item.strip()) for item in items if item.strip()]


def _remove_remarks(lines: list[str], text: str) -> list[str]:
    """A sentence is a remark beside one line of items, or as a last paragraph after fragments."""
    fragments = [line for line in lines if not _SENTENCE.search(line)]
    if len(fragments) == 1 and "," in fragments[0]:
        return fragments
    has_closing_remark = fragments and fragments == lines[:-1] and text.endswith(f"\n\n{lines[-1]}")
    return fragments if has_closing_remark else lines


def _parse_json_list(text: str) -> list[str] | None:
    """Return None if `text` has no JSON. Numbers keep their digits, for the number parser."""
    try:
        value = parse_json(text, str) if regex.search(r"[\[{]", text) else None
    except ValueError:
        if JSON_FRAGMENT.search(text):
            raise
        return None
    if isinstance(value, dict) and len(value) == 1:  # as in {"items": [...]}
        (value,) = value.values()
        value = value if isinstance(value, list) else [value]
    if not isinstance(value, list | dict):
        return None
    if isinstance(value, dict) or any(isinstance(item, list | dict | None) for item in value):
        raise ValueError("it is not a flat list")
    return [item if isinstance(item, str) else json.dumps(item) for item in value]


def split_words(line: str) -> list[str]:
    """Split `line` at its strongest separator, of any script. Quoted items stay whole."""
    separator = next((mark for mark in "；;؛、，،" if mark in _STRING.sub("", line)), ",")  # noqa: RUF001
    line = regex.sub(r"(?<=\d),(?=\d{3}(?!\d))", "\0", line) if ", " in line else line
    line = regex.sub(r"\([^()]*\)", lambda aside: aside[0].replace(",", "\0"), line)
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    items = [cell.replace("\0", ",") for cell in cells]
    if len(items) > 2:
        items[-1] = items[-1].removeprefix("and ")
    if not _ABBREVIATION.search(items[-1]) and not items[0].endswith("."):
        items[-1] = items[-1].removesuffix(".")
    items[-1] = items[-1].rstrip("\u3002\u0964\u06d4")
    return items


def _remove_grouping(text: str) -> str:
    parts = _STRING.split(text)
    parts[::2] = [_GROUPED_NUMBER.sub(lambda n: n[1].replace(",", ""), part) for part in parts[::2]]
    return "".join(parts)
