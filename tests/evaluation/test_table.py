"""`tapp eval` on a user's table, and `tapp report` on an output of `tapp run`."""

import csv
import json
import math
import re
from pathlib import Path

import pytest

from tapp_dspy import Demo, Prefix
from tapp_dspy.backends.base import RequestHints
from tapp_dspy.evaluation.outputs import format_output

CHOICES = ["blue", "green", "red"]
# The true label, the model's answer and its confidence.
ROWS = [
    ("red", "red", 0.95),
    ("red", "red", 0.9),
    ("green", "red", 0.85),
    ("green", "green", 0.8),
    ("red", "red", 0.7),
    ("red", "green", 0.6),
    ("blue", "red", 0.5),
    ("red", "red", 0.5),
]
INSTRUCTION = ("--instruction", "Which colour?")
LITERAL = ("--choices", ",".join(CHOICES))
COLUMNS = ("--column", "title", "--column", "text")


def write_csv(path, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def read_metrics(name="run"):
    return json.loads(Path("out/summary.json").read_text())["conditions"][name]


def answer_colour(request):
    numbers = re.findall(r"item (\d+)", request.messages[-1].text.rpartition("Input:")[2])
    has_choices = RequestHints.from_request(request).choices
    if not numbers:
        return [0.0] * 3 if has_choices else "red"
    _, answer, confidence = ROWS[int(numbers[-1]) % len(ROWS)]
    probabilities = [confidence if name == answer else (1 - confidence) / 2 for name in CHOICES]
    return [*map(math.log, probabilities)] if has_choices else answer


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    model.script = answer_colour
    header = ("title", "text", "label")
    write_csv("t.csv", [header, *((f"T{n}", f"item {n}", row[0]) for n, row in enumerate(ROWS))])
    write_csv("examples.csv", [header, ("A", "sky", "Blue"), ("B", "grass", "green")])
    Prefix(demos=[Demo(instruction="Hot or cold?", input="ice", output="cold")]).save("p.json")


def run_eval(tapp, *arguments):
    return tapp("eval", "--data", "t.csv", "--out", "out", *arguments)


@pytest.mark.parametrize(
    "flags",
    [
        (),
        LITERAL,
        (*LITERAL, "--no-calibrate"),
        (*LITERAL, "--prefix", "none", "--template", "flan"),
        ("--prefix", "p.json", "--max-tokens", 7),
        (*LITERAL, "--examples", "examples.csv"),
    ],
)
def test_eval_sends_the_same_requests_as_run(tapp, model, flags):
    labels = ("--label-column", "label") if "--examples" in flags else ()
    assert (
        tapp("run", "t.csv", "--output", "o.csv", *INSTRUCTION, *COLUMNS, *flags, *labels)[0] == 0
    )
    expected = sorted(map(repr, model.requests))
    model.requests.clear()
    model.shared_calls.clear()
    assert run_eval(tapp, *INSTRUCTION, *COLUMNS, *flags)[0] == 0
    assert sorted(map(repr, model.requests)) == expected
    assert any("Title: T3\nText: item 3" in prompt for prompt in model.prompts)


def test_eval_reports_label_metrics_against_majority(tapp):
    code, stdout, _ = run_eval(
        tapp, *INSTRUCTION, *LITERAL, "--no-calibrate", "--target-accuracy", 80
    )
    labels = read_metrics()["labels"]["t"]
    assert (code, read_metrics()["score"], read_metrics("majority")["score"]) == (0, 62.5, 62.5)
    assert labels["confusion"] == [[0, 0, 1, 0], [0, 1, 1, 0], [0, 1, 4, 0]]
    assert labels["labels"]["red"] == pytest.approx(
        {"precision": 400 / 6, "recall": 80, "f1": 800 / 11, "support": 5}
    )
    assert labels["labels"]["blue"] == {"precision": None, "recall": 0, "f1": 0, "support": 1}
    assert labels["macro_f1"] == pytest.approx((800 / 11 + 50) / 3)
    assert labels["threshold"] == {"confidence": 0.7, "accuracy": 80, "coverage": 62.5, "n": 5}
    assert "Accuracy is 62.5%, not clearly different from the majority label's 62.5%" in stdout
    assert re.findall(r"row-\d", stdout) == ["row-3", "row-6", "row-7"]
    assert "run: What tapp run does" in stdout and "no-model" not in stdout


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "xlsx", "parquet"])
def test_report_on_run_output_equals_eval(tapp, model, suffix):
    def get_findings(stdout):
        return " ".join(stdout[stdout.index("\nLabels") : stdout.index("\nConfidence")].split())

    expected = run_eval(tapp, *INSTRUCTION, *LITERAL, *COLUMNS)[1]
    tapp("run", "t.csv", "--output", f"o.{suffix}", *INSTRUCTION, *LITERAL, *COLUMNS)
    model.script = None
    code, stdout, _ = tapp("report", f"o.{suffix}", "--label-column", "label")
    assert (code, get_findings(stdout)) == (0, get_findings(expected))
    assert stdout.splitlines()[-2:] == expected.splitlines()[-2:]
    assert "Confusion matrix" in Path("o-report/report.html").read_text("utf-8")


