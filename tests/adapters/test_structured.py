"""Constrained decoding on a tiny random model, which knows nothing of the format."""

import dataclasses
import datetime
import uuid
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any, Literal, TypedDict

import dspy
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field, HttpUrl, TypeAdapter, create_model

from tapp_dspy import TAPP
from tapp_dspy.adapters import generation


class Color(Enum):
    RED = "red"
    BLUE = "blue"


@dataclasses.dataclass
class Point:
    x: int
    y: float = 0.0


class Span(TypedDict):
    start: int
    label: str


class Tree(BaseModel):
    name: str
    children: list[Tree]
    parent: Tree | None = None


class StrictEvent(BaseModel):
    model_config = ConfigDict(strict=True)

    day: datetime.date
    color: Color


LEAF_TYPES = [
    *(str, int, float, bool, Decimal, Color, Literal["a", "b"], Literal[1, 2], uuid.UUID, HttpUrl),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta),
    Annotated[int, Field(ge=3, le=9)],
    Annotated[float, Field(gt=0, lt=1)],
    Annotated[str, Field(min_length=2, max_length=5)],
    Annotated[str, Field(pattern=r"^[A-Z]{2}-\d{3}$")],
    *(Point, Span, Tree, StrictEvent, Any, dict, list),
]


def extend_types(types):
    return st.one_of(
        types.map(lambda item: list[item]),
        types.map(lambda item: item | None),
        types.map(lambda item: dict[str, item]),
        types.map(lambda item: Annotated[list[item], Field(min_length=1, max_length=2)]),
        st.tuples(types, types).map(lambda pair: tuple[pair]),
        st.tuples(types, types).map(lambda pair: pair[0] | pair[1]),
        st.tuples(types, types).map(lambda pair: create_model("Record", a=pair[0], b=pair[1])),
    )


def assert_valid_value(lm, annotation, seed=0):
    fields = {"text": (str, dspy.InputField()), "value": (annotation, dspy.OutputField())}
    module = TAPP(dspy.Signature(fields), None, encoder=None, temperature=seed % 2, seed=seed)
    value = module(text="Order 1,250 of 3 May", lm=lm).value
    adapter = TypeAdapter(annotation)
    assert adapter.validate_python(value) == value


@pytest.fixture(autouse=True)
def short_first_attempts(monkeypatch):
    """A random model fills every limit, so lower ones reach the last attempt sooner."""
    monkeypatch.setattr(generation, "MAX_ANSWER_TOKENS", 8)
    monkeypatch.setattr(generation, "MAX_STRUCTURED_TOKENS", 24)


@pytest.mark.parametrize("annotation", LEAF_TYPES, ids=str)
def test_each_type_gets_a_valid_value(random_lm, annotation):
    assert_valid_value(random_lm, annotation)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.recursive(st.sampled_from(LEAF_TYPES), extend_types, max_leaves=3), st.integers(0, 99))
@example(set[Color], 1)
@example(dict[Color, int], 1)
@example(dict[int, str], 1)
@example(tuple[float, ...], 1)
def test_random_signature_never_fails_to_parse(random_lm, annotation, seed):
    assert_valid_value(random_lm, annotation, seed)


def test_value_that_outgrows_the_users_own_limit_raises(random_lm):
    with pytest.raises(dspy.AdapterParseError, match="token limit"):
        TAPP(dspy.Signature("text -> tree: Tree", custom_types={"Tree": Tree}), max_tokens=3)(
            text="x", lm=random_lm
        )
