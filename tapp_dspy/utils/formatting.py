"""Phrases for messages and reports."""

from collections.abc import Iterable
from difflib import get_close_matches


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def join_names(names: Iterable[str], conjunction: str = "and") -> str:
    """Return "a, b and c" for one or more `names`."""
    *others, last = names
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def suggest_name(name: str, known_names: Iterable[str], cutoff: float = 0.6) -> str:
    """Return " Did you mean `x`?" for the closest of `known_names`, or "" if none is close."""
    spellings = {known.casefold(): known for known in known_names}
    matches = get_close_matches(name.casefold(), spellings, n=1, cutoff=cutoff)
    return f" Did you mean `{spellings[matches[0]]}`?" if matches else ""
