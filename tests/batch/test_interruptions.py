"""Kills real `tapp run` processes. Each is forked with DSPy imported, so that it starts quickly."""

import multiprocessing
import os
import random
import resource
import signal
import sys
import time
from pathlib import Path

import pytest

from tapp_dspy.backends import bridge
from tapp_dspy.cli import main
from tests.support import Scripted

ROW_COUNT = 1500
PROCESSES = multiprocessing.get_context("fork")


def run_command(directory, output, max_file_bytes):
    def get_answer(request):
        text = request.messages[-1].text.rpartition("Input: ")[2].split()[0]
        os.write(call_log, b".")
        return text.upper()

    os.chdir(directory)
    call_log = os.open(f"{output}.calls", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    bridge.load_lm = lambda name, cache: Scripted(get_answer).lm()
    sys.argv = ["tapp", "run", "in.csv", "--instruction", "Shout.", "--output", output]
    main()


class RunLauncher:
    def __init__(self, directory):
        self.directory = directory

    def start(self, output="out.csv", max_file_bytes=None):
        process = PROCESSES.Process(
            target=run_command, args=(self.directory, output, max_file_bytes)
        )
        process.start()
        return process

    def run_to_exit(self, **options):
        process = self.start(**options)
        process.join(120)
        return process.exitcode

    @property
    def call_count(self):
        path = self.directory / "out.csv.calls"
        return path.stat().st_size if path.exists() else 0

    def wait_for_calls(self, call_count, process):
        while self.call_count < call_count and process.is_alive():
            time.sleep(0.001)

    def assert_equals_uninterrupted(self):
        assert self.run_to_exit(output="uninterrupted.csv") == 0
        assert (self.directory / "out.csv").read_bytes() == (
            self.directory / "uninterrupted.csv"
        ).read_bytes()


@pytest.fixture
def launcher(tmp_path):
    rows = "".join(f"{number},row{number}\n" for number in range(ROW_COUNT))
    Path(tmp_path, "in.csv").write_text(f"id,text\n{rows}")
    return RunLauncher(tmp_path)


def test_output_after_twenty_kills_equals_uninterrupted_output(launcher):
    rng = random.Random(1)
    for call_count in sorted(rng.sample(range(ROW_COUNT * 2 // 3), 20)):
        process = launcher.start()
        launcher.wait_for_calls(call_count, process)
        time.sleep(rng.uniform(0, 0.003))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        assert not (launcher.directory / "out.csv").exists()
    assert launcher.run_to_exit() == 0
    assert launcher.call_count <= ROW_COUNT + 20 * Scripted.concurrency
    launcher.assert_equals_uninterrupted()


def test_interrupt_concurrent_run_and_write_failure_lose_no_results(launcher):
    first = launcher.start()
    launcher.wait_for_calls(50, first)
    os.kill(first.pid, signal.SIGSTOP)
    assert launcher.run_to_exit() == 2
    os.kill(first.pid, signal.SIGINT)
    os.kill(first.pid, signal.SIGCONT)
    first.join(10)
    assert first.exitcode == 130
    assert launcher.run_to_exit(max_file_bytes=100_000) == 2
    assert not (launcher.directory / "out.csv").exists()
    assert launcher.run_to_exit() == 0
    assert launcher.call_count <= ROW_COUNT + 2 * Scripted.concurrency
    launcher.assert_equals_uninterrupted()
