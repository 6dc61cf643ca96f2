"""A prefix file and saved programs of format 1 load and render the same prompts."""

import sys
from pathlib import Path

import dspy
import pytest

from tapp_dspy import TAPP, Demo, Prefix, load_lm
from tests.stored.helpers import MODEL_IDENTITY, read_json

EXPECTED_PREFIX = Prefix(
    demos=(
        Demo(
            task="heat",
            instruction="Is it hot or cold?",
            input="Ice",
            output="cold",
            choices=("hot", "cold"),
        ),
        Demo(
            instruction="Is it sweet or sour?",
            input="Crème brûlée",
            output="sweet",
            verbatim="Definition : Is it sweet or sour?\n\nInput: Crème brûlée\nOutput: sweet",
        ),
    ),
    open_demos=(Demo(task="plural", instruction="Give the plural.", input="mouse", output="mice"),),
    not_for=("flan-t5",),
    source={"pool": "pool.jsonl", "k": 2, "seed": 1},
)
EXPECTED_TEMPLATE_PROMPT = (
    "Is it hot or cold?\nReview: Ice\n\nOPTIONS:\n- hot\n- cold\nAnswer: cold\n\n\n"
    "Is it sweet or sour?\nReview: Crème brûlée\n\nAnswer: sweet\n\n\n"
    "Is the review positive or negative?\nReview: Superb.\n\n"
    "OPTIONS:\n- positive\n- negative\nAnswer: positive\n\n\n"
    "Is the review positive or negative?\nReview: I loved it.\n\n"
    "OPTIONS:\n- positive\n- negative\nAnswer:"
)
SIGNATURE = "review -> sentiment: Literal['positive', 'negative']"


def assert_stored_attributes(program):
    assert type(program) is TAPP
    assert program.prefix == EXPECTED_PREFIX
    assert (program.calibrate, program.read_choices, program.lead_in) == (False, False, "")
    assert program.template.text == "{instruction}\nReview: {input}\n{options}\nAnswer:"
    assert program.render(review="I loved it.") == EXPECTED_TEMPLATE_PROMPT


def assert_stored_lm_answers(program):
    assert program.lm.model == MODEL_IDENTITY
    details = program(review="I loved it.").get_details()
    assert (details.value, details.model) == ("positive", MODEL_IDENTITY)
    assert details.probabilities["positive"] == pytest.approx(0.5237, abs=1e-3)


def test_prefix_file_loads_and_saves_to_the_same_bytes():
    prefix = Prefix.load("prefix.json")
    assert prefix == EXPECTED_PREFIX
    prefix.save("copy.json")
    assert Path("copy.json").read_bytes() == Path("prefix.json").read_bytes()


@pytest.mark.parametrize("file_name", ["state.json", "state.pkl"])
def test_state_restores_the_prompt_and_the_lm(file_name):
    program = TAPP(SIGNATURE)
    program.load(f"programs/{file_name}", allow_pickle=True, allow_unsafe_lm_state=True)
    assert_stored_attributes(program)
    assert_stored_lm_answers(program)


def test_state_with_a_hosted_lm_keeps_its_identity(monkeypatch):
    """No request is sent: the identity of a hosted model depends only on its settings."""
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.delenv("OPENAI_API_BASE", raising=False)
    program = TAPP(SIGNATURE)
    program.load("programs/hosted.json", allow_unsafe_lm_state=True)
    expected_identity = "openai/gpt-4o-mini at https://api.openai.com/v1 (chat, 74fad03510ef)"
    assert read_json("programs/hosted.json")["lm"]["model"] == expected_identity
    assert program.lm.model == load_lm("openai/gpt-4o-mini").model == expected_identity
    assert program.render(review="I loved it.") == (
        "Definition: Is it hot or cold?\n\nInput: Ice\nOutput: cold\n\n"
        "Definition : Is it sweet or sour?\n\nInput: Crème brûlée\nOutput: sweet\n\n"
        "Definition: Is the review positive or negative?\n\n"
        "Now this one.\nInput: I loved it.\nOutput:"
    )


def test_pickled_program_restores_the_prompt():
    program = dspy.load("programs/without_lm", allow_pickle=True)
    assert_stored_attributes(program)
    assert (program.lm, program.config) == (None, {"max_tokens": 8})


@pytest.mark.skipif(
    sys.version_info[:2] != (3, 14), reason="unpickling this LM executes Python 3.14 bytecode"
)
def test_pickled_program_restores_its_lm():
    program = dspy.load("programs/with_lm", allow_pickle=True)
    assert_stored_attributes(program)
    assert_stored_lm_answers(program)


def test_pickled_stock_winner_runs_in_its_adapter():
    program = dspy.load("programs/stock_winner", allow_pickle=True)
    assert (type(program.program), program.adapter) == (dspy.Predict, "XMLAdapter")
    lm = dspy.utils.DummyLM([{"sentiment": "negative"}], adapter=dspy.XMLAdapter())
    with dspy.context(lm=lm):
        assert program(review="Awful.").sentiment == "negative"
    assert "<review>" in lm.history[-1]["messages"][-1]["content"]