def test_threshold_does_not_split_tied_confidences(tapp):
    rows = [("a", "a", "0,9"), ("b", "b", "0,6"), ("a", "b", "0,6"), ("b", "a", "0,5")]
    write_csv("o.csv", [("gold", "answer", "confidence"), *rows])
    stdout = tapp("report", "o.csv", "--label-column", "gold")[1]
    assert "confidence of 0.9 or more: here 1 answer (25%)" in stdout
    write_csv("o.csv", [("gold", "answer", "confidence"), *rows[1:]])
    assert (
        "No confidence threshold reaches 90%"
        in tapp("report", "o.csv", "--label-column", "gold")[1]
    )


def test_report_skips_unlabelled_rows_and_scores_blank_answers_as_wrong(tapp):
    rows = [("x", "", "a", 0.9), ("y", "a", "a", 0.8), ("z", "b", "", ""), ("w", "a", "a", 0.7)]
    write_csv("o.csv", [("text", "gold", "team", "team_confidence"), *rows])
    _, stdout, stderr = tapp("report", "o.csv", "--label-column", "gold", "--answer-column", "team")
    assert "Accuracy is 66.7%" in stdout and "(no label)" in stdout and "row-3" in stdout
    assert "'gold' is blank: 1 row" in stderr and "'team' is blank: 1 row" in stderr


@pytest.mark.parametrize("labels", [("-1", "1"), ("A+", "A-"), ("C", "C#"), ("+", "other")])
def test_labels_that_differ_only_in_punctuation_are_distinct(tapp, labels):
    first, second = labels
    write_csv(
        "o.csv", [("gold", "answer"), (first, second), (second, first), (first, ""), (first, first)]
    )
    assert "Accuracy is 25.0%" in tapp("report", "o.csv", "--label-column", "gold")[1]


def test_eval_scores_the_parsed_choice_not_the_raw_reply(tapp, model):
    model.script = lambda _: '"Red".'
    run_eval(tapp, *INSTRUCTION, *LITERAL)
    lines = Path("out/predictions.jsonl").read_text().splitlines()
    assert {json.loads(line)["prediction"] for line in lines} == {"red"}


def test_eval_refuses_examples_that_leak_a_scored_row(tapp):
    code, _, stderr = run_eval(tapp, *INSTRUCTION, "--examples", "t.csv")
    assert code == 2 and "--examples contains the input of row-1" in stderr


@pytest.mark.parametrize(
    ("arguments", "flags"),
    [
        (("--instruction", "Which hue?"), "--instruction or --signature"),
        ((*INSTRUCTION, "--choices", "blue,green,red"), "--choices or --signature"),
        ((*INSTRUCTION, "--column", "title"), "--column or --data"),
        ((*INSTRUCTION, "--prefix", "p.json"), "--prefix"),
        ((*INSTRUCTION, "--no-calibrate"), "--calibrate"),
        ((*INSTRUCTION, "--examples", "examples.csv"), "--examples"),
        ((*INSTRUCTION, "--conditions", "run,base"), "--conditions"),
    ],
)
def test_refused_resume_names_the_changed_flag(tapp, arguments, flags):
    run_eval(tapp, *INSTRUCTION)
    code, _, stderr = run_eval(tapp, *arguments)
    assert code == 2 and f"other settings ({flags})" in stderr


