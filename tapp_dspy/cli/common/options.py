"""Options that several commands share."""

import csv
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from tapp_dspy.errors import TappError

if TYPE_CHECKING:
    from tapp_dspy.data.signature_file import SignatureConfig
    from tapp_dspy.module import TAPP
    from tapp_dspy.prefix.prefix import Prefix

Model = Annotated[
    str | None,
    Option(
        "--model",
        metavar="NAME",
        help="A name from tapp.toml, local/<hub id or directory>, or a LiteLLM model string.",
    ),
]
PrefixFile = Annotated[
    str | None,
    Option("--prefix", metavar="FILE|none", help="A prefix file, in place of the built-in prefix."),
]
Choices = Annotated[
    str | None,
    Option("--choices", metavar="A,B,C", help="The allowed answers. Quote one that has a comma."),
]
SignatureFile = Annotated[
    str | None,
    Option("--signature", metavar="FILE", help="A TOML file of the instruction and the outputs."),
]
MaxTokens = Annotated[
    int | None, Option("--max-tokens", min=1, help="Maximum tokens per answer.  [default: 128]")
]
Template = Annotated[
    str | None,
    Option(
        "--template",
        metavar="NAME|TEXT",
        help="A FLAN-tuned model's template, such as flan.",
    ),
]
Calibrate = Annotated[bool, Option(help="Correct choice probabilities for the model's label bias.")]


def split_list(option: str | None) -> list[str] | None:
    return None if option is None else [part.strip() for part in option.split(",") if part.strip()]


def read_prefix(option: str | None) -> Prefix:
    from tapp_dspy.prefix.prefix import Prefix

    if option is None:
        return Prefix.default()
    return Prefix() if option.lower() == "none" else Prefix.load(option)


def read_choices(option: str | None) -> list[str]:
    if option is None:
        return []
    cells = (cell for row in csv.reader(option.splitlines(), skipinitialspace=True) for cell in row)
    choices = list(dict.fromkeys(filter(None, map(str.strip, cells))))
    if len(choices) < 2:
        raise TappError(f"--choices needs two or more comma-separated answers, not {option!r}.")
    return choices


def read_signature(
    path: str | None, instruction: str | None, choices: str | None
) -> SignatureConfig:
    """Read the signature file at `path`, or build its short form from the other two options."""
    from tapp_dspy.data.signature_file import SignatureConfig

    if path is None:
        if instruction is None:
            raise TappError("Pass --instruction or --signature.")
        return SignatureConfig.from_instruction(instruction, read_choices(choices))
    if instruction is not None or choices is not None:
        raise TappError("--signature replaces --instruction and --choices: put those in its file.")
    return SignatureConfig.load(path)


def build_module(config: SignatureConfig, prefix: str | None, **settings: Any) -> TAPP:
    """Build the module for `config`, without an LM. `settings` that are None are ignored."""
    from tapp_dspy.module import TAPP

    overrides = {name: value for name, value in settings.items() if value is not None}
    return TAPP(config.build_signature(), read_prefix(prefix), **overrides)
