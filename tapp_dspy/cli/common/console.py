"""Terminal output: results go to stdout, and all other messages to stderr."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path

from tapp_dspy.errors import TappError, describe_error

EXIT_FAILURE = 1
EXIT_BAD_INPUT = 2

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def escape_control_characters(text: str) -> str:
    """Escape control characters in `text`, so that a terminal does not interpret them."""
    return _CONTROL_CHARACTER.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def print_stdout(text: str) -> None:
    print(escape_control_characters(text) if sys.stdout.isatty() else text)


def print_stderr(message: str) -> None:
    print(escape_control_characters(message), file=sys.stderr)


def configure_streams() -> None:
    """Write results as UTF-8 in any locale, and discard output to a closed stream (`>&-`)."""
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open("w", encoding="utf-8"))  # noqa: SIM115


@contextmanager
def handle_errors() -> Iterator[None]:
    """Report an expected error with one line and an exit code in place of a traceback."""
    logging.basicConfig(format="%(message)s")
    # Commands report truncated answers themselves, in terms of their own flags.
    logging.getLogger("dspy.clients.lm").setLevel(logging.ERROR)
    try:
        yield
    except Exception as error:
        import dspy

        input_errors = (
            TappError,
            OSError,
            dspy.ContextWindowExceededError,
            dspy.LMAuthError,
            dspy.LMConfigurationError,
            dspy.LMUnsupportedModelError,
        )
        if not isinstance(error, (*input_errors, dspy.DSPyError)):
            raise
        print_stderr(f"Error: {describe_error(error)}")
        sys.exit(EXIT_BAD_INPUT if isinstance(error, input_errors) else EXIT_FAILURE)
