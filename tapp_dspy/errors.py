"""Errors that the user can correct. Each message is a sentence that names the cause."""

from collections.abc import Iterator
from contextlib import contextmanager


class TappError(ValueError):
    """Invalid input, an invalid setting or a missing dependency."""


@contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Convert a failed import for `feature` into the install command of `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise TappError(
            f"{feature} needs {error.name}: run pip install '.[{extra}]' in a clone of tapp-dspy."
        ) from error


def describe_error(error: BaseException) -> str:
    """Return the cause of `error` on one line, for a terminal or a table cell."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    # After a blank line, DSPy's parse error goes on to list the whole signature.
    cause = str(getattr(error, "message", None) or error).strip().partition("\n\n")[0]
    return " ".join(cause.split()) or type(error).__name__
