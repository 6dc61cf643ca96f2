import json
import os
import subprocess
import sys

import dspy
import pytest

from tapp_dspy import Prefix, TappError, load_pool
from tapp_dspy.adapters.choice_inference import infer_choices
from tapp_dspy.data.superni import TEST_CATEGORIES
from tapp_dspy.prefix import rules
from tapp_dspy.prefix.pools import BUILT_IN_POOL_PATH
from tapp_dspy.prefix.selection import SelectionConfig, build_demo, get_allowed_tasks
from tapp_dspy.prefix.sensitive import contains_profanity

SIZE_ROW = {"instruction": "Is it big or small?", "input": "A whale.", "output": "big"}
ROWS = [SIZE_ROW, SIZE_ROW | {"input": "An ant\u2028.", "output": "small"}]


def test_built_in_pool_is_varied_clean_and_marked_model_written():
    pool = load_pool()
    demos = [build_demo(task, instance) for task in pool.tasks for instance in task.instances]
    categorical = [demo for demo in demos if demo.choices]
    assert len(categorical) >= 60 and len(demos) - len(categorical) >= 20
    assert all(map(rules.names_its_choices, categorical)) and all(map(rules.fits_length_cap, demos))
    assert {len(demo.choices) for demo in categorical} == set(range(2, 9))
    assert not {task.category for task in pool.tasks} & set(TEST_CATEGORIES)
    assert not pool.sensitive and not contains_profanity(*(demo.text for demo in demos))
    lines = BUILT_IN_POOL_PATH.read_text(encoding="utf-8").splitlines()
    assert {json.loads(line)["origin"] for line in lines} == {"model-written"}


def test_default_prefix_is_clean_and_open_demos_have_no_choices():
    prefix = Prefix.default()
    assert not contains_profanity(*(demo.text for demo in (*prefix.demos, *prefix.open_demos)))
    assert not any(demo.choices or infer_choices(demo.instruction) for demo in prefix.open_demos)


def test_show_works_offline_and_build_reports_missing_tokenizer(tmp_path):
    def run_offline(command):
        environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
        arguments = [sys.executable, "-m", "tapp_dspy", "prefix", command]
        return subprocess.run(arguments, env=environment, capture_output=True, text=True)

    assert run_offline("show").stdout.count("Definition: ") == 8
    assert run_offline("build").stderr.startswith("Error: The length rule needs the tokenizer")


def test_jsonl_with_bom_and_crlf_equals_examples(tmp_path):
    lines = [json.dumps(row, ensure_ascii=False) for row in ROWS]
    path = tmp_path / "pool.jsonl"
    path.write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    (task,) = load_pool(path).tasks
    assert (task,) == load_pool([dspy.Example(**row) for row in ROWS]).tasks
    assert task.labels == ("big", "small")
    assert [instance.input for instance in task.instances] == ["A whale.", "An ant\u2028."]


def test_distinct_free_text_outputs_are_not_labels():
    rows = [row | {"instruction": "Describe it."} for row in ROWS]
    assert load_pool(rows).tasks[0].labels == ()
    assert load_pool(rows * 2).tasks[0].labels == ("big", "small")


def test_numeric_labels_become_strings():
    (task,) = load_pool([SIZE_ROW | {"output": 1, "choices": [0, 1]}]).tasks
    assert (task.labels, task.instances[0].references) == (("0", "1"), ("1",))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{", "Line 2 of .* is not valid JSON"),
        ("[" * 100_000, "Line 2 of .* is not valid JSON"),
        ("[]", "Line 2 of .* is not a JSON object"),
        ('{"instruction": "x", "input": "x"}', "Line 2 of .* has no `output`"),
        (json.dumps(SIZE_ROW | {"choices": "big,small"}), "bad `choices`"),
        (
            json.dumps(SIZE_ROW | {"choices": ["tall", "short"]}),
            "'big' .* is not among its choices",
        ),
        (
            json.dumps(SIZE_ROW | {"task": "t", "instruction": "Other."}),
            "more than one instruction",
        ),
    ],
    ids=range(7),
)
def test_invalid_line_error_names_the_cause(tmp_path, line, cause):
    path = tmp_path / "pool.jsonl"
    path.write_text(json.dumps(SIZE_ROW | {"task": "t"}) + "\n" + line)
    with pytest.raises(TappError, match=cause):
        load_pool(path)


@pytest.mark.parametrize("spelling", ["Cafe\u0301 size", "CAFÉ SIZE", "Café\xa0size."])
def test_spellings_of_a_name_are_one_task_and_are_held_out_together(spelling):
    rows = [
        row | {"task": name, "category": name}
        for row, name in zip(ROWS, ["Café size", spelling], strict=True)
    ]
    rows[1]["instruction"] = "Is it\xa0big or small?"
    pool = load_pool(rows)
    assert [(task.name, task.labels) for task in pool.tasks] == [("Café size", ("big", "small"))]
    for setting in ("hold_out_tasks", "hold_out_categories"):
        assert get_allowed_tasks(pool, SelectionConfig(**{setting: spelling})) == []


@pytest.mark.parametrize(("text", "cause"), [("\n", "is empty"), (json.dumps(ROWS), "JSON array")])
def test_file_without_jsonl_rows_is_rejected(tmp_path, text, cause):
    (tmp_path / "pool.jsonl").write_text(text)
    with pytest.raises(TappError, match=cause):
        load_pool(tmp_path / "pool.jsonl")
