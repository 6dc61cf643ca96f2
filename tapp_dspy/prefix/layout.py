"""The paper's `Definition / Input / Output` layout."""

import re

BLANK_LINE = "\n\n"
OUTPUT_CUE = "\nOutput:"
# Each of these starts the next example, so it ends the answer.
STOP_SEQUENCES = ("\nDefinition:", "\nInput:", OUTPUT_CUE)

_MARKER_LINE = re.compile(r"(?<=[\r\n])(?=[ \t]*(?:Definition|Input|Output) ?:)")


def escape_markers(text: str) -> str:
    """Prepend "> " to each line of `text`, after the first, that starts with a layout marker."""
    return _MARKER_LINE.sub("> ", text)


def format_definition(instruction: str) -> str:
    return f"Definition: {escape_markers(instruction)}{BLANK_LINE}"


def format_input(text: str) -> str:
    return f"Input: {escape_markers(text)}\nOutput:"


def format_example(text: str, answer: str) -> str:
    return f"{format_input(text)} {escape_markers(answer)}"
