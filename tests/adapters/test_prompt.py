import re
from typing import Literal

import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from tapp_dspy import TAPP, Demo, Prefix
from tapp_dspy.adapters.field_specs import build_text_signature
from tapp_dspy.adapters.prompt import Prompt

PREFIX = Prefix(demos=[Demo(instruction="Say hot or cold.", input="ice", output="cold")])
PREFIX_TEXT = "Definition: Say hot or cold.\n\nInput: ice\nOutput: cold\n\n"
layout_fragments = st.lists(
    st.sampled_from(["\n", "\n\n", "Output:", "Input:", "Definition:", " ", "x"])
)


def test_the_modules_own_demos_follow_the_prefix_and_one_definition():
    module = TAPP(build_text_signature("Double it."), PREFIX)
    module.demos = [dspy.Example(input="2", answer="4"), dspy.Example(input="no answer")]
    task = "Definition: Double it.\n\nInput: 2\nOutput: 4\n\nInput: 5\nOutput:"
    assert module.render(input="5") == PREFIX_TEXT + task


def test_fields_descriptions_and_choices_reach_the_prompt():
    class Judge(dspy.Signature):
        """Judge the claim"""

        source_text: str = dspy.InputField(desc="what is known")
        claim: str = dspy.InputField()
        verdict: Literal["holds", "fails"] = dspy.OutputField(desc="the ruling")

    assert TAPP(Judge, None).render(source_text="A\nClaim: B", claim="C") == (
        "Definition: Judge the claim. Source text: what is known. Verdict: the ruling. "
        'Answer with "holds" or "fails".\n\nInput: Source text: A\n  Claim: B\nClaim: C\nOutput:'
    )


@pytest.mark.parametrize(
    ("instruction", "definition"),
    [
        ("Say Yes or no.", "Say Yes or no."),
        ("Say yes or not.", 'Say yes or not. Answer with "yes" or "no".'),
        ("Pick:\n  - yes\n  - no", "Pick:\n  - yes\n  - no"),
    ],
)
def test_choices_are_named_unless_the_instruction_names_them(instruction, definition):
    prompt = TAPP(build_text_signature(instruction, ["yes", "no"]), None).render(input="x")
    assert prompt == f"Definition: {definition}\n\nInput: x\nOutput:"


@given(*[layout_fragments.map("".join)] * 4)
def test_users_text_never_adds_to_the_layout(definition, shot, answer, text):
    prompt = Prompt((), definition, ((shot, answer),), text).text
    markers = re.findall(r"^\s*(Definition|Input|Output):", prompt, re.MULTILINE)
    assert markers == ["Definition", "Input", "Output", "Input", "Output"]


def test_truncation_drops_the_prefix_from_its_end_and_then_the_shots():
    prompt = Prompt(("a" * 8, "b" * 8), "d", (("1", "2"), ("3", "4")), "x")
    assert prompt.truncate_demos().demos == prompt.truncate_demos(10).demos == ("a" * 8,)
    assert (prompt.truncate_demos(11).demos, prompt.truncate_demos(11).shots) == ((), prompt.shots)
    assert prompt.truncate_demos(21).shots == (("1", "2"),)


def test_inner_lists_of_an_input_stay_apart():
    prompt = TAPP("rows: list[list[int]] -> total", None).render(rows=[[1, 2], [3]])
    assert prompt.endswith("Input: [1, 2]\n[3]\nOutput:")


class Person(BaseModel):
    full_name: str = Field(alias="fullName")


class Money(dspy.Type):
    amount: int

    def format(self):
        return f"${self.amount}"


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (Person, {"full_name": "x"}, '{"fullName": "x"}'),
        (list[Money], [Money(amount=3)], '[{"amount": 3}]'),
    ],
)
def test_demo_has_the_form_that_the_schema_asks_for(annotation, value, expected):
    fields = {"q": (str, dspy.InputField()), "a": (annotation, dspy.OutputField())}
    module = TAPP(dspy.Signature(fields), None)
    module.demos = [{"q": "?", "a": value}]
    assert f"Output: {expected}\n" in module.render(q="!")
