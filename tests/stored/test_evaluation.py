"""Evaluation directories of format 1 load, resume and produce a report."""

from pathlib import Path

import pytest

from tapp_dspy.evaluation.record import Run
from tests.stored.helpers import (
    MODEL_IDENTITY,
    collect_key_paths,
    read_json,
    read_json_lines,
    run_command,
    write_json_lines,
)

EXPECTED_SCORES = {
    "base": 100 / 3,
    "tapp": 200 / 9,
    "file": 0,
    "corrupted": 100 / 3,
    "category": 0,
    "output": 200 / 9,
    "few-shot": 400 / 9,
    "base-read": 100 / 3,
    "base-choices": 200 / 3,
    "flan-rank": 100 / 6,
    "copy-input": 0,
    "copy-demo": 100 / 6,
    "no-model": 0,
}


def test_finished_evaluation_loads():
    run = Run.load(Path("evaluation"))
    assert run.record.settings.model == MODEL_IDENTITY
    assert list(run.record.settings.conditions) == list(EXPECTED_SCORES)
    assert len(run.rows) == 78
    assert [(row.condition, row.id, row.prediction) for row in run.rows] == [
        (row["condition"], row["id"], row["prediction"])
        for row in read_json_lines("evaluation/predictions.jsonl")
    ]


def test_report_reproduces_the_scores_and_the_summary_keys():
    summary_path = Path("evaluation/summary.json")
    stored_summary = read_json(summary_path)
    summary_path.unlink()
    run_command("report evaluation")
    summary = read_json(summary_path)
    scores = {name: condition["score"] for name, condition in summary["conditions"].items()}
    assert scores == pytest.approx(EXPECTED_SCORES)
    assert collect_key_paths(stored_summary) <= collect_key_paths(summary)
    assert "task001_animal" in Path("evaluation/report.html").read_text("utf-8")


def test_finished_evaluation_resumes_without_a_model_call():
    """Planning repeats every seeded draw, and each prompt digest must match a journal key."""
    paths = ["evaluation/journal.jsonl", "evaluation/predictions.jsonl"]
    stored_records = [read_json_lines(path) for path in paths]
    run_command("eval --data tasks --pool pool.jsonl --experiment experiment.toml --out evaluation")
    assert [read_json_lines(path) for path in paths] == stored_records


def test_interrupted_evaluation_computes_only_the_missing_rows():
    journal_path = "evaluation_interrupted/journal.jsonl"
    stored_records = read_json_lines(journal_path)
    stored_records[1]["result"]["prediction"] = "from the journal"
    write_json_lines(journal_path, stored_records)
    run_command(
        "eval --data tasks --tasks task001 --conditions base,tapp --prefix prefix.json "
        "--instances 3 --max-tokens 4 --protocol paper --out evaluation_interrupted"
    )
    records = read_json_lines(journal_path)
    assert records[:4] == stored_records
    assert [record["key"] for record in records[4:]] == [
        "56e393c2d5f1da3b742bb96f",
        "643e07a3c749eaf2a456588a",
        "01332a0504f72e3f9f6a5bfb",
    ]
    assert [row.prediction for row in Run.load(Path("evaluation_interrupted")).rows] == [
        *("from the journal", "oak", "cat"),
        *("dog", "oak", "cat"),
        *("animal", "plant", "animal"),
    ]
