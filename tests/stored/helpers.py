"""Helpers for the format tests. They depend on no internal module of the package."""

import io
import json
import logging
import shlex
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import pytest

from tapp_dspy.cli import main

MODEL_IDENTITY = "local/HuggingFaceTB/SmolLM2-135M@93efa2f097d5:float32"


def run_command(command_line, expected_exit_code=0):
    """Run `tapp command_line` in this process, check its exit code, and return its output."""
    output = io.StringIO()
    loggers = logging.root.manager.loggerDict
    levels = {name: getattr(logger, "level", logging.NOTSET) for name, logger in loggers.items()}
    try:
        with (
            patch.object(sys, "argv", ["tapp", *shlex.split(command_line)]),
            redirect_stdout(output),
            redirect_stderr(output),
            pytest.raises(SystemExit) as exit_info,
        ):
            main()
    finally:
        # Commands raise the levels of some loggers, which would affect later tests.
        for name in [name for name in loggers if name.startswith(("tapp_dspy.", "dspy."))]:
            logging.getLogger(name).setLevel(levels.get(name, logging.NOTSET))
    assert (exit_info.value.code or 0) == expected_exit_code, output.getvalue()
    return output.getvalue()


def read_json(path):
    return json.loads(Path(path).read_bytes())


def read_json_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def write_json_lines(path, records):
    Path(path).write_text("".join(f"{json.dumps(record)}\n" for record in records), "utf-8")


def collect_key_paths(value, parents=()):
    """Return the path of every key in the nested dictionaries of `value`."""
    if not isinstance(value, dict):
        return set()
    nested = (collect_key_paths(child, (*parents, key)) for key, child in value.items())
    return {(*parents, key) for key in value}.union(*nested)
