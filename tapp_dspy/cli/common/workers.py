"""Options that select where the model runs: in this process or on Ray workers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import astuple
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from tapp_dspy.cli.common.console import print_stderr
from tapp_dspy.errors import TappError

if TYPE_CHECKING:
    import dspy

    from tapp_dspy.execution.runner import Runner

Ray = Annotated[
    str | None,
    Option(
        "--ray",
        metavar="[ADDRESS]",
        help="Run on the Ray cluster at this address, or on one started on this machine.",
    ),
]
Workers = Annotated[
    int | None,
    Option(
        "--workers",
        metavar="N",
        min=1,
        help="The number of Ray workers.  [default: one per GPU, or one per four cores]",
    ),
]


def load_command_lm(model: str | None, **settings: Any) -> dspy.LM:
    """Print where the inputs will be sent, then load `model` with DSPy's cache disabled."""
    from tapp_dspy.backends.bridge import load_lm

    _print_remote_route(model)
    return load_lm(model, cache=False, **settings)


@contextmanager
def open_model_and_runner(
    model: str | None, ray: str | None, workers: int | None, **settings: Any
) -> Iterator[tuple[dspy.BaseLM, Runner]]:
    """Load `model` in this process, or with `ray` on `workers`, and yield it with its runner."""
    from tapp_dspy.execution.output_directory import SettingsChangedError
    from tapp_dspy.execution.runner import check_connection, run_jobs

    if workers and ray is None:
        raise TappError("--workers needs --ray.")
    with ExitStack() as stack:
        runner: Runner = run_jobs
        if ray is None:
            lm = load_command_lm(model, **settings)
        else:
            from tapp_dspy.execution.ray_runner import connect_cluster

            _print_remote_route(model)
            cluster = stack.enter_context(connect_cluster(ray, model, workers, **settings))
            lm, runner = cluster.lm, cluster.run_jobs
            size, cpus, gpus = astuple(cluster.resources)
            print_stderr(f"Ray workers: {size}. Cores each: {cpus}. GPUs each: {gpus}.")
        try:
            yield lm, runner
        except SettingsChangedError:
            check_connection(lm)
            raise


def _print_remote_route(model: str | None) -> None:
    from tapp_dspy.backends.load import describe_remote_route

    if route := describe_remote_route(model):
        print_stderr(route)
