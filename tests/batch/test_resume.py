import errno
import shutil
from pathlib import Path

import dspy
import pytest
from dspy.lm15 import Usage

from tapp_dspy.backends.base import build_response
from tapp_dspy.batch import output_file
from tapp_dspy.execution.runner import MAX_CONSECUTIVE_FAILURES
from tests.batch.helpers import list_files, read_output


def test_rerun_retries_only_failed_rows(run, model):
    model.overrides["b"] = RuntimeError("Internal server error.")
    assert run()[0] == 1
    assert "server error" in read_output()[2][3]
    model.overrides.clear()
    code, _, err = run()
    assert (code, model.inputs) == (0, ["b"])
    assert "2 from an earlier run" in err
    assert read_output()[0] == ["id", "text", "answer"]
    assert list_files() == ["in.csv", "out.csv"]


def test_higher_max_tokens_reruns_only_truncated_rows(run, model):
    model.overrides["b"] = build_response(model.identity, "half", Usage(), truncated=True)
    assert run()[0] == 1
    assert read_output()[2][2:] == [
        "half",
        "The token limit truncated this answer: raise --max-tokens.",
    ]
    assert (run()[0], model.inputs) == (1, [])
    model.overrides.clear()
    assert (run("--max-tokens", 500)[0], model.inputs) == (0, ["b"])


def test_rerun_does_not_replace_edited_output(run, model):
    model.overrides["b"] = RuntimeError("Down.")
    run()
    Path("out.csv").write_text("my corrections")
    assert "--overwrite" in run()[2]
    assert Path("out.csv").read_text() == "my corrections"
    assert run("--overwrite", instruction="Another.")[0] == 1
    assert sorted(model.inputs) == ["a", "b", "c"]


@pytest.fixture
def full_disk_run(run, monkeypatch):
    def fail_write(path, format, table):
        path.write_text("id,text,ans")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(output_file, "write_table", fail_write)
        return run()


def test_full_disk_leaves_no_output_and_keeps_results(full_disk_run, run, model):
    code, _, err = full_disk_run
    assert code == 2
    assert "No space left" in err
    assert list_files() == ["in.csv", "out.csv.partial"]
    assert (run()[0], model.inputs) == (0, [])


@pytest.mark.parametrize(
    ("arguments", "instruction", "flags"),
    [
        ([], "Shorten it.", "--instruction"),
        (["--choices", "a,b"], "Repeat it.", "--choices"),
        (["--column", "id"], "Repeat it.", "--column"),
        (["--prefix", "none", "--limit", 2], "Repeat it.", "--prefix, --limit"),
        (["--no-calibrate"], "Repeat it.", "--calibrate or --batch-calibrate"),
        (["--examples", "in.csv", "--label-column", "id"], "Repeat it.", "--examples"),
    ],
)
def test_rejected_resume_names_changed_flags(full_disk_run, run, arguments, instruction, flags):
    code, _, err = run(*arguments, instruction=instruction)
    assert (code, f"other settings ({flags})" in err, "--overwrite" in err) == (2, True, True)
    assert "3 from an earlier run" in run()[2]


def test_overwrite_restarts_unfinished_job_only_if_settings_changed(full_disk_run, run, model):
    shutil.copytree("out.csv.partial", "copy.csv.partial")
    assert (run("--overwrite", output="copy.csv")[0], model.inputs) == (0, [])
    assert run("--overwrite", instruction="Shorten it.")[0] == 0
    assert sorted(model.inputs) == ["a", "b", "c"]


def test_work_directory_is_private(full_disk_run):
    assert Path("out.csv.partial").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "reply", ["", dspy.LMProviderError("Flagged."), dspy.LMInvalidRequestError("Blocked.")]
)
def test_consecutive_unanswered_rows_fail_alone_and_are_retried(run, model, reply):
    failing = [f"row{number}" for number in range(3 * MAX_CONSECUTIVE_FAILURES)]
    Path("in.csv").write_text("\n".join(["text", *failing, "last"]))
    model.overrides = dict.fromkeys(failing, reply)
    code, _, err = run()
    assert (code, f"{len(failing)} failed" in err) == (1, True)
    assert [bool(row[2]) for row in read_output()[1:]] == [True] * len(failing) + [False]
    model.overrides.clear()
    assert (run()[0], sorted(model.inputs)) == (0, sorted(failing))


def test_edited_row_is_rerun_on_resume(full_disk_run, run, model):
    Path("in.csv").write_text("id,text\n1,a\n2,new\n3,c\n")
    run()
    assert model.inputs == ["new"]
    assert [row[2] for row in read_output()[1:]] == ["a", "new", "c"]


@pytest.mark.parametrize(
    "content",
    ["a,text,b\n1,x,2\n", "b,text,a\n2,x,1\n4,y,3\n", "a,text,b\n1,x,2\n3,y,9\n"],
    ids=["shortened", "swapped", "edited"],
)
def test_input_changed_during_run_writes_no_output(run, model, content):
    Path("in.csv").write_text("a,text,b\n1,x,2\n3,y,4\n")
    model.script = lambda request: str(Path("in.csv").write_text(content))
    assert "changed during the run" in run()[2]
    assert not Path("out.csv").exists()
    assert (run()[0], model.inputs) == (0, [])
