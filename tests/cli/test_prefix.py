import json

import pytest

from tapp_dspy import Prefix
from tapp_dspy.prefix.pools import BUILT_IN_POOL_PATH


def test_build_show_and_check(tapp, tmp_path):
    path = tmp_path / "prefix.json"
    assert tapp("prefix", "build", "--k", 3, "--seed", 2, "--output", path)[:2] == (0, "")
    texts = [demo.text for demo in Prefix.load(path).demos]
    code, stdout, stderr = tapp("prefix", "show", path)
    assert (code, len(texts), stdout) == (0, 3, "\n\n".join(texts) + "\n")
    assert "model-written" in stderr and "seed: 2" in stderr
    code, stdout, _ = tapp("prefix", "check", path)
    assert (code, stdout.count(": pass")) == (0, 4)


def test_check_exits_with_1_when_a_rule_fails(tapp, tmp_path):
    tapp("prefix", "build", "--without", "order", "--output", tmp_path / "shuffled.json")
    code, stdout, _ = tapp("prefix", "check", tmp_path / "shuffled.json")
    assert (code, stdout.count(": pass")) == (1, 3)
    assert "Rule 4 (order): fail" in stdout


def test_build_prints_json_and_applies_hold_outs(tapp):
    task = json.loads(tapp("prefix", "build")[1])["demos"][0]["task"]
    stdout = tapp("prefix", "build", "--hold-out-task", task, "--hold-out-category", "Science")[1]
    demos = json.loads(stdout)["demos"]
    assert len(demos) == 8 and not {task, "rock_type"} & {demo["task"] for demo in demos}


def test_different_prefix_needs_overwrite(tapp, tmp_path):
    path = tmp_path / "prefix.json"
    assert [tapp("prefix", "build", "--output", path)[0] for _ in range(2)] == [0, 0]
    assert tapp("prefix", "build", "--seed", 2, "--output", path)[0] == 2
    assert "exists" in tapp("prefix", "generate", "--model", "unloaded", "--output", path)[2]
    assert Prefix.load(path).source["seed"] == 1
    assert tapp("prefix", "build", "--seed", 2, "--output", path, "--overwrite")[0] == 0
    assert Prefix.load(path).source["seed"] == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("build --k 70", "Rule 1"),
        ("build --pool .", "not a SuperNI"),
        ("build --pool p.jsonl", "No such file"),
        ("build --pool pool.jsonl --output pool.jsonl --overwrite", "is an input"),
        ("build --output .", "not a regular file"),
        ("build --output nowhere/p.json", "does not exist"),
        ("check p.json", "No such file"),
    ],
)
def test_bad_input_prints_one_line(tapp, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    BUILT_IN_POOL_PATH.copy_into(tmp_path)
    code, stdout, stderr = tapp("prefix", *arguments.split())
    assert (code, stdout, stderr.count("\n")) == (2, "", 1)
    assert cause in stderr


def test_generate_with_a_real_chat_model(tapp, tmp_path):
    model, path = "local/HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "written.json"
    assert tapp("prefix", "generate", "--model", model, "--k", 1, "--output", path)[0] == 0
    assert "SmolLM2-135M-Instruct" in Prefix.load(path).source["model_written_by"]
    assert tapp("prefix", "check", path)[1].count(": pass") == 4


def test_ask_renders_paper_seed_1_byte_for_byte(tapp, paper_demos):
    path = paper_demos / "ICIL/ICIL_seed1.json"
    stdout = tapp("ask", "Do it.", "x", "--prefix", path, "--show-prompt")[1]
    target = "Definition: Do it.\n\nInput: x\nOutput:\n"
    assert stdout == "\n\n".join([*json.loads(path.read_bytes())["demo"], target])
