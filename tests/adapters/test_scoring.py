import math
from typing import Annotated, Literal

import dspy
import pytest
from dspy.experimental import Choice
from pydantic import Field

from tapp_dspy import TAPP, load_lm
from tapp_dspy.adapters.encoder import DEFAULT_ENCODER
from tapp_dspy.backends.base import RequestHints
from tests.support import SMALL_MODEL, Scripted

Topic = Literal["price", "battery", "screen"]


def build_module(annotation, **options):
    fields = {"text": (str, dspy.InputField()), "value": (annotation, dspy.OutputField())}
    return TAPP(dspy.Signature(fields, "Read the review."), **options)


def answer(annotation, probabilities, reply="", **options):
    """`probabilities` maps each continuation to its probability; the others get almost none."""

    def script(request):
        choices = RequestHints.from_request(request).choices
        return [math.log(probabilities.get(one.strip(), 1e-6)) for one in choices] or reply

    backend = Scripted(script)
    backend.always_scores = True
    module = build_module(annotation, **{"calibrate": False, "encoder": None, **options})
    return module(text="x", lm=backend.lm()).get_details()


@pytest.mark.parametrize(
    ("annotation", "probabilities", "expected"),
    [
        (list[Topic], {"none": 0.9, "price": 0.1}, []),
        (list[Topic], {"price": 0.5, "screen": 0.4}, ["price", "screen"]),
        # A capable model is sure of the first label, and shows the second only after it.
        (list[Topic], {"screen": 1, "screen, price": 0.9}, ["price", "screen"]),
        (set[Topic], {"screen": 1, "screen, price": 0.01}, {"screen"}),
        (Annotated[list[Topic], Field(min_length=1)], {"none": 0.9, "price": 0.1}, ["price"]),
        (Annotated[list[Topic], Field(max_length=1)], {"price": 0.5, "screen": 0.4}, ["price"]),
    ],
)
def test_selects_every_label_that_applies(annotation, probabilities, expected):
    details = answer(annotation, probabilities)
    assert details.value == expected
    assert list(details.probabilities) == ["price", "battery", "screen"]


def test_selected_labels_are_those_with_a_probability_of_a_half_or_more():
    details = answer(list[Topic], {"price": 0.5, "screen": 0.3, "battery": 0.2})
    assert details.value == [label for label, p in details.probabilities.items() if p >= 0.5]
    assert len(details.value) == 2


@pytest.mark.parametrize(("value_probability", "expected"), [(0.9, 7), (0.01, None)])
def test_extracted_value_is_scored_against_none(value_probability, expected):
    probabilities = {'{"value": 7}': value_probability, '{"value": null}': 1 - value_probability}
    probabilities['{"value":'] = 1
    details = answer(int | None, probabilities, ' {"value": 7}')
    assert details.value == expected
    assert details.confidence == max(details.probabilities.values())


def test_long_value_does_not_lose_to_none_by_its_length():
    probabilities = {'{"value":': 1, '{"value": "It was a': 0.01, '{"value": null}': 0.05}
    details = answer(str | None, probabilities, ' {"value": "It was a fine phone"}')
    assert details.value == "It was a fine phone"


@pytest.mark.parametrize("wrap", [lambda labels: list[labels], lambda labels: labels | None])
def test_descriptions_of_nested_labels_reach_the_prompt(wrap):
    labels = Annotated[Literal["a", "b"], Choice[("a", "the first"), ("b", "the second")]]
    assert '"a": the first. "b": the second.' in build_module(wrap(labels)).render(text="x")


def test_calibration_leaves_the_probability_of_none_alone():
    details = answer(Topic | None, {"none": 0.7, "price": 0.2, "screen": 0.1}, calibrate=True)
    assert (details.value, details.confidence) == (None, pytest.approx(0.7, abs=1e-4))


def test_encoder_is_used_named_and_saved(tmp_path):
    module, lm = build_module(list[Topic]), load_lm(SMALL_MODEL, cache=False)
    details = module(text="The screen is cracked.", lm=lm).get_details()
    assert details.value == ["screen"]
    assert details.encoder == DEFAULT_ENCODER
    build_module(list[Topic], encoder=None).save(tmp_path / "state.json")
    module.load(tmp_path / "state.json")
    assert module(text="The display is dim.", lm=lm).get_details().encoder is None
