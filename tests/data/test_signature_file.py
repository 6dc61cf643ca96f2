from datetime import date
from typing import Literal

import pytest
from pydantic import TypeAdapter

from tapp_dspy import TappError
from tapp_dspy.data.signature_file import SignatureConfig, load_signature


@pytest.fixture
def load(tmp_path):
    def write_and_load(outputs, head='instruction = "Do it."'):
        (tmp_path / "task.toml").write_text(f"{head}\n{outputs}", "utf-8")
        return load_signature(tmp_path / "task.toml")

    return write_and_load


@pytest.mark.parametrize(
    ("keys", "annotation"),
    [
        ("", str),
        ('type = "date"', date),
        ('type = "float"\noptional = true', float | None),
        ('type = "int"\nmultiple = true', list[int]),
        ('choices = ["yes", " não "]', Literal["yes", "não"]),
        ('choices = ["a", "b"]\nmultiple = true', list[Literal["a", "b"]]),
    ],
)
def test_output_keys_define_annotation(load, keys, annotation):
    assert load(f"[outputs.value]\n{keys}").output_fields["value"].annotation == annotation


def test_fields_define_a_record(load):
    signature = load('[outputs.item.fields]\nname = {}\ncount = { type = "int" }')
    validator = TypeAdapter(signature.output_fields["item"].annotation)
    item = validator.validate_python({"name": "bolt", "count": "3"})
    assert (item.name, item.count) == ("bolt", 3)


def test_names_become_identifiers_in_file_order(load):
    head = 'instruction = "Do it."\ninputs = ["Order no.", "विषय"]'
    signature = load('[outputs."due date"]\n[outputs.amount]', head)
    assert list(signature.fields) == ["Order_no", "विषय", "due_date", "amount"]
    assert signature.instructions == "Do it."


def test_short_form_equals_one_output_file(tmp_path):
    (tmp_path / "a.toml").write_text('instruction = "Rate."\noutputs.answer.choices = ["a", "b"]')
    short_form = SignatureConfig.from_instruction("Rate.", ["a", "b"])
    assert SignatureConfig.load(tmp_path / "a.toml") == short_form


@pytest.mark.parametrize(
    ("outputs", "cause"),
    [
        ("", "no `outputs`"),
        ("[outputs]", "`outputs`"),
        ("[output.a]", "`output` is not a key. Did you mean `outputs`?"),
        ("[outputs.a]\nchoises = []", "`outputs.a`.*`choises`.*Did you mean `choices`.*`optional`"),
        ('[outputs.a]\ntype = "number"', "`outputs.a.type`.*'int', 'float'"),
        ('[outputs.a]\noptional = "no"', "`outputs.a.optional`.*boolean"),
        ('[outputs.a]\nchoices = "x,y"', "`outputs.a.choices`.*list of strings"),
        ("[outputs.a]\nchoices = [1, 2]", "`outputs.a.choices`.*list of strings"),
        ('[outputs.a]\nchoices = ["x", "x"]', "two or more labels"),
        ('[outputs.a]\nchoices = ["x", "y"]\ntype = "int"', "only one of"),
        ('[outputs]\na = "int"', "`outputs.a`.*table"),
        ("[outputs.input]", "two fields are named `input`"),
        ('inputs = ["signature"]\n[outputs.a]', "`inputs`.*`signature` is a reserved"),
        ("[outputs.a", "not valid TOML"),
    ],
)
def test_invalid_file_error_names_key_and_valid_values(load, outputs, cause):
    with pytest.raises(TappError, match=cause):
        load(outputs)
