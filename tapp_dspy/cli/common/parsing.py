"""Argument parsing rules that apply to every command."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from typer import Context
from typer.core import TyperGroup

from tapp_dspy.errors import TappError


class StrictGroup(TyperGroup):
    """Rejects a repeated single-valued option, of which Typer would keep only the last value."""

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        _check_repeated_options(command, arguments)
        return name, command, arguments


def _check_repeated_options(command: Any, arguments: Sequence[str]) -> None:
    if command is None:
        return
    # Typer reports all other usage errors when it parses the arguments itself.
    context = Context(command, resilient_parsing=True)
    _, remaining, parameters = command.make_parser(context).parse_args(list(arguments))
    for parameter, count in Counter(parameters).items():
        if count > 1 and not parameter.multiple:
            name = "/".join([*parameter.opts, *parameter.secondary_opts])
            raise TappError(f"{name} was given {count} times, but takes one value.")
    if isinstance(command, TyperGroup) and remaining:
        _check_repeated_options(command.get_command(context, remaining[0]), remaining[1:])


def fill_ray_address(arguments: Sequence[str]) -> list[str]:
    """Give a bare `--ray` an empty value, because Typer does not support optional values."""
    return [
        "--ray=" if argument == "--ray" and following.startswith("-") else argument
        for argument, following in zip(arguments, [*arguments[1:], "-"], strict=False)
    ]
