"""`--signature` and `--examples`."""

import json
from pathlib import Path

import cloudpickle
import dspy
import pyarrow.parquet as pq
import pytest

from tapp_dspy import TAPP
from tapp_dspy.data.signature_file import load_signature
from tests.batch.helpers import read_output
from tests.support import ROOT, SMALL_MODEL

SIGNATURE = """
instruction = "Triage the ticket."
inputs = ["subject", "Mail body"]
[outputs.team]
choices = { billing = "charges and invoices", shipping = "deliveries" }
[outputs.count]
description = "the number of parcels"
type = "int"
"""
TICKETS = "subject,mail body\nLate,Two parcels\n,Refund\n,\n"


def get_prompt(request):
    return request.messages[-1].text


@pytest.fixture
def run_signature(run, model):
    Path("task.toml").write_text(SIGNATURE)
    Path("in.csv").write_text(TICKETS)
    model.script = lambda request: "2" if "the count" in get_prompt(request) else [-1.0, 0.0]

    def run_with_signature(*arguments, **options):
        flags = ["--signature", "task.toml", "--no-calibrate"]
        return run(*flags, *arguments, instruction=None, **options)

    return run_with_signature


def test_each_output_has_a_column_and_each_scored_output_a_confidence(run_signature, model):
    code, _, err = run_signature()
    assert read_output() == [
        ["subject", "mail body", "team", "team_confidence", "count"],
        ["Late", "Two parcels", "shipping", "0.731", "2"],
        ["", "Refund", "shipping", "0.731", "2"],
    ]
    assert (code, "40 tokens in" in err) == (0, True)
    prompts = "\n".join(model.prompts)
    assert "Subject: Late\nMail body: Two parcels\nTeam: shipping" in prompts
    assert "the number of parcels" in prompts
    assert "charges and invoices" in prompts


def test_outputs_keep_their_types(run_signature, model):
    run_signature(output="out.jsonl")
    assert json.loads(Path("out.jsonl").read_text().splitlines()[0])["count"] == 2
    run_signature(output="out.parquet")
    assert pq.read_table("out.parquet")["count"].to_pylist() == [2, 2]


@pytest.mark.parametrize(
    ("keys", "label", "reply", "value", "cell"),
    [
        ('type = "date"', "2020-01-31", "2024-03-01", "2024-03-01", "2024-03-01"),
        ('type = "float"\noptional = true', "", "none", None, ""),
        ('type = "int"\nmultiple = true', "4, 5", "1, 2", [1, 2], "[1, 2]"),
        ('choices = ["a", "b", "c"]\nmultiple = true', "", "a, c", ["a", "c"], '["a", "c"]'),
        ('choices = { a = "one", b = "" }\nmultiple = true', "a", "b", ["b"], '["b"]'),
        ('choices = { a = "one", b = "" }\noptional = true', "", "b", "b", "b"),
        ('fields.n.type = "int"', '{"n": 1}', '{"n": 3}', {"n": 3}, '{"n": 3}'),
    ],
)
def test_typed_output_is_written_as_json_or_text(
    run_signature, model, keys, label, reply, value, cell
):
    Path("task.toml").write_text(f'instruction = "Extract it."\n[outputs.value]\n{keys}')
    Path("in.csv").write_text("text\nx\n")
    Path("gold.tsv").write_text(f"text\tvalue\ny\t{label}\n")
    model.script = lambda request: reply
    for output in ("out.json", "out.csv"):
        assert run_signature("--examples", "gold.tsv", output=output)[0] == 0
    assert json.loads(Path("out.json").read_text()) == [{"text": "x", "value": value}]
    assert read_output()[1] == ["x", cell]
    assert "Input: y\nOutput: " in model.prompts[0]
    module = TAPP(load_signature("task.toml"))  # Ray sends it to its workers like this
    assert cloudpickle.loads(cloudpickle.dumps(module)).render(input="x") == module.render(
        input="x"
    )


