"""`tapp models`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from rich.table import Table
from typer import Argument, Context, Exit, Typer

from tapp_dspy.cli.common.console import (
    EXIT_FAILURE,
    escape_control_characters,
    print_stderr,
    print_stdout,
)
from tapp_dspy.errors import TappError

if TYPE_CHECKING:
    from tapp_dspy.backends.config.file import ModelConfig

app = Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def list_models(context: Context) -> None:
    """List, check or trust the models in tapp.toml.

    \b
    tapp models
    """
    if context.invoked_subcommand:
        return
    from tapp_dspy.backends.config.file import FILE_NAME, Config, get_user_config_path
    from tapp_dspy.backends.load import get_default_model

    table = Table("NAME", "MODEL", "MODE", "ADDRESS", "NOTES", box=None, pad_edge=False)
    for config in Config.load().models.values():
        for row in _build_rows(config):
            table.add_row(*map(escape_control_characters, row))
    if table.rows:  # wide enough that no address is wrapped or shortened
        Console(width=1000, markup=False, emoji=False).print(table)
    else:
        print_stderr(f"No models are defined in ./{FILE_NAME} or {get_user_config_path()}.")
    print_stderr(f"The default is {get_default_model()}.")


@app.command("check")
def check_model(
    name: Annotated[str | None, Argument(help="Any model. Omit for the default model.")] = None,
) -> None:
    """Send a few requests to each deployment of a model, and report what it supports.

    \b
    tapp models check gpu
    """
    from tapp_dspy.backends.load import get_default_model, load_backend
    from tapp_dspy.diagnostics import run_checks, split_deployments

    failed = False
    for backend in split_deployments(load_backend(name or get_default_model())):
        print_stdout(backend.identity)
        for result in run_checks(backend):
            print_stdout(f"  {'FAIL' if result.failed else 'ok':4}  {result.name}: {result.detail}")
            failed |= result.failed
    if failed:
        raise Exit(EXIT_FAILURE)


@app.command("trust")
def trust_model(name: Annotated[str, Argument(help="A model in the project's tapp.toml.")]) -> None:
    """Allow a project's model to send your API key to its address, until either changes.

    \b
    tapp models trust gpu
    """
    from tapp_dspy.backends.config.trust import get_missing_grants, save_grants
    from tapp_dspy.backends.load import resolve_model

    if grants := [grant for pair in resolve_model(name) for grant in get_missing_grants(*pair)]:
        save_grants(grants)
        print_stdout("\n".join(f"Allowed: {grant}" for grant in grants))
    else:
        print_stderr(f"There is nothing to allow: {name} needs no permission.")


def _build_rows(config: ModelConfig) -> Iterator[tuple[str, ...]]:
    from tapp_dspy.backends.config.trust import get_missing_grants

    try:
        for deployment in config.get_deployments():
            notes = [f"falls back to {', '.join(config.fallbacks)}"] if config.fallbacks else []
            uses_default_key = not (deployment.provider.server or deployment.api_key)
            if deployment.api_key_env or (uses_default_key and deployment.key_variable):
                state = "set" if deployment.get_api_key() else "not set"
                notes.append(f"${deployment.key_variable} is {state}")
            if get_missing_grants(config, [deployment]):
                notes.append(f"needs: tapp models trust {config.name}")
            mode = "chat" if deployment.chat else "completion"
            mode = "auto" if deployment.detects_mode else mode
            address = "in process" if deployment.is_local else deployment.address or "default"
            yield config.name, deployment.model, mode, address, "; ".join(notes)
    except TappError as error:
        yield config.name, "", "", "", str(error)
