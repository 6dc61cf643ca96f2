"""A demonstration: a task's instruction with one input and its output."""

from typing import Self

from pydantic import BaseModel, ConfigDict

from tapp_dspy.prefix.layout import format_definition, format_example


class Demo(BaseModel):
    """One demonstration of a prefix.

    Attributes:
        choices: All labels of the task. Empty for a generation task.
        verbatim: The original text, if the demo comes from one of the paper's files, which deviate
            from the layout. It is sent unchanged until `instruction`, `input` or `output` changes.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    task: str = ""
    instruction: str
    input: str
    output: str
    choices: tuple[str, ...] = ()
    verbatim: str | None = None

    @classmethod
    def from_text(cls, text: str) -> Self:
        instruction, input, output = _parse_fields(text)
        return cls(instruction=instruction, input=input, output=output, verbatim=text)

    @property
    def text(self) -> str:
        fields = self.instruction, self.input, self.output
        if self.verbatim and _parse_fields(self.verbatim) == fields:
            return self.verbatim
        return format_definition(self.instruction) + format_example(self.input, self.output)


def _parse_fields(text: str) -> tuple[str, str, str]:
    """Return the instruction, input and output. Without `Input:`, a blank line starts the input."""
    head, _, output = text.rpartition("\nOutput:")
    head = head.removeprefix("Definition").lstrip(" ").removeprefix(":")
    instruction, _, input = head.partition("\n\nInput:" if "\n\nInput:" in head else "\n\n")
    return instruction.strip(), input.strip(), output.strip()
