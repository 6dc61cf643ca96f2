"""`tapp compare`."""

import json
from pathlib import Path

import pytest

from tapp_dspy.backends.base import RequestHints
from tests.support import ROOT, Scripted

TICKETS = ROOT / "examples/labelled-tickets.csv"


@pytest.fixture
def backend(monkeypatch):
    backend = Scripted(
        lambda request: "<answer>billing</answer>" if request.system else [-1.0, -2.0, -3.0]
    )
    monkeypatch.setattr("tapp_dspy.backends.bridge.load_backend", lambda *_, **__: backend)
    return backend


@pytest.fixture
def compare(tapp, tmp_path, backend):
    def run_compare(*arguments, data=TICKETS, instruction="Which team?"):
        table = ["--data", data, "--column", "ticket", "--label-column", "team"]
        return tapp("compare", *table, "--instruction", instruction, "--out", tmp_path, *arguments)

    return run_compare


def read_summary(directory):
    return json.loads((directory / "summary.json").read_text())


def test_compare_ranks_methods_and_keeps_earlier_ones(compare, tmp_path):
    code, stdout, _ = compare("--optimizers", "labeled", "--markdown", tmp_path / "md")
    assert "(comparison-labels.svg)" in (tmp_path / "md" / "comparison.md").read_text()
    summary = read_summary(tmp_path)
    assert code == 0 and f"\n{summary['winner']} wins, but does not beat" in stdout
    assert {method["labels"] for method in summary["methods"].values()} == {0, 4, 16}
    assert compare("--optimizers", "labeled", "--labels", 2)[0] == 0
    methods = read_summary(tmp_path)["methods"]
    assert {method["labels"] for method in methods.values()} == {0, 2, 4, 16}


def test_compare_uses_both_columns_and_the_majority_baseline(compare, backend, tmp_path):
    rows = [f"body {n},subject {n},{'abc'[min(n, 2)]}\n" for n in range(10)]
    (tmp_path / "t.csv").write_text("ticket,subject,team\n" + "".join(rows))
    arguments = ("--column", "subject", "--starts", "tapp", "--optimizers", "none")
    _, stdout, _ = compare(*arguments, "--instances", 10, data=tmp_path / "t.csv")
    assert any("Ticket: body 3\nSubject: subject 3" in prompt for prompt in backend.prompts)
    assert read_summary(tmp_path)["floor"] == 80 and "majority: No model" in stdout


def test_default_optimizers_apply_reanchor_only_to_tapp(compare, tmp_path):
    assert compare("--starts", "predict,tapp", "--labels", 2, "--instances", 3)[0] == 0
    names = [name for name in read_summary(tmp_path)["methods"] if "reanchor" in name]
    assert names == ["tapp+reanchor@2"]


@pytest.mark.parametrize(
    ("arguments", "instruction", "flag"),
    [
        (["--seed", 2], "Which team?", "--seed"),
        (["--instances", 5], "Which team?", "--instances"),
        (["--max-tokens", 5], "Which team?", "--max-tokens"),
        ([], "Whose is it?", "--instruction, --choices or --signature"),
    ],
)
def test_refused_resume_names_the_changed_flag(compare, arguments, instruction, flag):
    methods = ("--starts", "tapp", "--optimizers", "none")
    compare(*methods)
    code, _, stderr = compare(*methods, *arguments, instruction=instruction)
    assert code == 2 and f"other settings ({flag})" in stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--optimizers", "gepa"], "pass --proposer"),
        (["--optimizers", "mipro2"], "no optimizer 'mipro2'"),
        (["--starts", "chat-cot"], "pass --chat-model"),
        (["--starts", "tapp", "--chat-model", "other"], "No method uses --chat-model"),
        (["--optimizers", "labeled", "--proposer", "other"], "No method uses --proposer"),
        (["--proposer-tokens", "9"], "needs --proposer"),
        (["--labels", "64"], "has 21 labels"),
        (["--instances", "40", "--optimizers", "all"], "has 2 labels"),
        (["--labels", "four"], "comma-separated integers"),
    ],
)
def test_compare_rejects_invalid_options(compare, backend, arguments, message):
    code, _, stderr = compare(*arguments)
    assert code == 2 and message in stderr and not backend.requests


def test_compare_takes_a_signature_file(tapp, backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("s.toml").write_text(
        'instruction = "Triage."\n[outputs.team]\nchoices = ["a", "b", "c"]\n'
        '[outputs.size]\ntype = "int"\n'
    )
    Path("t.csv").write_text(
        "text,team,size\n" + "".join(f"t{n},a,{-1 if n else 1}\n" for n in range(120))
    )
    backend.script = lambda request: (
        [0.0] * 3 if RequestHints.from_request(request).choices else "1"
    )
    arguments = ("--starts", "tapp", "--optimizers", "none", "--instances", 120, "--out", "out")
    assert tapp("compare", "--data", "t.csv", "--signature", "s.toml", *arguments)[0] == 0
    summary = read_summary(Path("out"))
    assert summary["methods"]["tapp"]["score"] == pytest.approx(100 * 121 / 240)
    assert summary["floor"] == pytest.approx(100 * 239 / 240)
