"""An interrupted `tapp run` of format 1 resumes from its journal."""

import csv
from pathlib import Path

import pytest

from tests.stored.helpers import read_json_lines, run_command, write_json_lines

COMMAND = "run reviews.csv --column review --prefix prefix.json"
COPY_COMMAND = f'{COMMAND} --instruction "Repeat the review." --model narrow --output copies.csv'


def read_column(path, column_name):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return [row[column_name] for row in csv.DictReader(file)]


def test_classification_resumes_with_the_stored_probabilities():
    journal_path = "labels.csv.partial/journal.jsonl"
    records = read_json_lines(journal_path)
    # The model labels row 1 "positive", so "negative" can only come from the journal.
    records[1]["result"]["odds"] = {"positive": 0.01, "negative": 0.99}
    write_json_lines(journal_path, records)
    run_command(
        f'{COMMAND} --instruction "Is the review positive or negative?" '
        "--choices positive,negative --batch-calibrate --output labels.csv"
    )
    expected_answers = ["negative", "negative", "", "positive", "negative", "positive"]
    assert read_column("labels.csv", "answer") == expected_answers
    confidences = [float(cell) for cell in read_column("labels.csv", "confidence") if cell]
    assert confidences == pytest.approx([0.981, 0.787, 0.938, 0.832, 0.739], abs=2e-3)
    assert not Path("labels.csv.partial").exists()


def test_truncated_answers_are_reused_at_the_same_token_limit():
    journal_path = "copies.csv.partial/journal.jsonl"
    stored_records = read_json_lines(journal_path)
    run_command(f"{COPY_COMMAND} --max-tokens 2", expected_exit_code=1)
    expected_answers = ["I love", "A waste", "", "The café", "Terrible", "A great"]
    assert read_column("copies.csv", "answer") == expected_answers
    errors = read_column("copies.csv", "error")
    assert [bool(error) for error in errors] == [True, True, False, True, True, True]
    records = read_json_lines(journal_path)
    assert records[:4] == stored_records
    assert [record["key"].partition(":")[0] for record in records[4:]] == ["5", "6"]
    results = [record["result"] for record in records[1:]]
    assert [(result["cut_at"], result["shed"]) for result in results] == [(2, 1)] * 5


def test_truncated_answers_are_recomputed_at_a_higher_token_limit():
    run_command(f"{COPY_COMMAND} --max-tokens 3", expected_exit_code=1)
    keys = [record["key"] for record in read_json_lines("copies.csv.partial/journal.jsonl")[1:]]
    stored_keys = ["1:6f8b2f952f02cc0e", "2:54ba27466788d1a3", "4:a5d335a6e90a46c7"]
    assert keys[:6] == [*stored_keys, *(f"{key}+" for key in stored_keys)]
    assert read_column("copies.csv", "answer")[:2] == ["I love it", "A waste of"]
