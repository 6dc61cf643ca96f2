"""Runs a real model on a real local Ray cluster."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import psutil
import pytest

from tapp_dspy import TappError
from tapp_dspy.cli.common.parsing import fill_ray_address
from tapp_dspy.execution.journal import open_journal
from tapp_dspy.execution.ray_runner import JOBS_PER_BLOCK, WorkerResources, connect_cluster
from tapp_dspy.execution.runner import Job
from tests.backends.fakes import FakeServer
from tests.evaluation.toy import write_superni
from tests.support import SMALL_MODEL

ROW_COUNT = 4 * JOBS_PER_BLOCK


@pytest.mark.parametrize(
    ("nodes", "size", "in_process", "expected"),
    [
        ([{"CPU": 2}], None, True, WorkerResources(1, 2, 0)),
        ([{"CPU": 2}], 2, True, WorkerResources(2, 1, 0)),
        ([{}, {"CPU": 16}, {"CPU": 8}], None, True, WorkerResources(6, 4, 0)),
        ([{"CPU": 6}, {"CPU": 6}], 3, True, WorkerResources(3, 3, 0)),
        ([{"CPU": 8}, {"CPU": 8, "GPU": 2}], None, True, WorkerResources(2, 1, 1)),
        ([{"CPU": 8}, {"CPU": 8, "GPU": 4}], None, False, WorkerResources(2, 1, 0)),
    ],
)
def test_worker_resources_fit_nodes(nodes, size, in_process, expected):
    assert WorkerResources.from_nodes(nodes, size, in_process) == expected


def test_too_many_workers_are_rejected():
    with pytest.raises(TappError, match="3 workers need as many GPUs; the cluster has 2"):
        WorkerResources.from_nodes([{"CPU": 8, "GPU": 2}], 3, True)


def test_ray_address_is_optional():
    assert fill_ray_address(["--ray", "--out", "x", "--ray"]) == ["--ray=", "--out", "x", "--ray="]
    assert fill_ray_address(["--ray", "head:6379"]) == ["--ray", "head:6379"]


def test_ray_is_rejected_on_python_without_a_ray_build(monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 15, 0))
    with pytest.raises(TappError, match="Ray has no build"), connect_cluster("", SMALL_MODEL):
        pass


@pytest.fixture
def project(tmp_path, monkeypatch):
    if sys.version_info >= (3, 15):
        pytest.skip("Ray has no build for this Python version")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    # At their default priority, workers starve beside another test process.
    monkeypatch.setenv("RAY_worker_niceness", "0")
    entry = f'default = "exact"\n[models.exact]\nmodel = "{SMALL_MODEL}"\ndtype = "float32"'
    (tmp_path / "tapp.toml").write_text(entry)
    return tmp_path


def start_on_ray(*arguments):
    return subprocess.Popen([sys.executable, "-m", "tapp_dspy", *map(str, arguments), "--ray"])


def find_children(process, command_part):
    matches = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.Error):
            if command_part in " ".join(child.cmdline()):
                matches.append(child)
    return matches


def read_predictions(name):
    rows = [line.rpartition(",") for line in Path(name).read_text().splitlines()[1:]]
    return [row[0] for row in rows], [float(row[2]) for row in rows]


def test_ray_output_equals_single_process_after_worker_kill(project, tapp):
    (project / "in.txt").write_text("".join(f"{n * 7}\n" for n in range(ROW_COUNT)))
    command = ["run", "in.txt", "--instruction", "Is it even or odd?", "--choices", "even,odd"]
    driver = start_on_ray(*command, "--output", "ray.csv", "--workers", min(os.cpu_count(), 2))
    journal = project / "ray.csv.partial" / "journal.jsonl"
    try:
        while driver.poll() is None and not (journal.exists() and journal.stat().st_size > 20_000):
            time.sleep(0.05)
        workers = find_children(driver, "ray::MapWorker")
        assert find_children(driver, "gcs_server")
        assert not find_children(driver, "dashboard/dashboard.py")  # Ray's API server
        addresses = {
            socket.laddr.ip.removeprefix("::ffff:")
            for process in [psutil.Process(driver.pid), *workers]
            for socket in process.net_connections()
            if socket.status == "LISTEN"
        }
        assert addresses == {"127.0.0.1"}
        assert len(journal.read_bytes().splitlines()) < ROW_COUNT
        workers[0].kill()
        assert driver.wait(300) == 0
    finally:
        driver.kill()
    assert tapp(*command, "--output", "single.csv")[0] == 0
    (ray, confidences), (single, expected_confidences) = map(
        read_predictions, ("ray.csv", "single.csv")
    )
    assert (len(ray), ray) == (ROW_COUNT, single)
    assert confidences == pytest.approx(expected_confidences, abs=0.0011)  # summation order


def test_ray_reads_input_only_a_window_ahead_of_results(project):
    async def get_square(number):
        return {"square": number**2}

    results, read_ahead, job_count = {}, [], 40 * JOBS_PER_BLOCK + 1

    def generate_jobs():
        for number in range(job_count):
            read_ahead.append(number - len(results))
            yield Job(str(number), partial(get_square, number))

    def store_result(outcome, is_resumed):
        results[int(outcome.key)] = outcome.result["square"]

    with (
        FakeServer() as server,
        connect_cluster("", "hosted_vllm/m", 1, api_base=server.url, mode="completion") as cluster,
        open_journal(project / "journal.jsonl", {}) as journal,
    ):
        cluster.run_jobs(islice(generate_jobs(), 3), journal, 1, store_result)
        assert len(results) == 3  # less than one block
        cluster.run_jobs(generate_jobs(), journal, 1, store_result)
        server.shutdown()
    assert results == {number: number**2 for number in range(job_count)}
    assert max(read_ahead) < 10 * JOBS_PER_BLOCK


def test_ray_evaluation_summary_equals_single_process(project, tapp):
    data = write_superni(project / "data", instances=2)
    command = ["eval", "--data", data, "--conditions", "base", "--max-tokens", 4, "--out"]
    assert start_on_ray(*command, "ray").wait(300) == 0
    assert tapp(*command, "single")[0] == 0
    ray, single = (
        json.loads((project / name / "summary.json").read_text()) for name in ("ray", "single")
    )
    assert ray == single
