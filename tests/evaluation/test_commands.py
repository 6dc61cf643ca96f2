"""`tapp eval` and `tapp report`."""

import json

import pytest

from tests.support import ROOT, Scripted, shared

TABLE = "text,parity\n" + "".join(f"item {n},{['even', 'odd'][n % 2]}\n" for n in range(8))
TABLE_OPTIONS = ("--instruction", "Is the number even or odd?", "--column", "text")
TABLE_OPTIONS += ("--label-column", "parity")


def read_metrics(directory):
    return json.loads((directory / "summary.json").read_text())["conditions"]


def test_baselines_match_official_benchmark_scores(tapp, superni, tmp_path, model):
    baselines = ("--conditions", "copy-input,copy-demo")
    code, out, _ = tapp("eval", "--data", superni, *baselines, "--out", tmp_path)
    actual = {
        name: (round(metrics["rouge_l"], 4), round(metrics["exact_match"], 4), metrics["n"])
        for name, metrics in read_metrics(tmp_path).items()
    }
    assert actual["copy-input"] == (14.1966, 0.1609, 11810)
    assert actual["copy-demo"] == (28.5442, 21.9898, 11810)
    assert code == 0 and "28.5442" in out and "no-model" in out and not model.requests


def test_report_scores_published_predictions(tapp):
    (path,) = shared("superni/extras/predictions").iterdir()
    lines = [" ".join(line.split()) for line in tapp("report", path)[1].splitlines()]
    assert lines[:3] == ["Predictions 3,500", "Exact match 40.2857", "ROUGE-L, official 46.0210"]


def test_report_rescores_without_model_or_data(tapp, toy, tmp_path, model):
    code, out, _ = tapp("eval", "--data", toy, "--tasks", "title*", "--out", tmp_path)
    assert code == 0 and "On model, tapp beats base by 80.0 points" in out
    summary, call_count = (tmp_path / "summary.json").read_text(), len(model.requests)
    (tmp_path / "summary.json").unlink()
    assert tapp("report", tmp_path)[:2] == (0, out)
    assert ((tmp_path / "summary.json").read_text(), len(model.requests)) == (summary, call_count)


def test_eval_exits_1_if_rows_fail(tapp, toy, tmp_path, model):
    script = model.script
    model.script = lambda r: 1 / 0 if "item 1" in r.messages[-1].text else script(r)
    code, out, stderr = tapp("eval", "--data", toy, "--tasks", "task001", "--out", tmp_path)
    assert code == 1 and "Errors" in out and "2 of the rows failed" in stderr


def test_flags_override_experiment_file_with_bom_and_crlf(tapp, toy, tmp_path, model):
    text = (
        '\ufeffconditions = ["two"]\r\ninstances = 9\r\n[define.two]\r\nsource = "rules"\r\nk = 2'
    )
    (tmp_path / "e.toml").write_bytes(text.encode())
    arguments = ("--experiment", tmp_path / "e.toml", "--instances", 1)
    assert tapp("eval", "--data", toy, *arguments, "--out", tmp_path / "out")[0] == 0
    assert [prompt.count("Definition:") for prompt in model.prompts] == [3, 3, 3]


def test_dry_run_estimates_calls_and_cost(tapp, toy, tmp_path, model):
    arguments = ("--seeds", "1,2", "--model", "openai/gpt-4o", "--out", tmp_path / "out")
    code, out, _ = tapp("eval", "--data", toy, "--dry-run", *arguments)
    _, _, calls, tokens, max_tokens, min_cost, _, max_cost = out.splitlines()[-1].split()
    assert (code, calls, max_tokens) == (0, "90", "11,520")
    assert float(min_cost[1:]) == pytest.approx(int(tokens.replace(",", "")) * 2.5e-6, abs=0.01)
    assert float(max_cost[1:]) > float(min_cost[1:])
    assert not model.requests and not (tmp_path / "out").exists()


def test_eval_reads_labelled_table(tapp, tmp_path, model):
    (tmp_path / "numbers.csv").write_text(TABLE)
    arguments = ("--conditions", "base,tapp,few-shot", "--instances", 4, "--out", tmp_path / "out")
    code, out, _ = tapp("eval", "--data", tmp_path / "numbers.csv", *TABLE_OPTIONS, *arguments)
    actual = read_metrics(tmp_path / "out")
    assert (code, actual["base"]["kinds"], actual["tapp"]["score"]) == (
        0,
        {"classification": 50},
        100,
    )
    assert "Paper" not in out and model.prompts[-1].count("Input:") == 5


def test_eval_reads_class_label_names(tapp, tmp_path, model):
    from datasets import ClassLabel, Dataset

    rows = Dataset.from_dict({"text": [f"item {n}" for n in range(4)], "parity": [0, 1, 0, 1]})
    rows.cast_column("parity", ClassLabel(names=["even", "odd"])).save_to_disk(tmp_path / "set")
    assert (
        tapp("eval", "--data", tmp_path / "set", *TABLE_OPTIONS, "--out", tmp_path / "out")[0] == 0
    )
    assert read_metrics(tmp_path / "out")["run"]["exact_match"] == 100


