"""FLAN's prompts (Wei et al., arXiv:2109.01652): templates that word a task, with its options."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Formatter
from typing import Self

from pydantic import BaseModel, ConfigDict, Field

from tapp_dspy.errors import TappError
from tapp_dspy.prefix import layout
from tapp_dspy.utils.validation import read_toml, validate_model

DELIMITER = "\n\n\n"  # between the examples of a few-shot prompt

_FIELDS = ("instruction", "input", "options", "output", "task")
_DELIMITER_OR_MORE = re.compile(r"\n{3,}")
_OPTIONS_LINE = re.compile(r"(?<=[\r\n])(?=[ \t]*OPTIONS ?:)")


@dataclass(frozen=True)
class Template:
    """A prompt up to its answer, with `{input}` and any of `{instruction}`, `{options}`, `{task}`.

    One with `{output}` in place of `{input}` inverts the task, and asks for the input.
    """

    text: str

    def __post_init__(self) -> None:
        try:
            parts = [part[1:] for part in Formatter().parse(self.text) if part[1] is not None]
        except ValueError as error:
            raise TappError(f"The template {self.text!r} has a stray brace: double it.") from error
        if unknown := [part for part in parts if part[0] not in _FIELDS or any(part[1:])]:
            known = ", ".join(f"{{{name}}}" for name in _FIELDS)
            raise TappError(f"A template takes {known}, and not {{{unknown[0][0]}}} in that form.")
        if sum(part[0] in ("input", "output") for part in parts) != 1:
            raise TappError(f"The template {self.text!r} needs one {{input}}, or one {{output}}.")

    @classmethod
    def from_name_or_text(cls, name_or_text: str) -> Template:
        """Return the template that `name_or_text` names or spells out. It may not be inverted."""
        if "{" not in name_or_text and name_or_text not in NAMED_TEMPLATES:
            raise TappError(
                f"There is no template {name_or_text!r}: try {', '.join(NAMED_TEMPLATES)}."
            )
        template = NAMED_TEMPLATES.get(name_or_text) or cls(name_or_text)
        if template.is_inverted:
            raise TappError("A template with {output} asks for an input, and is only for tuning.")
        return template

    @property
    def is_inverted(self) -> bool:
        return any(name == "output" for _, name, *_ in Formatter().parse(self.text))

    def partial(self, **values: str) -> Self:
        """Return this template with the fields in `values` filled in."""
        parts = (
            _escape_braces(text + values.get(name or "", ""))
            + (f"{{{name}}}" if is_unfilled else "")
            for text, name, *_ in Formatter().parse(self.text)
            for is_unfilled in [name is not None and name not in values]
        )
        return type(self)("".join(parts))

    def format_question(
        self, instruction: str, text: str, choices: Sequence[str] = ()
    ) -> tuple[str, str]:
        """Return the prompt up to `text`, which a task's rows share, and the rest."""
        values = {
            "instruction": _escape(instruction),
            "options": format_options(choices),
            "task": "",
        }
        halves = ["", ""]
        half = 0
        for literal, name, *_ in Formatter().parse(
            self.text.rstrip(" ")
        ):  # an answer has its space
            halves[half] += literal
            half = 1 if name in ("input", "output") else half
            halves[half] += values.get(name, _escape(text)) if name else ""
        return halves[0], halves[1]

    def format_demo(
        self, instruction: str, text: str, answer: str, choices: Sequence[str] = ()
    ) -> str:
        return f"{''.join(self.format_question(instruction, text, choices))} {_escape(answer)}"


def format_options(choices: Sequence[str]) -> str:
    lines = "".join(f"\n- {choice}" for choice in choices)
    return f"\nOPTIONS:{lines}" if lines else ""


def _escape(text: str) -> str:
    return _OPTIONS_LINE.sub("> ", _DELIMITER_OR_MORE.sub("\n\n", layout.escape_markers(text)))


def _escape_braces(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


# Model-written. The second is TAPP's own layout, so that a tuned model also reads a TAPP prefix.
FLAN_TEMPLATES = tuple(
    map(
        Template,
        [
            "{instruction}\n\n{input}{options}\nAnswer:",
            "Definition: {instruction}\n\nInput: {input}\nOutput:",
            "Task: {instruction}\nText: {input}{options}\nResponse:",
            "{input}\n\n{instruction}{options}\nYour answer:",
            "Follow this instruction.\n{instruction}\n\nQ: {input}{options}\nA:",
            "Read the text, then do as asked.\n\n{input}\n\nTo do: {instruction}{options}\nResult:",
            "Here is an exercise. {instruction}\n\nProblem: {input}{options}\nSolution:",
            "{instruction}\n\nWrite an input whose right output is: {output}\nInput:",
            "The task was: {instruction}\nThe answer was: {output}\nWhat was the question?",
            "Make up an exercise for this task. {instruction}\nIts solution: {output}\nExercise:",
        ],
    )
)
NO_TEMPLATE, TASK_NAME = Template("{input}\nOutput:"), Template("[{task}] {input}\nOutput:")
FORWARD_TEMPLATES = {
    f"flan-{n}": one for n, one in enumerate(FLAN_TEMPLATES, 1) if not one.is_inverted
}
NAMED_TEMPLATES = {
    "flan": FLAN_TEMPLATES[0],
    **FORWARD_TEMPLATES,
    "no-template": NO_TEMPLATE,
    "task-name": TASK_NAME,
}


class _TemplateFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    templates: list[str] = Field(min_length=1)


def load_templates(name_or_file: str) -> tuple[Template, ...]:
    """Return all ten for "flan", one by name, or those of a TOML file with `templates = [...]`."""
    if name_or_file in NAMED_TEMPLATES:
        return FLAN_TEMPLATES if name_or_file == "flan" else (NAMED_TEMPLATES[name_or_file],)
    path = Path(name_or_file).expanduser()
    if not path.is_file():
        raise TappError(f"{path} is not a template file, nor one of {', '.join(NAMED_TEMPLATES)}.")
    return tuple(map(Template, validate_model(_TemplateFile, read_toml(path), str(path)).templates))
