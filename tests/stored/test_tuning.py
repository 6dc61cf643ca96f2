"""Tuning directories of format 1 are recognised, resume and serve their model."""

import json
from pathlib import Path

import pytest

from tests.stored.helpers import read_json, read_json_lines, run_command


def snapshot_directory(directory):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in directory.iterdir()}


def test_finished_tuning_is_not_trained_again():
    stored_files = snapshot_directory(Path("tuning"))
    run_command("tune --experiment tuning.toml --out tuning")
    assert snapshot_directory(Path("tuning")) == stored_files


def test_tuned_model_answers_and_names_its_training_data():
    run_command(
        "eval --data sounds.csv --instruction Say. --conditions no-template "
        "--model local/tuning --out sounds"
    )
    rows = read_json_lines("sounds/predictions.jsonl")
    predictions = [row["prediction"] for row in rows if row["condition"] == "no-template"]
    assert sorted(predictions) == ["meow", "moo", "woof"]
    assert read_json("sounds/run.json")["tuned_on"] == ["Sounds", "sounds"]


def test_interrupted_tuning_resumes_from_its_checkpoint():
    state_path = Path("tuning_interrupted/checkpoints/checkpoint-2/trainer_state.json")
    state = read_json(state_path)
    state["log_history"][0]["loss"] = 99.0  # A restart from step 0 would log 5.6.
    state_path.write_text(json.dumps(state, indent=2), "utf-8")
    run_command("tune --experiment tuning_interrupted.toml --out tuning_interrupted")
    record = read_json("tuning_interrupted/tuning.json")
    assert record["data"] == "bb89b75e24f22a2e2de38155"
    assert record["losses"][:2] == [[1, 99.0], [2, 5.55387020111084]]
    # The tolerance covers bfloat16, which training uses where the CPU supports it.
    assert dict(record["losses"][2:]) == pytest.approx({3: 4.987, 4: 4.042}, abs=0.1)
    assert Path("tuning_interrupted/model.safetensors").is_file()
    assert not Path("tuning_interrupted/checkpoints").exists()
