"""Measures the peak memory and time of `tapp run` for each row count. Linux only.

    python evals/scale.py 100000 1000000

The model is scripted and replies immediately, so the figures are the command's own overhead.
"""

import os
import sys
import time
from concurrent.futures import Future
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from dspy.lm15 import Request, Response, Usage

from tapp_dspy.backends.base import Backend, RequestHints, build_response
from tapp_dspy.backends.bridge import build_lm
from tapp_dspy.cli import main


class InstantBackend(Backend):
    identity, chat, concurrency = "scripted/instant", False, 64
    always_scores = True

    def submit(self, request: Request) -> Future[Response]:
        future: Future[Response] = Future()
        hints = RequestHints.from_request(request)
        scores = [-0.5, -1.0] if hints and hints.choices else None
        future.set_result(
            build_response(self.identity, "" if scores else "7", Usage(700, 1), scores=scores)
        )
        return future

    def dump_settings(self) -> dict[str, Any]:
        return {}


def run_command(directory: str, row_count: int) -> None:
    os.chdir(directory)
    with Path("in.csv").open("w") as file:
        file.write("id,text\n")
        file.writelines(f"{n},I was charged twice for order {n}.\n" for n in range(row_count))
    sys.argv = ["tapp", "run", "in.csv", "--output", "out.csv", "--choices", "billing,shipping"]
    sys.argv += ["--instruction", "Which team should handle the ticket?"]
    lm = build_lm(InstantBackend(), cache=False)
    with patch("tapp_dspy.backends.bridge.load_lm", return_value=lm):
        main()


def measure_run(row_count: int) -> str:
    with TemporaryDirectory() as directory:
        start_time = time.perf_counter()
        if not (child_pid := os.fork()):
            try:
                run_command(directory, row_count)
            except SystemExit as exit_request:
                os._exit(int(exit_request.code or 0))
        _, status, usage = os.wait4(child_pid, 0)
        seconds = time.perf_counter() - start_time
    if status:
        sys.exit(f"The run of {row_count:,} rows failed.")
    cpu, megabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
    times = f"{seconds:.1f} s, {cpu:.1f} s of CPU, {row_count / cpu:,.0f} rows per CPU second"
    return f"{row_count:,} rows: {megabytes:.0f} MB at peak, {times}"


if __name__ == "__main__":
    for count in sys.argv[1:]:
        print(measure_run(int(count)), flush=True)
