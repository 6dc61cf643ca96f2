import asyncio
import os
import signal
import subprocess
import sys
from functools import partial

import dspy
import pytest
from dspy.utils import exceptions
from hypothesis import given
from hypothesis import strategies as st

from tapp_dspy import TappError
from tapp_dspy.execution.journal import JobResult, open_journal
from tapp_dspy.execution.runner import (
    MAX_CONSECUTIVE_FAILURES,
    MAX_INITIAL_REJECTIONS,
    Job,
    RowError,
    run_jobs,
)

SETTINGS = {"model": "a"}
ROW_ERROR = RowError("A bad row.")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "journal.jsonl"


def run_numbered_jobs(path, work, count, concurrency=4, settings=SETTINGS):
    """Run `count` jobs, and return their results by job number."""
    with open_journal(path, settings) as journal:
        run_jobs((Job(str(n), partial(work, n)) for n in range(count)), journal, concurrency)
        return {int(outcome.key): outcome for outcome in journal}


class RecordingWork:
    def __init__(self, should_fail=lambda number: False, error=ROW_ERROR):
        self.should_fail, self.error, self.calls = should_fail, error, []

    async def __call__(self, number):
        self.calls.append(number)
        if self.should_fail(number):
            raise self.error
        return {"square": number**2}


def test_row_error_fails_one_job_and_only_it_is_retried(path):
    outcomes = run_numbered_jobs(path, RecordingWork(lambda n: n == 3), 6)
    assert outcomes[3].error == "A bad row."
    assert outcomes[5].result == {"square": 25}
    retry = RecordingWork()
    assert run_numbered_jobs(path, retry, 6)[3] == JobResult("3", {"square": 9})
    assert retry.calls == [3]


def test_slow_job_does_not_block_others_and_concurrency_is_bounded(path):
    active, active_counts = set(), []

    async def work(number):
        active.add(number)
        active_counts.append(len(active))
        await asyncio.sleep(0.001)
        while number == 0 and len(active_counts) < 100:
            await asyncio.sleep(0.001)
        active.remove(number)
        return {}

    assert len(run_numbered_jobs(path, work, 100)) == 100
    assert max(active_counts) <= 4


def test_work_sees_dspy_context_inside_running_loop(path):
    async def work(number):
        return {"threads": dspy.settings.num_threads}

    async def run_in_loop():
        with dspy.context(num_threads=77):
            return run_numbered_jobs(path, work, 1)

    assert asyncio.run(run_in_loop())[0].result == {"threads": 77}


@pytest.mark.parametrize(
    ("error", "max_calls"),
    [
        (exceptions.LMAuthError("Wrong key."), 4),
        (exceptions.LMUnsupportedModelError("No such model."), 4),
        (exceptions.LMTransportError("Rejected."), MAX_CONSECUTIVE_FAILURES + 4),
        (exceptions.LMInvalidRequestError("Bad option."), MAX_INITIAL_REJECTIONS + 4),
    ],
)
@pytest.mark.parametrize("count", [2, 2 * MAX_INITIAL_REJECTIONS])
def test_unavailable_backend_stops_run(path, error, max_calls, count):
    work = RecordingWork(lambda n: True, error)
    with pytest.raises(type(error)):
        run_numbered_jobs(path, work, count)
    assert len(work.calls) <= max_calls


def test_row_errors_never_stop_run(path):
    too_long = exceptions.ContextWindowExceededError(message="Too long.")
    assert len(run_numbered_jobs(path, RecordingWork(lambda n: True, too_long), 50)) == 50


def test_rejections_never_stop_run_after_one_success(path):
    work = RecordingWork(lambda n: n > 0, exceptions.LMProviderError("Flagged."))
    assert len(run_numbered_jobs(path, work, MAX_INITIAL_REJECTIONS + 9)) == len(work.calls)
    assert len(work.calls) == MAX_INITIAL_REJECTIONS + 9


def test_rows_that_crash_the_server_do_not_stop_every_resume(path):
    work = RecordingWork(lambda n: 5 <= n < 35, exceptions.LMServerError("Crashed."))
    with pytest.raises(exceptions.LMServerError):
        run_numbered_jobs(path, work, 50)
    assert sum(bool(outcome.error) for outcome in run_numbered_jobs(path, work, 50).values()) == 30


def test_interrupt_cancels_pending_jobs_and_keeps_results(path):
    cancelled = []

    async def work(number):
        if number < 3:
            return {}
        try:
            if number == 6:
                os.kill(os.getpid(), signal.SIGINT)
            await asyncio.sleep(60)
        finally:
            cancelled.append(number)

    with pytest.raises(KeyboardInterrupt):
        run_numbered_jobs(path, work, 100)
    assert sorted(cancelled) == [3, 4, 5, 6]
    retry = RecordingWork()
    run_numbered_jobs(path, retry, 5)
    assert retry.calls == [3, 4]


@given(fraction=st.floats(0, 1))
def test_truncated_journal_resumes_to_same_results(tmp_path_factory, fraction):
    path = tmp_path_factory.mktemp("fraction") / "journal.jsonl"
    expected = run_numbered_jobs(path, RecordingWork(), 5)
    kept = path.read_bytes()[: int(fraction * path.stat().st_size)]
    path.write_bytes(kept)
    retry = RecordingWork()
    assert run_numbered_jobs(path, retry, 5) == expected
    assert len(retry.calls) == 5 - max(kept.count(b"\n") - 1, 0)


def test_changed_settings_are_rejected_once_results_exist(path):
    run_numbered_jobs(path, RecordingWork(lambda n: True), 2, settings={"model": "mistyped"})
    run_numbered_jobs(path, RecordingWork(), 2)
    before = path.read_bytes()
    with pytest.raises(TappError, match=r"other settings \(model\)"):
        run_numbered_jobs(path, RecordingWork(), 2, settings={"model": "b"})
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("text", "cause"),
    [("my notes\n", "not the journal"), ('{"format": 2, "settings": {}}\n', "format 2")],
)
def test_foreign_file_is_not_modified(path, text, cause):
    path.write_text(text)
    with pytest.raises(TappError, match=cause):
        run_numbered_jobs(path, RecordingWork(), 1)
    assert path.read_text() == text


def test_lock_excludes_second_process(path):
    code = (
        "import sys, pathlib; from tapp_dspy.execution.journal import open_journal\n"
        "with open_journal(pathlib.Path(sys.argv[1]), {}): pass"
    )
    with open_journal(path, SETTINGS):
        second = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert "Another run is writing" in second.stderr


def test_lock_excludes_second_run_in_same_process(path):
    with open_journal(path, SETTINGS), pytest.raises(TappError, match="Another run"):
        run_numbered_jobs(path, RecordingWork(), 1)
