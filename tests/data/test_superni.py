import json

import pytest

from tapp_dspy import TappError, load_pool
from tapp_dspy.data.superni import (
    TEST_CATEGORIES,
    get_split_path,
    get_task_path,
    list_task_names,
    read_task,
)


@pytest.fixture
def directory(tmp_path):
    get_split_path(tmp_path, "train").parent.mkdir(parents=True)
    get_split_path(tmp_path, "train").write_bytes("present\r\n\r\nabsent\r\n".encode("utf-8-sig"))
    get_split_path(tmp_path, "test").write_text("test_present\ntest_absent\n")
    (tmp_path / "tasks").mkdir()
    rows = [{"id": label, "input": "x", "output": [label]} for label in ("b", "a")]
    task = {"Definition": ["Say a or b."], "Categories": ["Misc."], "Instances": rows}
    for name in ("present", "test_present"):
        get_task_path(tmp_path, name).write_text(json.dumps(task))
    return tmp_path


def test_list_task_names_skips_missing_train_files_only(directory):
    assert list_task_names(directory, "train") == ["present"]
    assert list_task_names(directory, "test") == ["test_present", "test_absent"]


def test_load_pool_excludes_test_tasks(directory):
    assert [task.name for task in load_pool(directory).tasks] == ["present"]


def test_read_task_collects_labels_beyond_limit(directory):
    task = read_task(get_task_path(directory, "present"), limit=1)
    assert (len(task.instances), task.labels) == (1, ("a", "b"))


def test_invalid_directory_or_file_is_named_in_error(directory):
    with pytest.raises(TappError, match="not a SuperNI"):
        list_task_names(directory / "tasks", "train")
    get_task_path(directory, "present").write_text('{"Definition": ["x"], "Categories": ["x"]}')
    with pytest.raises(TappError, match=r"present\.json has no `Instances`"):
        load_pool(directory)


def test_test_split_has_official_counts(superni):
    tasks = [read_task(get_task_path(superni, name)) for name in list_task_names(superni, "test")]
    assert (len(tasks), sum(len(task.instances) for task in tasks)) == (119, 11_810)
    assert {task.category for task in tasks} == set(TEST_CATEGORIES)
    assert all(len(task.examples) >= 2 for task in tasks)


def test_official_files_equal_trimmed_copies(superni):
    paths = list((superni / "extras/untrimmed").glob("*.json"))
    assert len(paths) == 3
    for path in paths:
        trimmed = read_task(get_task_path(superni, path.stem))
        assert read_task(path, limit=len(trimmed.instances)) == trimmed
