"""A comparison directory of format 1 resumes, and its winner loads."""

from pathlib import Path

import dspy
import pytest

from tapp_dspy import TAPP, Prefix, load_lm
from tests.stored.helpers import collect_key_paths, read_json, read_json_lines, run_command

EXPECTED_SCORES = {
    "tapp": 100,
    "tapp+labeled@2": 100,
    "no-prefix+labeled@2": 250 / 3,
    "no-prefix": 50,
    "predict": 0,
    "predict+labeled@2": 0,
}


def test_comparison_resumes_without_compiling_or_testing_again():
    """The command names one method: the others are found in the directory."""
    stored_records = read_json_lines("comparison/journal.jsonl")
    summary_path, report_path = Path("comparison/summary.json"), Path("comparison/report.html")
    stored_summary = read_json(summary_path)
    summary_path.unlink()
    with report_path.open("a", encoding="utf-8") as file:
        file.write("stale report")
    run_command(
        "compare --data tasks --tasks task001,task002 --instances 3 --starts tapp "
        "--optimizers none --max-tokens 8 --out comparison"
    )
    assert read_json_lines("comparison/journal.jsonl") == stored_records
    summary = read_json(summary_path)
    scores = {name: method["score"] for name, method in summary["methods"].items()}
    assert scores == pytest.approx(EXPECTED_SCORES)
    assert (summary["winner"], summary["floor"]) == ("tapp", 25)
    assert collect_key_paths(stored_summary) <= collect_key_paths(summary)
    assert "stale report" not in report_path.read_text("utf-8")


def test_winner_loads_and_answers():
    winner = dspy.load("comparison/winner/task001_animal", allow_pickle=True)
    assert type(winner) is TAPP
    state = read_json("comparison/programs/task001_animal/tapp.json")
    assert winner.prefix == Prefix.from_dict(state["tapp"]["prefix"])
    assert len(winner.prefix.demos) == 8
    winner.calibrate = False  # Calibration would take three more model calls.
    assert winner(input="dog", lm=load_lm(cache=False)).answer == "animal"
