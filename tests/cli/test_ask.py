import subprocess
import sys

import pytest

from tests.support import SMALL_MODEL


def test_ask_prints_only_answer_to_stdout(tapp):
    arguments = ("Repeat the word.", "Paris", "--model", SMALL_MODEL)
    assert tapp("ask", *arguments) == (0, "Paris\n", "")


def test_ask_prints_truncated_answer_and_fails(tapp):
    arguments = ("Repeat the word.", "Paris", "--max-tokens", 1, "--model", SMALL_MODEL)
    code, out, err = tapp("ask", *arguments)
    assert (code, out) == (1, "Paris\n")
    assert "--max-tokens" in err


def test_choices_accept_commas_spaces_and_duplicates(tapp):
    choices = 'very good, "so, so",плохо,very good,'
    _, out, _ = tapp("ask", "Rate.", "x", "--choices", choices, "--prefix", "none", "--show-prompt")
    assert out.startswith('Definition: Rate. Answer with "very good", "so, so" or "плохо".\n')


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("Do.", " "), "input is empty"),
        (("Do.", "two", "words"), "Expected 1 text"),
        (("", "x"), "instruction is empty"),
        (("Do.", "x", "--choices", "yes/no"), "two or more"),
        (("Do.", "x", "--prefix", "missing.json"), "missing.json"),
        (("Do.", "x", "--model", "local/./no/such/directory"), "no/such/directory"),
        (("Do.", "word " * 9000, "--model", SMALL_MODEL), "8,192"),
    ],
)
def test_bad_input_prints_one_line_error(tapp, arguments, cause):
    code, out, err = tapp("ask", *arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import tapp_dspy.cli", {"dspy", "pydantic", "numpy", "torch"}),
        ("from tapp_dspy import *", {"torch", "litellm", "datasets"}),
    ],
)
def test_import_does_not_load_heavy_modules(code, absent):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    assert not absent & set(subprocess.check_output(command, text=True).split())
