"""The `tapp` command. Each command imports the library when it runs, to keep `--help` fast."""

import sys
from typing import Annotated

import typer

from tapp_dspy.cli import ask, compare, evaluate, models, prefix, report, run, tune
from tapp_dspy.cli.common.console import configure_streams, handle_errors
from tapp_dspy.cli.common.parsing import StrictGroup, fill_ray_address

app = typer.Typer(
    cls=StrictGroup,
    help="Make a language model follow instructions, with no labels and no training.\n\n"
    "\b\n"
    'tapp ask "Is the review positive or negative?" "Loved it." --choices positive,negative',
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(ask.ask)
app.command()(run.run)
app.command("eval")(evaluate.evaluate)
app.command()(report.report)
app.command()(compare.compare)
app.command()(tune.tune)
app.add_typer(prefix.app, name="prefix")
app.add_typer(models.app, name="models")


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(version("tapp-dspy"))
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    configure_streams()
    with handle_errors():
        app(fill_ray_address(sys.argv[1:]), prog_name="tapp")