@pytest.mark.parametrize(
    ("table", "arguments", "message"),
    [
        (TABLE + "item 9,\n", (), "has nothing in 'parity'"),
        (TABLE, ("--choices", "even,prime"), "the label 'odd', which is none of the choices"),
        (TABLE, ("--conditions", "few-shot"), "hold rows out with --instances"),
        ("text,answer\nitem 1,odd\n", (), "has no column 'parity'"),
        (TABLE, ("--conditions", "base", "--no-calibrate"), "need a table's condition run"),
        (TABLE, ("--conditions", "run", "--protocol", "paper"), "cannot be used with run"),
        ("text,parity\n", (), "has no rows"),
    ],
)
def test_eval_rejects_invalid_table(tapp, tmp_path, model, table, arguments, message):
    (tmp_path / "t.csv").write_text(table)
    code, _, stderr = tapp(
        "eval", "--data", tmp_path / "t.csv", *TABLE_OPTIONS, *arguments, "--dry-run"
    )
    assert code == 2 and message in stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--conditions", "base,tap"), "no condition 'tap'. Did you mean `tapp`?"),
        (("--conditions", ","), "`conditions`"),
        (("--tasks", "task001,task9*"), "matches 'task9*'"),
        (("--seeds", "1,x"), "`seeds"),
        (("--protocol", "exact"), "'default' or 'paper'"),
        (("--prefix", "absent.json"), "absent.json"),
        (("--prefix", "p.json", "--conditions", "k-2"), "samples its own prefix"),
        (("--reuse", "absent"), "not a run's directory"),
    ],
)
def test_eval_rejects_invalid_option(tapp, toy, tmp_path, model, arguments, message):
    code, _, stderr = tapp("eval", "--data", toy, "--out", tmp_path / "out", *arguments)
    assert code == 2 and message in stderr and stderr.count("\n") == 1
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = 1", "unknown key, `seed`"),
        ("", "has no settings"),
        ("seeds = [", "not valid TOML"),
        ("x = " + "[" * 50_000, "not valid TOML"),
        ('[define.mine]\nfile = "p.json"', "must be set together"),
        ("[define.base]\nshots = 1", "cannot be redefined"),
    ],
    ids=range(6),
)
def test_eval_rejects_invalid_experiment_file(tapp, toy, tmp_path, text, message):
    (tmp_path / "e.toml").write_text(text)
    code, _, stderr = tapp("eval", "--data", toy, "--experiment", tmp_path / "e.toml", "--dry-run")
    assert code == 2 and message in stderr


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("run.json", lambda text: text.replace('"format": 1', '"format": 2'), "upgrade"),
        ("run.json", lambda text: text[:50], "is damaged"),
        ("predictions.jsonl", lambda text: "nonsense\n" + text, "Line 1 of"),
        ("predictions.jsonl", lambda text: text.replace("parity-1", "parity-99"), "another run"),
        ("report.html", lambda text: "my notes", "not from an earlier report"),
    ],
)
def test_report_rejects_corrupt_directory(tapp, toy, tmp_path, name, corrupt, message):
    tapp("eval", "--data", toy, "--conditions", "no-model", "--out", tmp_path)
    (tmp_path / name).write_text(corrupt((tmp_path / name).read_text()))
    code, _, stderr = tapp("report", tmp_path)
    assert code == 2 and message in stderr


def test_labels_are_unicode_normalized(tapp, tmp_path):
    (tmp_path / "t.csv").write_text("input,label\na,caf\u00e9\nb,cafe\u0301\nc,tea\n", "utf-8")
    arguments = ("--instruction", "Which?", "--conditions", "no-model", "--out", tmp_path / "out")
    tapp("eval", "--data", tmp_path / "t.csv", *arguments)
    assert list(read_metrics(tmp_path / "out")["no-model"]["kinds"]) == ["classification"]


def test_flan_t5_skips_built_in_prefix(tapp, toy, model, tmp_path):
    model.identity = name = "local/google/FLAN-T5-base"
    arguments = ["Is it even or odd?", "item 0", "--model", name]
    assert tapp("ask", *arguments, "--show-prompt")[1].count("Definition:") == 1
    model.script = lambda request: "even"
    tapp("ask", *arguments)
    assert tapp("eval", "--quick", "--data", toy, "--model", name, "--out", tmp_path)[0] == 0
    assert {prompt.count("Definition:") for prompt in model.prompts} == {1}
    assert tapp("ask", *arguments[:2], "--show-prompt")[1].count("Definition:") == 9


def test_eval_rejects_missing_data_directory(tapp):
    code, _, stderr = tapp("eval", "--data", "absent", "--dry-run")
    assert code == 2 and "not a SuperNI directory" in stderr


@pytest.mark.parametrize(
    ("name", "arguments", "expected_mode"),
    [
        ("local/chat-model", (), None),
        ("local/chat-model", ("--protocol", "paper"), "completion"),
        ("local/chat-model", ("--experiment", ROOT / "evals/main-result.toml"), "completion"),
        ("unset", ("--protocol", "paper"), "completion"),
        ("configured", ("--protocol", "paper"), None),
        ("openai/gpt-4o", ("--protocol", "paper"), None),
    ],
)
def test_paper_experiments_default_local_models_to_completion_mode(
    tapp, toy, tmp_path, monkeypatch, name, arguments, expected_mode
):
    modes = []

    def load_backend(_, **settings):
        modes.append(settings.get("mode"))
        return Scripted("even")

    monkeypatch.setattr("tapp_dspy.backends.bridge.load_backend", load_backend)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tapp.toml").write_text(
        '[models.unset]\nmodel = "local/a"\n[models.configured]\nmodel = "local/a"\nmode = "chat"\n'
    )
    options = ("--data", toy, "--instances", 1, "--conditions", "base", "--out", "out")
    assert tapp("eval", *options, "--model", name, *arguments)[0] == 0
    assert modes == [expected_mode]
