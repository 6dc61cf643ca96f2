from datetime import date

import pytest

from tapp_dspy.data.examples import read_examples
from tapp_dspy.data.signature_file import SignatureConfig

TOPICS = {"choices": ["delay", "lost, stolen"], "multiple": True}


@pytest.mark.parametrize(
    ("output", "cell", "expected"),
    [
        ({}, "007", "007"),
        ({"type": "float", "optional": True}, "", None),
        ({"type": "bool"}, "Yes", True),
        ({"type": "date"}, "2024-03-01", date(2024, 3, 1)),
        ({"type": "int", "multiple": True}, "1, 2", [1, 2]),
        (TOPICS, "Delay", ["delay"]),
        (TOPICS, '["lost, stolen", "delay"]', ["lost, stolen", "delay"]),
        (TOPICS, "", []),
    ],
)
def test_label_is_converted_to_output_type(open_file, output, cell, expected):
    config = SignatureConfig.model_validate({"instruction": "Do.", "outputs": {"value": output}})
    table = open_file("a.tsv", f"text\tgold\nx\t{cell}\n")
    (example,) = read_examples(table, config, ["text"], ["gold"])
    assert dict(example) == {"input": "x", "value": expected}
