import re

import pytest
from dspy.lm15 import Usage

from tapp_dspy import Prefix, TappError
from tapp_dspy.backends.base import build_response
from tapp_dspy.prefix.check import check_prefix
from tapp_dspy.teleprompt.generate import generate_prefix
from tests.support import ROOT, Scripted


def build_backend(
    choices="{0}1, {0}2, {0}3", instruction="Pick from {0}.", input="Number {0}.", label=""
):
    """Return a chat back end. Its choices are the subject plus a digit, which an input names."""

    def get_reply(request):
        question = request.messages[-1].text
        last = question.rpartition(": ")[2].rstrip(".")
        if question.startswith("Name"):
            return choices.format(last.replace(" ", ""))
        if question.startswith("Write"):
            return instruction.format(last)
        if question.startswith("Describe"):
            return input.format(last[-1])
        return label or re.search(rf"[a-z]+{question[-2]}", question)[0]

    return Scripted(get_reply, chat=True)


def passes_all_rules(prefix):
    return {result.status for result in check_prefix(prefix)} == {"pass"}


@pytest.mark.parametrize(
    "choices", ["{0}1, {0}2, and {0}3.", "Sure! Here they are:\n1. **{0}1**\n2. **{0}2**"]
)
def test_generated_prefix_passes_the_rules_and_names_its_model(choices):
    prefix = generate_prefix(build_backend(choices).lm(), seed=3)
    assert len(prefix.demos) == 8 and passes_all_rules(prefix)
    assert all(re.fullmatch(r"[a-z]+\d", c) for demo in prefix.demos for c in demo.choices)
    assert all(demo.input == f"Number {demo.output[-1]}." for demo in prefix.demos)
    assert prefix.source["model_written_by"] == "scripted/model"
    assert prefix == generate_prefix(build_backend(choices).lm(), seed=3)


@pytest.mark.parametrize(
    ("replies", "reason"),
    [
        ({"choices": "I am sorry that I cannot help"}, "5 gave no list"),
        ({"instruction": "Pick one."}, "5 violated rule 1"),
        ({"choices": "x1, x2"}, "4 violated rule 2"),
        ({"input": "word " * 300}, "5 violated rule 3"),
        ({"input": " "}, "5 had no input"),
        ({"input": "Shit {0}."}, "5 contained profanity"),
        ({"choices": "x1, x2", "input": "It is x{0}."}, "5 had the label in the input"),
        ({"label": "something else"}, "5 had an input that the model labels differently"),
    ],
)
def test_invalid_drafts_are_rejected_within_max_attempts(replies, reason):
    backend = build_backend(**replies)
    with pytest.raises(TappError, match=f"Of 5 attempts.*{reason}"):
        generate_prefix(backend.lm(), k=2, max_attempts=5)
    assert len(backend.requests) <= 5 * 4


def test_truncated_reply_is_rejected():
    response = build_response("scripted/model", "one, two, thr", Usage(1, 1), truncated=True)
    with pytest.raises(TappError, match="6 reached the token limit"):
        generate_prefix(Scripted(lambda request: response, chat=True).lm(), k=1)


def test_committed_generated_prefix_passes_the_rules():
    prefix = Prefix.load(ROOT / "evals/prefixes/generated.json")
    assert len(prefix.demos) == 8 and passes_all_rules(prefix)
