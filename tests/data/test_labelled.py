import pytest

from tapp_dspy import TappError
from tapp_dspy.data.labelled import LabelledTableSpec, read_labelled_task
from tapp_dspy.data.tables.readers import open_table


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "tickets.csv"
    path.write_text('subject,mail_body,team\nLate,"Where\nis it?",shipping\n,Refund,billing\n')
    return open_table(path)


@pytest.mark.parametrize(
    ("columns", "inputs"),
    [
        ("mail_body", ["Where\nis it?", "Refund"]),
        (
            ["subject", "mail_body"],
            ["Subject: Late\nMail body: Where\n  is it?", "Mail body: Refund"],
        ),
    ],
)
def test_input_columns_are_rendered_like_input_fields(table, columns, inputs):
    task = read_labelled_task(table, LabelledTableSpec("Route it.", columns, "team"))
    assert [instance.input for instance in task.instances] == inputs


@pytest.mark.parametrize(
    ("columns", "cause"),
    [(["subject", "team"], "both input and label"), (["subject"], "Row 2 .* nothing in 'subject'")],
)
def test_invalid_input_columns_are_rejected(table, columns, cause):
    with pytest.raises(TappError, match=cause):
        read_labelled_task(table, LabelledTableSpec("Route it.", columns, "team"))
