"""Optional fields and multi-label jobs on real messages from Snips and NLU++ (hotels).

A file's even lines are the tuning half, and its odd lines the reporting half.
"""

import json
from pathlib import Path
from random import Random
from typing import Any, Literal

import dspy

from evals.quality.harness import Problem

ROWS_PER_FIELD, ROWS_PER_LABEL_SET = 16, 80
_SNIPS, _HOTEL = "request-slots.jsonl", "hotel-messages.jsonl"
# file, slot, field name, type, instruction
_FIELDS = (
    (_SNIPS, "artist", "artist", str, "Extract the name of the musical artist."),
    (_SNIPS, "city", "city", str, "Extract the city that the request mentions."),
    (_SNIPS, "movie_name", "movie", str, "Extract the title of the movie."),
    (_SNIPS, "party_size_number", "party_size", int, "Extract how many people the table is for."),
    (_SNIPS, "rating_value", "rating", int, "Extract the rating that the user gives."),
    (_HOTEL, "person_name", "name", str, "Extract the name of the person."),
    (_HOTEL, "kids", "children", int, "Extract the number of children."),
    (_HOTEL, "adults", "adults", int, "Extract the number of adults."),
)
# Each label with its name in the data.
LABEL_SETS = {
    "facilities": {
        "restaurant": "restaurant",
        "spa": "spa",
        "room service": "room_service",
        "gym": "gym",
        "parking": "parking",
        "swimming pool": "swimming_pool",
        "wifi": "wifi",
        "pets": "pets",
    },
    "requests": {
        "booking": "booking",
        "change": "change",
        "cancellation": "cancel_close_leave_freeze",
        "lost or stolen": "lost_stolen",
        "not working": "wrong_notworking_notshowing",
        "price": "how_much",
        "check-in": "check_in",
        "check-out": "check_out",
    },
}
_NUMBER_WORDS = [
    "zero",
    "one",
    "two",
    "three",
    "four",
    "five",
    "six",
    "seven",
    "eight",
    "nine",
    "ten",
]


def load_optional_problems(directory: Path, half: str) -> list[Problem]:
    """Rows with the field alternate with rows that have other fields but not this one."""
    problems = []
    for file_name, slot, name, value_type, instruction in _FIELDS:
        rows = [row for row in _read_rows(directory / file_name, half, slot) if row["slots"]]
        present = [row for row in rows if slot in row["slots"]][: ROWS_PER_FIELD // 2]
        absent = [row for row in rows if slot not in row["slots"]]
        examples = [
            (row["text"], _get_value(row["slots"].get(slot), value_type))
            for pair in zip(present, absent, strict=False)
            for row in pair
        ]
        problems.append(
            Problem(name, _build_signature(instruction, name, value_type | None), examples)
        )
    return problems


def load_multilabel_problems(directory: Path, half: str) -> list[Problem]:
    """One row in four has none of the labels."""
    problems = []
    for name, labels in LABEL_SETS.items():
        examples = [
            (row["text"], [label for label, intent in labels.items() if intent in row["intents"]])
            for row in _read_rows(directory / _HOTEL, half, name)
        ]
        empty_count = ROWS_PER_LABEL_SET // 4
        chosen = [one for one in examples if one[1]][: ROWS_PER_LABEL_SET - empty_count]
        chosen += [one for one in examples if not one[1]][:empty_count]
        Random(name).shuffle(chosen)
        annotation: Any = list[Literal[tuple(labels)]]  # type: ignore[misc]
        signature = _build_signature("Tag the hotel guest's message.", "topics", annotation)
        problems.append(Problem(name, signature, chosen))
    return problems


def _build_signature(instruction: str, name: str, annotation: Any) -> Any:
    fields = {"message": (str, dspy.InputField()), name: (annotation, dspy.OutputField())}
    return dspy.Signature(fields, instruction)


def _read_rows(path: Path, half: str, seed: str) -> list[dict[str, Any]]:
    rows = [*map(json.loads, path.read_text("utf-8").splitlines()[half == "reporting" :: 2])]
    Random(seed).shuffle(rows)
    return rows


def _get_value(slot: Any, value_type: type) -> Any:
    value = slot["value"] if isinstance(slot, dict) else slot
    if value is None:
        return None
    return _NUMBER_WORDS.index(value) if value in _NUMBER_WORDS else value_type(value)