@pytest.mark.parametrize(
    ("row", "arguments", "message"),
    [
        (("a", "a", 0.5), (), "with --label-column"),
        (("a", "a", 0.5), ("--label-column", "answer"), "both label and answer"),
        (("", "a", 0.5), ("--label-column", "gold"), "no row with a label"),
        (("a", "a", "85"), ("--label-column", "gold"), "Row 1 of o.csv has the confidence '85'"),
        (("a", '["a"]', 0.5), ("--label-column", "gold"), "a list or a record"),
    ],
)
def test_report_rejects_invalid_run_output(tapp, row, arguments, message):
    write_csv("o.csv", [("gold", "answer", "confidence"), row])
    code, _, stderr = tapp("report", "o.csv", *arguments)
    assert code == 2 and message in stderr


SIGNATURE = """
instruction = "Describe the item."
inputs = ["title", "text"]
[outputs.label]
choices = ["blue", "green", "red"]
[outputs.price]
type = "float"
"""


@pytest.fixture
def signature(model):
    Path("s.toml").write_text(SIGNATURE)
    header = ("title", "text", "label", "price")
    prices = ["1.50", "15", "-1.5", "1.5", "15", "15", "15", "15"]
    write_csv("t.csv", [header, *(("", f"item {n}", ROWS[n][0], prices[n]) for n in range(8))])
    write_csv("examples.csv", [header, ("A", "sky", "Blue", "2")])
    model.script = lambda request: (
        answer_colour(request) if RequestHints.from_request(request).choices else "1.5"
    )
    return "--signature", "s.toml", "--examples", "examples.csv"


def test_eval_scores_each_output_of_a_signature(tapp, model, signature):
    assert tapp("run", "t.csv", "--output", "o.csv", "--answer-column", "my", *signature)[0] == 0
    expected = sorted(map(repr, model.requests))
    model.requests.clear()
    model.shared_calls.clear()
    code, stdout, _ = run_eval(tapp, *signature)
    assert (code, sorted(map(repr, model.requests))) == (0, expected)
    assert read_metrics()["tasks"] == {"label": 62.5, "price": 25}
    assert read_metrics("majority")["tasks"] == {"label": 62.5, "price": 62.5}
    assert "Confusion matrix: label" in stdout and "Mistakes: price" in stdout
    assert tapp("report", "out")[1] == stdout


def test_reuse_keeps_the_outputs_of_a_signature_apart(tapp, model, signature):
    tapp("eval", "--data", "t.csv", *signature, "--out", "first")
    model.script = None
    assert run_eval(tapp, *signature, "--reuse", "first")[0] == 0
    assert read_metrics()["tasks"] == {"label": 62.5, "price": 25}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--conditions", "run,base"), "only with the condition run"),
        (("--label-column", "label"), "one --label-column per output"),
        (("--column", "text"), "one --column per input"),
        (("--column", "text", "--column", "label"), "both input and label"),
    ],
)
def test_eval_rejects_options_that_conflict_with_signature(tapp, signature, arguments, message):
    code, _, stderr = run_eval(tapp, *signature, *arguments)
    assert code == 2 and message in stderr


def test_typed_values_are_compared_regardless_of_list_order():
    assert format_output([{"b": None}, {"b": -1.0}]) == format_output([{"b": -1.0}, {"b": None}])
    assert len({*map(format_output, [None, "", [], 1.5, -1.5, 15.0, ["a"], "a"])}) == 8


def test_numeric_labels_are_compared_by_value(tapp, model):
    labels = ["1.50", "-1.5", "5.1", "15"]
    write_csv("t.csv", [("text", "label", "answer"), *((f"t{x}", x, "1.5") for x in labels)])
    assert "Accuracy is 25.0%" in tapp("report", "t.csv", "--label-column", "label")[1]
    model.script = lambda _: "1.5"
    assert "Accuracy is 25.0%" in run_eval(tapp, "--instruction", "How much?")[1]


@pytest.mark.parametrize(("name", "is_used"), [("confidence", False), ("answer_confidence", True)])
def test_report_does_not_mistake_an_input_column_for_the_confidence(tapp, name, is_used):
    write_csv(
        "o.csv", [(name, "answer", "gold"), (0.5, "a", "a"), (0.4, "a", "b"), (0.7, "b", "b")]
    )
    _, stdout, stderr = tapp("report", "o.csv", "--label-column", "gold")
    assert ("confidence of 0.5" in stdout, "rename it" in stderr) == (is_used, not is_used)