def test_local_model_answers_example_signature(tapp, tmp_path):
    code, _, _ = tapp(
        *("run", ROOT / "examples/tickets.csv", "--signature", ROOT / "examples/triage.toml"),
        *("--limit", 2, "--model", SMALL_MODEL, "--output", tmp_path / "out.json"),
    )
    rows = json.loads((tmp_path / "out.json").read_text())
    assert (code, len(rows)) == (0, 2)
    for row in rows:
        assert row["team"] in ("billing", "shipping", "technical")
        assert 1 / 3 <= row["team_confidence"] <= 1
        assert set(row["topics"]) <= {"refund", "delay", "damage"}
        assert isinstance(row["amount"], float | None)


def test_integer_beyond_64_bits_is_written_to_parquet_as_text(run_signature, model):
    model.script = lambda request: "9" * 25 if "the count" in get_prompt(request) else [0.0, -1.0]
    run_signature(output="out.parquet")
    assert pq.read_table("out.parquet")["count"].to_pylist() == ["9" * 25] * 2


def test_columns_can_be_mapped_and_prefixed(run_signature, model):
    Path("in.csv").write_text("title,text,team\nLate,Where?,shipping\n")
    columns = ["--column", "title", "--column", "text"]
    assert "one --column per input" in run_signature("--column", "text")[2]
    assert "--answer-column" in run_signature(*columns)[2]
    run_signature(*columns, "--answer-column", "new")
    assert read_output()[0][3:] == ["new_team", "new_team_confidence", "new_count"]
    assert "Subject: Late\nMail body: Where?" in model.prompts[0]


def test_failed_output_fails_its_row_and_resumes(run_signature, model):
    script = model.script

    def reject_refund(request):
        if "Refund\nTeam" in get_prompt(request):
            raise dspy.LMProviderError("Flagged.")
        return script(request)

    model.script = reject_refund
    assert run_signature()[0] == 1
    assert read_output()[2][2:] == ["", "", "", "Flagged."]
    Path("task.toml").write_text(SIGNATURE.replace('"int"', '"float"'))
    assert "other settings (--signature)" in run_signature()[2]
    Path("task.toml").write_text(SIGNATURE)
    model.script = script
    assert (run_signature()[0], len(model.requests)) == (0, 2)
    assert read_output()[1][2:] == read_output()[2][2:] == ["shipping", "0.731", "2"]


def test_ask_prints_several_outputs_as_json(run_signature, tapp):
    command = ["ask", "--signature", "task.toml", "--no-calibrate", "Late"]
    assert json.loads(tapp(*command, "Two parcels")[1]) == {"team": "shipping", "count": 2}
    assert "Expected 2 texts (subject, Mail_body), got 1" in tapp(*command)[2]


def test_signature_excludes_the_short_form(run_signature, run):
    assert "replaces --instruction" in run_signature("--choices", "a,b")[2]
    assert "--instruction or --signature" in run(instruction=None)[2]


def test_examples_precede_each_input(run_signature, model):
    Path("gold.csv").write_text("count,Team,subject,mail body\n3,Billing.,Bill,Thrice\n")
    assert run_signature("--examples", "gold.csv")[0] == 0
    prompts = "\n".join(model.prompts)
    assert prompts.count("Subject: Bill\nMail body: Thrice\nOutput: billing") == 2
    assert prompts.count("Thrice\nTeam: billing\nOutput: 3") == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("text,label\nx,a\n", "no column 'answer': name the labels with --label-column"),
        ("text,answer\nx,c\n", "Row 1 of gold.csv has 'c' in 'answer': it should be 'a' or 'b'"),
        ("text,answer\nx,\n", "has '' in 'answer'"),
        ("text,answer\n,a\n", "It has no input"),
        ("text,answer\n", "no rows"),
        ("text,answer\n" + "x,a\n" * 101, "more than 100 examples"),
    ],
    ids=["column", "label", "blank", "input", "empty", "long"],
)
def test_invalid_examples_are_rejected_before_model_load(run, model, content, cause):
    Path("gold.csv").write_text(content)
    code, _, err = run("--choices", "a,b", "--examples", "gold.csv")
    assert (code, model.load_count) == (2, 0)
    assert cause in err


def test_examples_file_is_never_overwritten(run):
    Path("gold.csv").write_text("text,answer\nx,a\n")
    assert "is an input" in run("--examples", "gold.csv", "--overwrite", output="gold.csv")[2]
