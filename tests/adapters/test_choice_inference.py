import math

import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tapp_dspy import TAPP, Prefix
from tapp_dspy.adapters.choice_inference import infer_choices
from tapp_dspy.adapters.field_specs import build_text_signature
from tapp_dspy.backends.base import RequestHints
from tests.support import Scripted

ASKED = build_text_signature("Is the review positive or negative?")
BUILT_IN = Prefix.default()


@pytest.mark.parametrize(
    ("instruction", "choices"),
    [
        ("Is the review positive or negative?", "positive|negative"),
        ("Classify the mood as happy, sad or neutral.", "happy|sad|neutral"),
        ("Decide whether the message is spam or not spam.", "spam|not spam"),
        ("Output 'Yes' if it's a prime. Otherwise output 'No'.", "Yes|No"),
        ("There are two classes: 1) fact, and 2) opinion.", "fact|opinion"),
        ("There are three classes: 1) fact, 2) opinion, 3) loose talk.", ""),
        ("Is it true? Answer yes or no, and explain why.", ""),
        ('Label it "red", "green" or "blue". Pick all that apply.', ""),
        ('Write the plural, for example "cats" for "cat".', ""),
        ('Classify the code as "C++", "C#" or "Java".', "C++|C#|Java"),
        ('Label it "-1", "0" or "can\'t say".', "-1|0|can't say"),
        ("Label it 'urgent' or 'normal'. Use 'spam' for junk.", "urgent|normal|spam"),
        ("Is this a bug, feature request, or question?", ""),
        ('Predict the star rating, from "1" to "5".', ""),
        ("Answer yes or no. If unsure, answer maybe.", ""),
        ("Which language is this? Answer 'en', 'fr', etc.", ""),
        ("Is it positive or negative? Why?", ""),
        ("Classify as positive or negative. Give a reason.", ""),
        ('Return the details as JSON with keys "name" and "email".', ""),
        ('Write a haiku that uses the words "moon" and "river".', ""),
        ('Answer the question. If you cannot, say "unknown" or "N/A".', ""),
        ("Translate into French or German.", ""),
        ("Write a poem with rhyme and rhythm.", ""),
        ("Decide whether it rhymes or not.", ""),
    ],
)
def test_reading(instruction, choices):
    assert "|".join(infer_choices(instruction)) == choices


@given(st.lists(st.sampled_from(['"', "Answer ", "a", "b", ", ", " or ", "as ", "?", "1) ", "\n"])))
def test_choices_come_from_the_instruction(pieces):
    choices = infer_choices(instruction := "".join(pieces))
    assert len(set(choices)) == len(choices) != 1
    assert all(choice in instruction and "\n" not in choice for choice in choices)


def answer(module, shares, scores=True):
    def script(request):
        return (
            [*map(math.log, shares)]
            if RequestHints.from_request(request).choices
            else "mixed, on the whole"
        )

    backend = Scripted(script)
    backend.always_scores = scores
    with dspy.context(lm=backend.lm()):
        return module(input="Fine.").get_details()


def test_choices_are_scored_only_where_the_model_means_one():
    assert answer(TAPP(ASKED, calibrate=False), [0.2, 0.6]).confidence == pytest.approx(0.75)
    assert answer(TAPP(ASKED), [0.1, 0.3]).text == "mixed, on the whole"
    assert answer(TAPP(ASKED), [0.2, 0.6], scores=False).text == "mixed, on the whole"
    assert answer(TAPP(ASKED, read_choices=False), [0.2, 0.6]).text == "mixed, on the whole"


def test_a_demo_with_another_answer_shows_that_the_task_is_open():
    module = TAPP(ASKED)
    module.demos = [{"input": "Meh.", "answer": "a bit of both"}]
    assert answer(module, [0.2, 0.6]).text == "mixed, on the whole"


@pytest.mark.parametrize(
    ("signature", "demos"),
    [
        (ASKED, BUILT_IN.demos),
        ("input -> urgent: bool", BUILT_IN.demos),
        (build_text_signature("Print 1 if it is prime, and otherwise 0."), BUILT_IN.demos),
        (build_text_signature("Choose one, and explain why."), BUILT_IN.open_demos),
        (build_text_signature("Is this spam?"), BUILT_IN.demos),
        (build_text_signature("Give the German for it, and nothing else."), BUILT_IN.open_demos),
        (build_text_signature("Choose a catchy title."), BUILT_IN.open_demos),
        (build_text_signature("Suggest three options for a subject line."), BUILT_IN.open_demos),
        (build_text_signature("Fix the grammar."), BUILT_IN.open_demos),
        (ASKED.prepend("reasoning", dspy.OutputField()), BUILT_IN.form_demos["reasoning"]),
    ],
)
def test_each_kind_of_output_gets_its_own_demonstrations(signature, demos):
    assert TAPP(signature).render(input="x").startswith("\n\n".join(one.text for one in demos))
    assert TAPP(signature, Prefix(demos=demos[:1])).render(input="x").startswith(demos[0].text)
